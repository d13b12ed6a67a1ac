"""Recurrent states cross between nodes of any numbers of ranks, over real gRPC."""

import asyncio
import time
from dataclasses import replace

import pytest

from kv_transfer import _frames
from tests.client import until
from tests.marked_states import STATE, MarkedStates
from tests.node.test_moves import LONG, UnequalRig, stream_on_decode_0
from tests.rank_rig import HEADS, SHAPE, RankEngine, RankRig
from tests.rig import Rig, prompt, reference


class _RecurrentRank(RankEngine):
    def __init__(self, config, shard, *rest):
        super().__init__(config, shard, *rest)
        self.states = MarkedStates(config.state_slots, shard.part(STATE.heads))
        self.shape = replace(self.shape, state=self.states.shape)

    def run(self, slices, on_layer):
        samples, engine = super().run(slices, on_layer), next(iter(self.heads.values()))
        if any(piece.stop - piece.start > 1 for piece in slices):
            time.sleep(0.01)  # The last layer is recurrent, so the KV is all there before the state is.
        self.states.step(slices, lambda piece, length: engine.marks(piece.blocks, length)[-1])
        return samples


@pytest.fixture(autouse=True)
def recurrent(monkeypatch):
    def identity(rig, *arguments, usual=Rig.identity):
        own = usual(rig, *arguments)
        return replace(own, config=replace(own.config, state_slots=5), kv_shape=replace(own.kv_shape, state=STATE))

    monkeypatch.setattr(Rig, "identity", identity)
    monkeypatch.setattr("tests.rank_rig.RankEngine", _RecurrentRank)
    monkeypatch.setattr(_frames, "FRAME_BYTES", 8)


@pytest.mark.parametrize("sizes", [(1, 2), (8, 2), pytest.param((2, 8), marks=pytest.mark.slow)])
async def test_each_head_of_a_state_crosses_once_though_ranks_share_kv_heads(etcd, tokenizer_folder, sizes):
    settings = {"prefill_chunk_size": 32, "prefill_set": {"block_size": 5}, "decode_set": {"block_size": 8}}
    async with RankRig(etcd, tokenizer_folder, sizes=sizes, **settings) as rig:
        await asyncio.gather(*(rig.matches_reference(prompt(length, length), 12) for length in (1, 73)))
        longer = prompt(73, 73) + prompt(9)
        reply = await rig.complete(longer, 6, n=3, seed=0, ignore_eos=True)
        assert [each["token_ids"] for each in reply["choices"]] == [reference(longer, 6, 0, each) for each in range(3)]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 55
        await rig.until_idle()
        moved = (1 + 73 + 10) * SHAPE.token_bytes * max(1, sizes[1] // HEADS) + 3 * STATE.slot_bytes
        await rig.node_where("decode", lambda node: node["kv_bytes_received"] == moved)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(2, 1), (2, 4)])
async def test_moved_choices_take_their_states_along(etcd, tokenizer_folder, sizes):
    async with UnequalRig(etcd, tokenizer_folder, decode_sizes=sizes) as rig:
        source, target = (nodes := rig.leaders).values()
        task = await stream_on_decode_0(
            rig, lambda: rig.streamed(prompt(20), LONG, seed=0, ignore_eos=True, n=2), nodes
        )
        source.core.drain(moves=True)
        made = [each["token_ids"] for each in (await task)["choices"]]
        assert made == [reference(prompt(20), LONG, choice=choice) for choice in range(2)]
        assert (target.core.arrivals.sequences_moved, target.core._rates.prompt_tokens_computed) == (2, 0)
        await until(lambda: not any(any(node.core.scheduler.ledger.load()) for node in nodes.values()))
