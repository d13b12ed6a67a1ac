"""Who is in the cluster: each member keeps a record in etcd under a lease, and controllers watch the records.

A key is CLUSTER/FOLDER/ID. A value is the msgpack map {"version": 1, "record": {...}}. Where the cluster has a token,
the map also has a "signature", so that others who can write to a shared etcd cannot pose as a node and get prompts.
"""

import asyncio
import contextlib
import hmac
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import aetcd
import msgspec

from baton.cluster._etcd_client import ETCD_ERRORS, Etcd
from baton.cluster._trouble import Trouble
from baton.protocol import (
    Catalogue,
    Claim,
    ControllerRecord,
    HostRecord,
    NodeRecord,
    PlannerRecord,
    Record,
    RolloutRecord,
    Turn,
)

RECORD_VERSION = 1
LEASE_TTL_S = 10

_MAX_STEPS = 128  # etcd's limit for one transaction.
_FOLDERS: dict[type[Record], str] = {
    NodeRecord: "nodes",
    ControllerRecord: "controllers",
    HostRecord: "hosts",
    Claim: "claims",
    Catalogue: "adapters",
    RolloutRecord: "rollout",
    Turn: "turns",
    PlannerRecord: "planner",
}
_KINDS = {folder.encode(): kind for kind, folder in _FOLDERS.items()}

_log = logging.getLogger(__name__)


class _Envelope(msgspec.Struct, omit_defaults=True):
    version: int
    record: msgspec.Raw
    signature: bytes = b""


@dataclass(frozen=True)
class Registry:
    """One cluster's corner of an etcd."""

    etcd: Etcd
    cluster_name: str
    token: str | None = field(default=None, repr=False)

    def key(self, kind: type[Record], record_id: str = "") -> bytes:
        return f"{self.cluster_name}/{_FOLDERS[kind]}/{record_id}".encode()

    def encode(self, record: Record) -> tuple[bytes, bytes]:
        """Return a record's key and its value."""
        key, raw = self.key(type(record), record.id), msgspec.msgpack.encode(record)
        return key, msgspec.msgpack.encode(_Envelope(RECORD_VERSION, msgspec.Raw(raw), self._sign(key, raw)))

    def decode(self, key: bytes, value: bytes) -> Record | None:
        if (kind := _KINDS.get(key.split(b"/")[1])) is None:
            return None
        try:
            envelope = msgspec.msgpack.decode(value, type=_Envelope)
            if envelope.version != RECORD_VERSION:
                raise msgspec.DecodeError(f"it has version {envelope.version}, and this release reads {RECORD_VERSION}")
            if self.token and not hmac.compare_digest(envelope.signature, self._sign(key, bytes(envelope.record))):
                raise msgspec.DecodeError("it is not signed with this cluster's token")
            return msgspec.msgpack.decode(envelope.record, type=kind)
        except msgspec.DecodeError as error:
            _log.warning("Ignoring the etcd record %r: %s", key, error)
            return None

    async def get_host(self, client: aetcd.Client, host_id: str) -> HostRecord | None:
        entry = await client.get(self.key(HostRecord, host_id))
        record = entry and self.decode(entry.key, entry.value)
        return record if isinstance(record, HostRecord) else None

    async def list_hosts(self, client: aetcd.Client) -> list[HostRecord]:
        """The oldest first."""
        entries = sorted(await client.get_prefix(self.key(HostRecord)), key=_birth)
        found = (self.decode(entry.key, entry.value) for entry in entries)
        return [host for host in found if isinstance(host, HostRecord)]

    async def list_all(self, client: aetcd.Client) -> list[Record]:
        """The oldest first."""
        entries = sorted(await client.get_prefix(f"{self.cluster_name}/".encode()), key=_birth)
        return [record for entry in entries if (record := self.decode(entry.key, entry.value))]

    async def rewrite_hosts(self, change: Callable[[list[HostRecord]], list[HostRecord]]) -> list[HostRecord]:
        """`change` may be called again, with fresher records.

        Each record stays under its host's lease, so a host that leaves takes its counts with it.
        """
        async with self.etcd.connect() as client:
            steps = client.transactions
            while True:
                entries = {entry.key: entry for entry in await client.get_prefix(self.key(HostRecord))}
                found = (self.decode(key, entry.value) for key, entry in entries.items())
                old = [host for host in found if isinstance(host, HostRecord)]
                new = change(old)
                changed = [self.encode(host) for host in set(new) - set(old)][:_MAX_STEPS]
                if not changed:
                    return new
                # If another call has come between, nothing is written, and the next round starts from its result.
                is_written, _ = await client.transaction(
                    [steps.mod(key) == entries[key].mod_revision for key, _ in changed],
                    [steps.put(key, value, entries[key].lease) for key, value in changed],
                    [],
                )
                if is_written and len(changed) < _MAX_STEPS:
                    return new

    async def watch(self, changed: Callable[[list[Record]], None], trouble: Trouble) -> None:
        """Call `changed` with all the records, the oldest first, now and after every change, until cancelled."""
        prefix = f"{self.cluster_name}/".encode()
        while True:
            # A watch never resumes, so after any error, compaction included, list again and watch from there.
            try:
                async with self.etcd.connect() as client:
                    listing = await client.get_prefix(prefix)
                    records = {entry.key: self.decode(entry.key, entry.value) for entry in sorted(listing, key=_birth)}
                    changed([record for record in records.values() if record])
                    async for changes in client.follow(prefix, listing.header.revision + 1):
                        trouble.passed()
                        for key, value in changes:
                            if value is None:
                                records.pop(key, None)
                            else:
                                records[key] = self.decode(key, value)
                        changed([record for record in records.values() if record])
            except ETCD_ERRORS as error:
                await asyncio.sleep(trouble.failed(error))

    async def hold_lease(self, tend: Callable[[aetcd.Client, int], Awaitable[None]], trouble: Trouble) -> None:
        """Call `tend` again and again with a live lease, which it must return from within a few seconds.

        A lease that is lost is replaced, and no error ends this. Cancelling it revokes the lease.
        """
        while True:
            try:
                async with self.etcd.connect() as client:
                    lease = await client.lease(LEASE_TTL_S)
                    try:
                        # Refreshing an expired lease raises nothing, and returns a TTL of 0.
                        while (reply := await client.refresh_lease(lease.id)) and reply.TTL > 0:
                            await tend(client, lease.id)
                            trouble.passed()
                    except asyncio.CancelledError:
                        with contextlib.suppress(*ETCD_ERRORS):
                            await client.revoke_lease(lease.id)
                        raise
                    raise TimeoutError("The lease has expired")
            except Exception as error:  # Whatever it is, the member serves better with its records than without.
                await asyncio.sleep(trouble.failed(error))

    def _sign(self, key: bytes, record: bytes) -> bytes:
        return hmac.digest(self.token.encode(), key + b"\0" + record, "sha256") if self.token else b""


def _birth(entry: aetcd.KeyValue) -> int:
    return int(entry.create_revision)


class Registration:
    """Keeps one member's record in etcd."""

    def __init__(self, registry: Registry, record: NodeRecord | ControllerRecord | RolloutRecord) -> None:
        self.trouble = Trouble(registry.etcd, record.id, "keep its record")
        self._registry = registry
        self._record = record
        self._changed = asyncio.Event()
        self._lease_id = 0

    def update(self, record: NodeRecord | ControllerRecord | RolloutRecord) -> None:
        self._record = record
        self._changed.set()

    async def hold(self) -> None:
        """Register, and again whenever the lease or the record is lost. Cancelling this removes the record."""
        await self._registry.hold_lease(self._tend, self.trouble)

    async def _tend(self, client: aetcd.Client, lease_id: int) -> None:
        is_stale = self._changed.is_set() or lease_id != self._lease_id
        self._changed.clear()
        key, value = self._registry.encode(self._record)
        if is_stale or not await client.get(key):
            await client.put(key, value, lease=lease_id)
            self._lease_id = lease_id
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LEASE_TTL_S / 4):
                await self._changed.wait()
