"""Chats without `max_tokens`, on decode pools of unequal size."""

from functools import partial

import pytest

from tests.client import until
from tests.simulated import Sim, prompt


def cluster(*num_blocks, prefill=1):
    pools = {f"decode-{index}": count for index, count in enumerate(num_blocks)}
    return Sim(prefill=prefill, decode=len(pools), block_size=16, pools=pools)


def chat(sim, length, name=0, **fields):
    """As the API does, allow all that the largest pool holds."""
    largest = sim.controller.core.router.decode_capacity
    return sim.send(prompt(length, name), largest + 1 - length, is_open_ended=True, **fields)


def test_they_spread_over_pools_that_differ_by_a_block():
    sim = cluster(11, 10, 10, 10)
    chats = [chat(sim, 20, name) for name in range(8)]
    sim.run()
    assert sim.served("decode") == [2, 2, 2, 2]
    # Each ends where a pool does. One that is about to be preempted may move to the larger pool.
    assert {len(each.tokens[0]) for each in chats} == {141, 157}


def test_they_survive_the_loss_of_the_largest_pool_for_good():
    sim = cluster(11, 10)
    chats = [chat(sim, 20, name, at=name / 4) for name in range(4)]
    largest = sim.nodes.pop("decode-0")

    def lose():
        assert largest.core.attempts
        largest.alive = False
        sim.cluster._records.pop("decode-0")
        sim.cluster.publish()
        sim.cluster.network.drop_host(largest)

    sim.clock.after(0.3, lose)
    sim.run()
    assert [(len(each.tokens[0]), each.reasons) for each in chats] == [(141, {0: "length"})] * 4


@pytest.mark.parametrize("choices", [1, 3])
@pytest.mark.parametrize("length", [20, 31, 32])
def test_one_that_fills_a_small_pool_goes_on_in_a_much_larger_one(length, choices):
    sim = cluster(2, 10)
    client = chat(sim, length, choices=choices)
    sim.clock.after(0, partial(assert_first_node_is, sim, "decode-0" if length < 32 else None))
    sim.run()
    assert [len(tokens) for tokens in client.tokens] == [161 - length] * choices


def assert_first_node_is(sim, name):
    (state,) = sim.controller.core.requests.values()
    assert state.attempt.decode == name


def test_a_pool_that_cannot_hold_the_prompt_or_min_tokens_is_passed_over():
    sim = cluster(2, 3, prefill=0)
    chat(sim, 33)
    chat(sim, 20, at=5, min_tokens=14)
    sim.run()
    assert sim.served("decode") == [0, 2]


async def test_a_chat_through_the_api_is_served_by_a_smaller_pool_once_the_largest_is_gone(make_rig):
    async with make_rig(num_blocks=7) as rig:
        rig.settings = rig.settings.model_copy(update={"num_blocks": 6})
        rig.start_node("decode-1")
        await rig.node_where("decode-1", lambda node: node["state"] == "ready")
        rig.kill("decode-0")
        await until(lambda: "decode-0" not in rig.server.controller.core.budget.nodes)
        body = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
        status, reply = await rig.call("POST", "/v1/chat/completions", json=body)
        assert status == 200, reply
        assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (6 * 16 + 1, "length")
