"""A host's own records in etcd: the node counts that it is asked for, and its claims to its members' ids."""

import asyncio
import contextlib
import threading
import time
from itertools import count
from typing import Self

import aetcd

from baton.cluster import ETCD_ERRORS, LEASE_TTL_S, Registry, Trouble
from baton.core import Kind, StartupError, member_id
from baton.launch._background import in_background
from baton.protocol import Claim, HostRecord, NodeRecord
from baton.tasks import Tasks

_POLL_S = 2.0


class HostRegistration:
    """All of them hang on one lease. When etcd has lost them, they are written again as they last were."""

    def __init__(self, registry: Registry, record: HostRecord) -> None:
        self.record = record
        self._registry = registry
        self._held: frozenset[str] = frozenset()
        self._in_use: set[str] = set()  # Also those that were lost, until their members have drained.
        self._client: aetcd.Client | None = None
        self._lease_id = 0
        self._lock = asyncio.Lock()
        self._tasks = Tasks()
        self._is_rewritten = asyncio.Event()
        self._has_news = threading.Event()
        self._is_admitted = False
        self._rival: HostRecord | None = None  # An older host with other weights.
        self._patient_until_s = time.monotonic() + LEASE_TTL_S + 2  # The record of a killed host lasts this long.

    def __enter__(self) -> Self:
        in_background(self._start()).result()
        return self

    def __exit__(self, *_: object) -> None:
        in_background(self._tasks.cancel()).result()

    def wait(self, timeout_s: float) -> None:
        """Return early if `record` changes."""
        self._has_news.wait(timeout_s)
        self._has_news.clear()

    def holds(self, member: str) -> bool:
        """Another host can have taken an id while this one was cut off."""
        return member in self._held

    def claim(self, kind: Kind, least_index: int = 0) -> int | None:
        """Take the lowest index that is free in the cluster, or return None while etcd is away.

        Raise StartupError if the hosts that came first have other weights.
        """
        if (rival := self._rival) and time.monotonic() > self._patient_until_s:
            raise StartupError(
                f"This host's weights differ from those of the host {rival.address}, which joined first. Fetch them "
                "anew on both. To change the cluster's weights, first stop every host that has nodes."
            )
        return in_background(self._claim(kind, least_index)).result()

    def release(self, member: str) -> None:
        in_background(self._release(member)).result()

    def stand_in(self, record: NodeRecord) -> None:
        """Write a node's record while it has no process, unless etcd is away."""
        in_background(self._stand_in(record)).result()

    async def _start(self) -> None:
        trouble = Trouble(self._registry.etcd, "This host", "keep its lease")
        self._tasks.spawn(self._registry.hold_lease(self._tend, trouble))
        self._tasks.spawn(self._follow())

    async def _follow(self) -> None:
        """This only hastens the next look at the record, which also reports any trouble."""
        while True:
            with contextlib.suppress(*ETCD_ERRORS):
                async with self._registry.etcd.connect() as client:
                    async for _ in client.follow(self._registry.key(HostRecord, self.record.id), revision=0):
                        self._is_rewritten.set()
            await asyncio.sleep(_POLL_S)

    async def _tend(self, client: aetcd.Client, lease_id: int) -> None:
        async with self._lock:
            self._client = None
            self._is_rewritten.clear()
            stored = await self._registry.get_host(client, self.record.id)
            if stored and stored != self.record:
                self.record = stored
                self._has_news.set()
            if not stored or lease_id != self._lease_id:
                self._held = frozenset([each for each in self._held if await self._take(client, lease_id, each)])
                await client.put(*self._registry.encode(self.record), lease=lease_id)
            if not self._is_admitted:
                self._rival = await self._find_rival(client)
                self._is_admitted = self._rival is None
            self._client, self._lease_id = client if self._is_admitted else None, lease_id
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_S):
                await self._is_rewritten.wait()

    async def _find_rival(self, client: aetcd.Client) -> HostRecord | None:
        """A host looks only after it has written its own record, so of two that come at once, one sees the other."""
        if own := self.record.fingerprint:
            for host in await self._registry.list_hosts(client):
                if host.fingerprint and host.fingerprint.without_weights() == own.without_weights():
                    return None if host.fingerprint == own else host
        return None

    async def _take(self, client: aetcd.Client, lease_id: int, member: str) -> bool:
        key, value = self._registry.encode(Claim(id=member, host=self.record.id))
        steps = client.transactions
        for condition in steps.create(key) == 0, steps.value(key) == value:  # It is free, or on our earlier lease.
            if (await client.transaction([condition], [steps.put(key, value, lease_id)], []))[0]:
                return True
        return False

    async def _claim(self, kind: Kind, least_index: int) -> int | None:
        async with self._lock:
            if self._client is None or self._client.channel is None:
                return None
            with contextlib.suppress(*ETCD_ERRORS):
                taken = {entry.key for entry in await self._client.get_prefix(self._registry.key(Claim))}
                for index in count(least_index):
                    member = member_id(kind, index)
                    is_free = member not in self._in_use and self._registry.key(Claim, member) not in taken
                    if is_free and await self._take(self._client, self._lease_id, member):
                        self._held |= {member}
                        self._in_use.add(member)
                        return index
        return None

    async def _release(self, member: str) -> None:
        async with self._lock:
            if self._client is not None and self._client.channel is not None:
                steps = self._client.transactions
                # A node that was killed has left its record.
                deletions = [steps.delete(self._registry.key(kind, member)) for kind in (NodeRecord, Claim)]
                with contextlib.suppress(*ETCD_ERRORS):
                    await self._client.transaction([self._is_ours(self._client, member)], deletions, [])
            self._held -= {member}
            self._in_use.discard(member)

    async def _stand_in(self, record: NodeRecord) -> None:
        if (client := self._client) is not None and client.channel is not None:
            (key, value), steps = self._registry.encode(record), client.transactions
            with contextlib.suppress(*ETCD_ERRORS):
                # A write that etcd gets late must not replace the next process's own.
                is_unchanged = steps.mod(key) == (old.mod_revision if (old := await client.get(key)) else 0)
                conditions = [is_unchanged, self._is_ours(client, record.id)]
                await client.transaction(conditions, [steps.put(key, value, self._lease_id)], [])

    def _is_ours(self, client: aetcd.Client, member: str) -> object:
        """A transaction's condition. This host may not know yet that its lease has run out."""
        key, value = self._registry.encode(Claim(id=member, host=self.record.id))
        return client.transactions.value(key) == value
