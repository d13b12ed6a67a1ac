"""A host's part in rolling a change: its record of what it runs and wants, and the lock by which hosts take turns."""

import asyncio
import contextlib
import logging
import time
from typing import Any, Self

import aetcd
from msgspec import structs

from baton.cluster import ETCD_ERRORS, LEASE_TTL_S, Registration, Registry, Rollout
from baton.launch._background import in_background
from baton.protocol import RolloutRecord, Turn
from baton.tasks import Tasks

_POLL_S = 2.0
# Before a turn, the hosts must have stayed the same for so long. By then all have written to an etcd that came back
# empty, the records of a dead one are gone, and load balancers have found the controller that changed last.
_SETTLE_S = LEASE_TTL_S
_NOTICE_S = 10  # For load balancers to see that a controller is no longer ready, before it stops listening.
_TURN_TTL_S = 60

_log = logging.getLogger(__name__)


class HostRollout:
    """The coroutines run on the background loop."""

    def __init__(self, registry: Registry, record: RolloutRecord) -> None:
        self.record = record
        self._registry = registry
        self._registration = Registration(registry, self.record)
        self._tasks = Tasks()
        self._open_turn: Turn | None = None
        self._view: object = None
        self._settled_s = 0.0
        self._summary = ""

    def __enter__(self) -> Self:
        in_background(self._start()).result()
        return self

    def __exit__(self, *_: object) -> None:
        in_background(self._tasks.cancel()).result()

    async def update(self, **changes: Any) -> None:
        if (record := structs.replace(self.record, **changes)) != self.record:
            self.record = record
            self._registration.update(record)

    async def leave(self) -> None:
        """Return once the host may drain."""
        await self.update(state="leaving")
        await asyncio.sleep(_NOTICE_S * self.record.has_controllers)

    async def take_turn(self) -> None:
        """Return once it is this host's turn, which it can be only while its record `wants` the head's generation."""
        self._open_turn = self._view = None  # Of a change that was undone.
        while True:
            with contextlib.suppress(*ETCD_ERRORS):  # The registration says what is wrong with etcd.
                async with self._registry.etcd.connect() as client:
                    while not await self._try_turn(client):  # noqa: ASYNC110
                        await asyncio.sleep(_POLL_S)
                    return
            self._view = None
            await asyncio.sleep(_POLL_S)

    async def _start(self) -> None:
        self._tasks.spawn(self._registration.hold())

    async def _try_turn(self, client: aetcd.Client) -> bool:
        entry = await client.get(self._registry.key(Turn, Turn.ID))
        rollout = Rollout(await self._registry.list_all(client))
        if not entry and self._open_turn and not rollout.is_over(self._open_turn):
            await self._write(client, self._open_turn, 0)  # etcd has come back empty.
            return False
        self._open_turn = turn = rollout.open_turn
        if entry and turn:
            # The lock outlasts a holder that cannot start, for as long as any host waits.
            await client.refresh_lease(entry.lease)
            if turn.host == self.record.id:  # The answer to its write was lost.
                return True
        chosen, obstacle = rollout.next_host(), rollout.obstacle()
        if (view := (chosen, obstacle, {host.id for host in rollout.hosts})) != self._view:
            self._view, self._settled_s = view, time.monotonic() + _SETTLE_S
        if chosen != self.record or time.monotonic() < self._settled_s:
            return False
        if obstacle:
            if (summary := rollout.summary()) != self._summary:
                _log.info("%s", summary)
                self._summary = summary
            return False
        return await self._write(client, rollout.turn_for(self.record), entry.mod_revision if entry else 0)

    async def _write(self, client: aetcd.Client, turn: Turn, revision: int) -> bool:
        """Unless another host has written since that `revision` of the key."""
        (key, value), steps = self._registry.encode(turn), client.transactions
        lease = await client.lease(_TURN_TTL_S)
        return bool((await client.transaction([steps.mod(key) == revision], [steps.put(key, value, lease.id)], []))[0])


def running_commit(registry: Registry, source: str) -> str | None:
    """The hub's commit that the cluster's hosts already serve for this model and revision."""

    async def look() -> Rollout:
        async with registry.etcd.connect() as client:
            return Rollout(await registry.list_all(client))

    with contextlib.suppress(*ETCD_ERRORS):
        return next((host.commit for host in in_background(look()).result().hosts if host.source == source), None)
    return None
