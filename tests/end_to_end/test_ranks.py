"""A model with two KV heads on nodes of two and of four ranks. Only those of two fail, since they restart sooner."""

import asyncio
import json
import os
import signal

import pytest

from tests.checkpoints import assert_same_tokens, reference_logits
from tests.client import until
from tests.rig import prompt
from tests.up import Up

pytestmark = pytest.mark.slow

TOKEN_BYTES = 2 * 2 * 2 * 16 * 4
SCHEMA = {"type": "json_schema", "json_schema": {"name": "side", "schema": {"enum": ["left", "right"]}}}


@pytest.fixture(scope="module")
def up(request, tiny_model):
    flags = (
        "--dtype float32 --local-prefill never --prefill-chunk-size 8 --num-blocks 512 --decode-set block-size=5 "
        "--prefill-set tensor-parallel-size={} --decode-set tensor-parallel-size={}"
    )
    with Up(tiny_model, *flags.format(*request.param).split()) as running:
        running.sizes = request.param
        yield running
    assert (running.process.returncode, running.survivors()) == (0, [])


def on(prefill, decode):
    return pytest.mark.parametrize("up", [(prefill, decode)], indirect=True, ids=[f"{prefill}-to-{decode}"])


async def check_answers(up, model):
    prompts = [prompt(1), prompt(20, 1), prompt(37, 2)]
    for each, output in zip(prompts, await asyncio.gather(*(up.tokens(each, 8) for each in prompts)), strict=True):
        assert_same_tokens(model, each, output)

    longer = prompt(37, 2) + prompt(6, 3)
    forked = await up.complete(longer, 8, n=2, ignore_eos=True)
    assert forked["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    for choice in forked["choices"]:
        assert_same_tokens(model, longer, choice["token_ids"])
    moved = (1 + 20 + 37 + 43 - 35) * TOKEN_BYTES * max(1, up.sizes[1] // 2)  # Each of two replicas gets a copy.
    await up.node_where("prefill", lambda node: node["kv_bytes_sent"] == moved)
    await up.node_where("decode", lambda node: node["kv_bytes_received"] == moved)

    (scored,) = (await up.complete(longer, 2, echo=True, logprobs=1, ignore_eos=True))["choices"]
    sequence = longer + scored["token_ids"]
    expected = reference_logits(model, sequence).log_softmax(1)[range(len(sequence) - 1), sequence[1:]]
    assert scored["logprobs"]["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-3)
    (guided,) = (await up.complete(longer, 30, response_format=SCHEMA))["choices"]
    assert json.loads(guided["text"]) in ("left", "right")

    nodes = (await up.nodes()).values()
    assert [(node["tensor_parallel_size"], len(set(node["rank_pids"]))) for node in nodes] == [(n, n) for n in up.sizes]


async def until_replaced(up, old, because):
    starting = await up.node_where(old["id"], lambda node: node["pid"] != old["pid"])
    # A restart can be over before a busy machine has looked.
    assert starting["problem"].startswith(f"it is restarting, because {because}") or starting["state"] == "ready"
    assert because in up.output
    await up.node_where(old["id"], lambda node: node["state"] == "ready")
    await up.until_idle()
    assert is_gone(up, old)


def is_gone(up, node):
    up.descendants()
    return not {each.pid for each in up.survivors()} & set(node["rank_pids"])


async def lose_in_mid_transfer(up, model, name, rank):
    nodes, long = await up.nodes(), prompt(700, name)
    client = asyncio.create_task(up.tokens(long, 4))
    await up.node_where("prefill", lambda node: node["kv_bytes_sent"] > nodes["prefill-0"]["kv_bytes_sent"])
    os.kill(nodes[name]["rank_pids"][rank], signal.SIGSTOP)  # So that the transfer cannot end before it is looked at.
    assert (await up.admin("Requests"))["requests"][0]["phase"] in ("prefill", "transfer")
    os.kill(nodes[name]["rank_pids"][rank], signal.SIGKILL)
    await until_replaced(up, nodes[name], f"its rank {rank} died")
    assert_same_tokens(model, long, await client)


@on(2, 4)
async def test_from_two_ranks_to_four_answers_are_the_unsharded_ones(up, tiny_model):
    await check_answers(up, tiny_model)


@on(2, 4)
async def test_a_request_outlives_a_prefill_rank_that_dies_in_mid_transfer(up, tiny_model):
    await lose_in_mid_transfer(up, tiny_model, "prefill-0", 1)


@on(2, 4)
async def test_scaling_down_and_ctrl_c_leave_no_rank_even_a_frozen_one(up):
    nodes = await up.nodes()
    os.kill(nodes["prefill-0"]["rank_pids"][1], signal.SIGSTOP)
    await up.admin("Scale", prefill=0)
    await until(lambda: is_gone(up, nodes["prefill-0"]))
    os.kill(nodes["decode-0"]["rank_pids"][3], signal.SIGSTOP)
    up.interrupt()
    assert (up.wait(), up.survivors()) == (0, [])


@on(4, 2)
async def test_from_four_ranks_to_two_answers_are_the_unsharded_ones(up, tiny_model):
    await check_answers(up, tiny_model)


@on(4, 2)
async def test_a_request_outlives_a_decode_nodes_first_rank_that_dies_in_mid_transfer(up, tiny_model):
    await lose_in_mid_transfer(up, tiny_model, "decode-0", 0)


@on(4, 2)
@pytest.mark.parametrize(
    ("how", "because"),
    [
        (signal.SIGTERM, "it was told to stop"),
        (signal.SIGKILL, "its rank 1 died"),
        (signal.SIGSTOP, "its rank 1 stopped"),
    ],
)
async def test_a_stream_outlives_a_decode_rank_that_is_lost_in_mid_decode(up, tiny_model, how, because):
    node, short = (await up.nodes())["decode-0"], prompt(12, how)

    async def strike():
        os.kill(node["rank_pids"][1], signal.SIGSTOP)
        assert (await up.admin("Requests"))["requests"][0]["phase"] == "decode"
        os.kill(node["rank_pids"][1], how)
        if how == signal.SIGTERM:
            os.kill(node["rank_pids"][1], signal.SIGCONT)

    stream = up.streamed(short, 150, ignore_eos=True, after={3: strike})
    reply, _ = await asyncio.gather(stream, until_replaced(up, node, because))
    assert_same_tokens(tiny_model, short, reply["choices"][0]["token_ids"])
