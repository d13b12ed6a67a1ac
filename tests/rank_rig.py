"""A rig whose nodes have several ranks, all on the test's event loop: real gRPC and rank links, and marked KV."""

import asyncio
import struct
import tempfile
import threading
import time
from dataclasses import replace
from functools import partial

from baton.core import Shard
from baton.launch.supervision._actor import MemberRunner
from baton.node.ranks import Follower
from baton.node.server import Node
from tests.marked_engine import MarkedEngine, shape_of
from tests.rig import Rig
from tests.rig_node import VOCAB_SIZE

HEADS = 4
SHAPE = replace(MarkedEngine.shape, heads=HEADS)


class RankEngine:
    """A marked engine for each head. A mark travels mixed with its head's number, so a misplaced one is wrong."""

    kernel, guides, graph_steps, allocate_on_device = "marked", None, 0, None

    def __init__(self, config, shard, peers, barrier):
        self.cache = self
        self.heads = {head: MarkedEngine(config, VOCAB_SIZE) for head in shard.kv_heads(HEADS)}
        self.shape = replace(shape_of(config), heads=len(self.heads))
        self.bytes_read = self.step_s = 0
        self._peers, self._barrier = peers, barrier
        peers[shard.rank] = self

    def run(self, slices, on_layer):
        time.sleep(self.step_s)
        *others, last = self.heads.values()
        samples = [*(engine.run(slices) for engine in others), last.run(slices, on_layer)]
        self.seen = [[engine.marks(piece.blocks, piece.stop) for piece in slices] for engine in self.heads.values()]
        self._barrier.wait()  # In place of the collectives.
        assert all(marks == self.seen[0] for peer in self._peers.values() for marks in peer.seen), "a head is wrong"
        return samples[0]

    def read_into(self, out, blocks, tokens, layers, heads):
        columns = [
            [mark ^ head for (mark,) in struct.iter_unpack("q", engine.read(blocks, tokens, layers))]
            for head, engine in list(self.heads.items())[heads.start : heads.stop]
        ]
        marks = [mark for row in zip(*columns, strict=True) for mark in row]
        self.bytes_read += 8 * len(marks)
        out[:] = struct.pack(f"{len(marks)}q", *marks)

    def write(self, blocks, tokens, layers, data, heads):
        for place, (head, engine) in enumerate(list(self.heads.items())[heads.start : heads.stop]):
            marks = [mark ^ head for mark in data.cast("q")[place :: len(heads)]]
            engine.write(blocks, tokens, layers, struct.pack(f"{len(marks)}q", *marks))

    def expect(self, blocks, windowed=False):
        assert blocks

    def copy_block(self, source, target, windowed):
        for engine in self.heads.values():
            engine.copy_block(source, target, windowed)


class RankRig(Rig):
    def __init__(self, *arguments, sizes, **settings):
        super().__init__(*arguments, **settings)
        self.runners, self.engines = {}, {}  # By node, and then by rank.
        self.ends = {"running"}  # Each rank's phase at the end, or why it failed.
        self._sizes = dict(zip(("prefill", "decode"), sizes, strict=True))
        self._folder = tempfile.TemporaryDirectory()
        self._barriers, self._runs = [], []

    def start_node(self, name):
        identity = self.identity(name)
        identity = replace(identity, kv_shape=replace(identity.kv_shape, heads=HEADS))
        size = self._sizes[identity.role]
        self.runners[name], self.engines[name] = [], {}
        self._barriers.append(threading.Barrier(size))
        for rank in range(size):
            shard = Shard(rank, size, f"{self._folder.name}/{name}")
            load = partial(RankEngine, identity.config, shard, self.engines[name], self._barriers[-1])
            if rank:
                build = partial(Follower, shard, identity.kv_shape, self.network, load, identity.kv_transport)
            else:
                build = partial(Node, replace(identity, shard=shard), load)
            self.runners[name].append(runner := MemberRunner(build))
            self._runs.append(asyncio.create_task(runner.run()))

    def rank(self, name, rank):
        return self.runners[name][rank].member

    async def __aexit__(self, *_):
        phases = {
            runner.liveness.reason or runner.liveness.phase for runners in self.runners.values() for runner in runners
        }
        await super().__aexit__()
        for barrier in self._barriers:
            barrier.abort()
        for run in self._runs:
            run.cancel()
        await asyncio.wait(self._runs)
        self._folder.cleanup()
        assert phases == self.ends
