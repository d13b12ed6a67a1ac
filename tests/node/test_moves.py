"""Running sequences move between real decode nodes, and nodes switch roles, over real gRPC."""

import asyncio
import signal
from dataclasses import replace

import pytest

from baton.core import BatonError, other_role
from tests.client import until
from tests.rank_rig import RankRig
from tests.rig import Rig, prompt, reference

LONG = 400


async def stream_on_decode_0(rig, send, nodes):
    """Start a request on decode-0, and return once it decodes there, slowly enough to be moved."""
    rig.engines["decode-0"][0].step_s = 0.02
    nodes["decode-1"].core.drain(moves=False)
    await rig.node_where("decode-1", lambda node: node["state"] == "drained")
    task = asyncio.create_task(send())
    await until(lambda: any(each.output_len > 3 for each in nodes["decode-0"].core.scheduler.ledger.decoding))
    nodes["decode-1"].core.resume()
    nodes["decode-1"]._flush()
    return task


class UnequalRig(RankRig):
    def __init__(self, *arguments, decode_sizes, **settings):
        super().__init__(*arguments, sizes=(1, 1), prefill=0, decode=2, **settings)
        self._decode_sizes = decode_sizes

    def identity(self, name):
        identity = super().identity(name)
        other = self.settings.scheduler_config(other_role(identity.role), on_gpu=False, default_blocks=1000)
        return replace(identity, other_config=other)

    def start_node(self, name):
        self._sizes["decode"] = self._decode_sizes[int(name[-1])]
        super().start_node(name)

    @property
    def leaders(self):
        return {name: self.rank(name, 0) for name in self.runners}


@pytest.mark.parametrize(
    ("sizes", "window", "choices"), [((2, 1), 8, 2), pytest.param((2, 4), None, 1, marks=pytest.mark.slow)]
)
async def test_a_moved_stream_has_the_same_tokens_and_computes_none_again(
    etcd, tokenizer_folder, sizes, window, choices
):
    async with UnequalRig(etcd, tokenizer_folder, window, decode_sizes=sizes) as rig:
        source, target = (nodes := rig.leaders).values()
        tokens = prompt(70)
        task = await stream_on_decode_0(
            rig, lambda: rig.streamed(tokens, LONG, seed=0, ignore_eos=True, n=choices), nodes
        )
        source.core.drain(moves=True)
        reply = await task
        assert [each["token_ids"] for each in reply["choices"]] == [
            reference(tokens, LONG, choice=choice) for choice in range(choices)
        ]
        assert source.core.departures.sequences_moved == target.core.arrivals.sequences_moved == choices
        assert target.core._rates.prompt_tokens_computed == 0
        await until(lambda: not any(any(node.core.scheduler.ledger.load()) for node in nodes.values()))


async def test_a_busy_node_switches_in_place_and_keeps_its_prefix_cache(etcd, tokenizer_folder):
    async with UnequalRig(etcd, tokenizer_folder, decode_sizes=(2, 1)) as rig:
        source, target = (nodes := rig.leaders).values()
        task = await stream_on_decode_0(rig, lambda: rig.matches_reference(prompt(70), LONG), nodes)
        await source.switch(0)
        await task
        await rig.node_where("prefill-0", lambda node: node["state"] == "ready")
        reply = await rig.matches_reference(prompt(70), 5)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
        assert (source.core.requests_served, target.core.arrivals.sequences_moved) == (2, 1)
        assert list(await rig.nodes()) == ["prefill-0", "decode-1"]


async def test_a_node_that_is_switching_refuses_a_drain_that_it_would_undo(etcd, tokenizer_folder):
    async with UnequalRig(etcd, tokenizer_folder, decode_sizes=(1, 1)) as rig:
        node = rig.leaders["decode-0"]
        task = await stream_on_decode_0(rig, lambda: rig.matches_reference(prompt(70), LONG), rig.leaders)
        rig.leaders["decode-1"].core.drain(moves=False)  # So that the stream holds the switch up.
        switching = asyncio.create_task(node.switch(0))
        with pytest.raises(BatonError, match="decode-0 takes no orders now: it is switching roles"):
            await rig.admin("Drain", id="decode-0")
        rig.engines["decode-0"][0].step_s = 0
        await asyncio.gather(task, switching)
        await rig.node_where("prefill-0", lambda node: node["state"] == "ready")
        assert (await rig.admin("Drain", id="prefill-0"))["state"] == "drained"


async def start_on_one_of_two(rig, max_tokens):
    for dials in rig.dials.values():
        dials.step_s.value = 0.01
    task = asyncio.create_task(rig.matches_reference(prompt(70), max_tokens))
    timelines = rig.server.controller.observer.timelines
    await until(lambda: any(each.output_tokens > 3 for each in timelines.values()))
    (timeline,) = timelines.values()
    return task, timeline, timeline.decode, "decode-1" if timeline.decode == "decode-0" else "decode-0"


async def test_a_drain_waits_until_it_is_resumed_or_has_moved_the_stream(etcd, tokenizer_folder):
    async with Rig(etcd, tokenizer_folder, prefill=0, decode=2) as rig:
        task, timeline, source, target = await start_on_one_of_two(rig, LONG)
        rig.dials[source].hold_steps.value = True
        waiting = asyncio.create_task(rig.admin("Drain", id=source, wait=True))
        await rig.node_where(source, lambda node: node["state"] == "draining")
        with pytest.raises(BatonError, match=f"{target} cannot switch: it is the last decode node that takes requests"):
            await rig.admin("Switch", id=target)
        await rig.admin("Resume", id=source)
        with pytest.raises(BatonError, match="was resumed before it was empty"):
            await waiting
        rig.dials[source].hold_steps.value = rig.dials[target].step_s.value = 0
        drained = await rig.admin("Drain", id=source, move=True, wait=True)
        await task
        assert (drained["state"], drained["sequences_moved_out"]) == ("drained", 1)
        assert (timeline.decode, timeline.retries) == (target, 0)


async def test_a_move_with_a_corrupt_frame_leaves_the_stream_running_and_is_tried_again(etcd, tokenizer_folder):
    async with Rig(etcd, tokenizer_folder, prefill=0, decode=2) as rig:
        task, timeline, source, target = await start_on_one_of_two(rig, LONG)
        rig.dials[source].frames_to_corrupt.value = 1
        rig.dials[target].step_s.value = 0
        rig.signal(source, signal.SIGTERM)
        await task
        assert (timeline.decode, timeline.retries, rig.dials[source].frames_to_corrupt.value) == (target, 0, 0)
