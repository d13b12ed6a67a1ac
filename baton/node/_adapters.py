"""Keeps the adapters of a node's attempts in its host's store, which drops those that have lost their names."""

import asyncio

from baton.models import AdapterStore
from baton.node._core import NodeCore

_EVERY_S = 10


async def keep_adapters_in_use(core: NodeCore, store: AdapterStore) -> None:
    while True:
        await asyncio.sleep(_EVERY_S)
        for digest in {attempt.sequences[0].request.adapter for attempt in core.attempts.values()}:
            store.keep(digest)
