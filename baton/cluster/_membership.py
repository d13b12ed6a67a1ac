"""Who is in the cluster: each member keeps a record in etcd under a lease, and controllers watch the nodes' records.

A key is CLUSTER/nodes/ID or CLUSTER/controllers/ID. A value is the msgpack map {"version": 1, "record": {...}}.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import aetcd
import grpc
import msgspec

from baton.cluster._channels import DIRECT
from baton.core._member import ControllerRecord, NodeRecord

RECORD_VERSION = 1
LEASE_TTL_S = 10

_CALL_TIMEOUT_S = 3
_RETRY_S = 0.5
# etcd hangs up on clients that ping more often than every 5 s.
_OPTIONS = DIRECT | {
    "grpc.keepalive_time_ms": 6000,
    "grpc.http2.ping_timeout_ms": 4000,
    "grpc.http2.max_pings_without_data": 0,
}

ETCD_ERRORS = (aetcd.ClientError, grpc.RpcError, TimeoutError)

_log = logging.getLogger(__name__)


class _Envelope(msgspec.Struct):
    version: int
    record: msgspec.Raw


def encode_record(record: NodeRecord | ControllerRecord) -> bytes:
    return msgspec.msgpack.encode({"version": RECORD_VERSION, "record": record})


def decode_node(value: bytes) -> NodeRecord:
    envelope = msgspec.msgpack.decode(value, type=_Envelope)
    if envelope.version != RECORD_VERSION:
        raise msgspec.DecodeError(f"it has version {envelope.version}, and this release reads {RECORD_VERSION}")
    return msgspec.msgpack.decode(envelope.record, type=NodeRecord)


@dataclass(frozen=True)
class Registry:
    """One cluster's corner of an etcd."""

    host: str
    port: int
    cluster_name: str

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[aetcd.Client]:
        client = aetcd.Client(self.host, self.port, timeout=_CALL_TIMEOUT_S, options=_OPTIONS)
        client.metadata = (("hasleader", "true"),)  # Or a watch stays silent on a member that has lost its quorum.
        async with client:
            yield client

    def key(self, suffix: str) -> bytes:
        return f"{self.cluster_name}/{suffix}".encode()

    async def count_members(self) -> int:
        """Raise one of ETCD_ERRORS if etcd does not answer."""
        async with self.connect() as client:
            return len(await client.get_prefix(self.key("")))

    async def watch_nodes(self, changed: Callable[[list[NodeRecord]], None]) -> None:
        """Call `changed` with all the nodes at first and after every change, until cancelled."""
        prefix = self.key("nodes/")
        while True:
            # A watch never resumes, so after any error, compaction included, list again and watch from there.
            with contextlib.suppress(*ETCD_ERRORS):
                async with self.connect() as client:
                    listing = await client.get_prefix(prefix)
                    records = {entry.key: _read(entry.key, entry.value) for entry in listing}
                    changed([record for record in records.values() if record])
                    async for event in await client.watch_prefix(prefix, start_revision=listing.header.revision + 1):
                        if event.kind == aetcd.EventKind.PUT:
                            records[event.kv.key] = _read(event.kv.key, event.kv.value)
                        else:
                            records.pop(event.kv.key, None)
                        changed([record for record in records.values() if record])
            await asyncio.sleep(_RETRY_S)


def _read(key: bytes, value: bytes) -> NodeRecord | None:
    try:
        return decode_node(value)
    except msgspec.DecodeError as error:
        _log.warning("Ignoring the etcd record %r: %s", key, error)
        return None


class Registration:
    """Keeps one member's record in etcd."""

    def __init__(self, registry: Registry, record: NodeRecord | ControllerRecord) -> None:
        self._registry = registry
        self._key = registry.key(f"{'nodes' if isinstance(record, NodeRecord) else 'controllers'}/{record.id}")
        self._record = record
        self._changed = asyncio.Event()

    def update(self, record: NodeRecord | ControllerRecord) -> None:
        self._record = record
        self._changed.set()

    async def hold(self) -> None:
        """Register, and again whenever the lease or the record is lost. Cancelling this removes the record."""
        while True:
            with contextlib.suppress(*ETCD_ERRORS):
                async with self._registry.connect() as client:
                    lease = await client.lease(LEASE_TTL_S)
                    try:
                        await self._refresh(client, lease.id)
                    except asyncio.CancelledError:
                        with contextlib.suppress(*ETCD_ERRORS):
                            await client.revoke_lease(lease.id)
                        raise
            await asyncio.sleep(_RETRY_S)

    async def _refresh(self, client: aetcd.Client, lease_id: int) -> None:
        self._changed.set()
        # Refreshing an expired lease raises nothing, and returns a TTL of 0.
        while (reply := await client.refresh_lease(lease_id)) and reply.TTL > 0:
            if self._changed.is_set() or not await client.get(self._key):
                self._changed.clear()
                await client.put(self._key, encode_record(self._record), lease=lease_id)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LEASE_TTL_S / 4):
                    await self._changed.wait()
