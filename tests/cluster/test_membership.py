"""Membership, against a real etcd."""

import asyncio
import contextlib
import signal

import msgspec
import pytest

from baton.cluster import LEASE_TTL_S, Etcd, Registration, Registry
from baton.protocol import Fingerprint, NodeRecord
from tests.client import until
from tests.cluster.watching import Watcher, running
from tests.records import count_members, record
from tests.rig import Rig, prompt

VERSION_1 = {
    "role": "decode",
    "rank": 2,
    "incarnation": "a1",
    "state": "ready",
    "address": "127.0.0.1:40211",
    "pid": 4242,
    "kernel": "avx2",
    "block_size": 16,
    "num_blocks": 4096,
    "fingerprint": {"weights": "w", "tokenizer": "t", "dtype": "float32", "protocol": 1},
    "failures": 0,
    "problem": "",
}


class Proxy:
    """A link to etcd that can be cut."""

    def __init__(self, port):
        self.is_cut = False
        self._port = port
        self._writers = []

    def cut(self):
        self.is_cut = True
        for writer in self._writers:
            writer.close()

    async def serve(self, reader, writer):
        if not self.is_cut:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
            self._writers += writer, far_writer
            await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
        writer.close()

    async def _pump(self, reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)


def test_a_version_1_record_is_read_and_written_whole():
    stored = {"version": 1, "record": VERSION_1}
    registry = Registry(Etcd(()), "baton")
    node = registry.decode(b"baton/nodes/decode-2", msgspec.msgpack.encode(stored))
    assert (node.id, node.capacity, node.fingerprint) == ("decode-2", 65536, Fingerprint("w", "t", "float32", 1))
    added = {"tensor_parallel_size": 1, "follower_pids": [], "kv_transport": "grpc"}
    added["fingerprint"] = VERSION_1["fingerprint"] | dict.fromkeys(
        ["chat_template", "generation_config", "config", "commit", "generation", "adapters"], ""
    )
    assert msgspec.msgpack.decode(registry.encode(node)[1]) == stored | {"record": VERSION_1 | added}


async def test_a_watcher_sees_members_come_and_go_and_passes_over_what_it_cannot_read(etcd):
    registry, watcher = Registry(etcd.client, "come-and-go"), Watcher()
    async with registry.etcd.connect() as client:
        await client.put(registry.key(NodeRecord, "junk"), b"\xc1")
        await client.put(registry.key(NodeRecord, "newer"), msgspec.msgpack.encode({"version": 2, "record": VERSION_1}))
        await client.put(*Registry(etcd.client, "come-and-go-too").encode(record("decode", 5)))
    async with running(watcher.watch(registry)):
        async with running(Registration(registry, record("decode")).hold()):
            await until(lambda: watcher.ids == ["decode-0"])
        await until(lambda: watcher.ids == [])


async def test_a_watcher_that_was_cut_off_during_a_compaction_ends_with_the_true_list(own_etcd):
    direct, proxy, watcher = Registry(own_etcd.client, "baton"), Proxy(own_etcd.port), Watcher()
    async with await asyncio.start_server(proxy.serve, "127.0.0.1") as server, direct.etcd.connect() as client:
        await client.put(*direct.encode(record("decode", 0)))
        proxied = Registry(Etcd((f"127.0.0.1:{server.sockets[0].getsockname()[1]}",)), "baton")
        async with running(watcher.watch(proxied)):
            await until(lambda: watcher.ids == ["decode-0"])
            proxy.cut()
            await client.delete(direct.key(NodeRecord, "decode-0"))
            last = await client.put(*direct.encode(record("decode", 1)))
            await client.compact(last.header.revision, physical=True)
            assert watcher.ids == ["decode-0"]
            proxy.is_cut = False
            await until(lambda: watcher.ids == ["decode-1"])
            await client.put(*direct.encode(record("decode", 2)))
            await until(lambda: watcher.ids == ["decode-1", "decode-2"])


@pytest.mark.slow
async def test_serving_goes_on_whatever_happens_to_etcd(own_etcd, tokenizer_folder):
    async def all_are_registered():
        return await count_members(rig.registry) == 3

    async def serve_for(seconds):
        deadline = asyncio.get_running_loop().time() + seconds
        while asyncio.get_running_loop().time() < deadline:
            await rig.matches_reference(prompt(20), 50)
            assert await rig.is_healthy()

    async with Rig(own_etcd, tokenizer_folder) as rig:
        rig.dials["decode-0"].step_s.value = 0.01
        async with rig.registry.etcd.connect() as client:
            await client.revoke_lease((await client.get(rig.registry.key(NodeRecord, "decode-0"))).lease)
            await client.delete(rig.registry.key(NodeRecord, "prefill-0"))
        await serve_for(0.1)
        await until(all_are_registered)

        own_etcd.process.send_signal(signal.SIGSTOP)
        await serve_for(1.5 * LEASE_TTL_S)
        own_etcd.stop()
        await serve_for(1.5 * LEASE_TTL_S)
        await asyncio.to_thread(own_etcd.revive)  # It comes back empty.
        await serve_for(0.1)
        await until(all_are_registered)

        rig.start_node("decode-1")  # The watch works again.
        await rig.node_where("decode-1", lambda node: node["state"] == "ready")


async def test_a_dead_node_leaves_status_when_its_lease_runs_out(rig):
    async def names():
        return list(await rig.nodes()) == ["decode-0"]

    rig.kill("prefill-0")
    assert "cannot be reached" in (await rig.node_where("prefill-0", lambda node: node["problem"]))["problem"]
    await until(names)


async def test_a_controller_is_ready_once_it_has_read_etcd_though_it_has_no_node(own_etcd, tokenizer_folder):
    async def status_of(path):
        return (await rig.call("GET", path))[0]

    rig = Rig(own_etcd, tokenizer_folder)
    own_etcd.stop()
    server = rig.make_server(0, rig.settings)
    await server.start()
    try:
        assert [await status_of(path) for path in ("/live", "/ready", "/health")] == [200, 503, 503]
        await asyncio.to_thread(own_etcd.revive)
        await until(lambda: server.controller.knows_members)
        assert [await status_of(path) for path in ("/live", "/ready", "/health")] == [200, 200, 503]
    finally:
        await server.stop()
