"""A real cluster follows its traffic."""

import asyncio
import itertools

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.client import until
from tests.rig import prompt
from tests.tokenizer import VOCAB_SIZE, save_tokenizer
from tests.up import Up

pytestmark = pytest.mark.slow

# Wide enough that the model, and not the controller, is what the traffic waits for.
SIZES = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 2, "vocab_size": VOCAB_SIZE}
FLAGS = "--prefill=1 --decode=2 --role-switching --latency-targets=ttft:500 --local-prefill=never --num-blocks=1024"


async def keep_busy_until(cluster, roles, clients, prompt_len, answer_len):
    names, is_over = itertools.count(), False

    async def keep_asking():
        while not is_over:
            assert len(await cluster.tokens(prompt(prompt_len, next(names)), answer_len)) == answer_len

    async def has_switched():
        await asyncio.sleep(0.2)
        return sorted(node["role"] for node in (await cluster.nodes()).values() if node["state"] == "ready") == roles

    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(keep_asking())
        await until(has_switched)
        is_over = True


async def test_three_nodes_switch_both_ways_in_their_own_processes_and_fail_no_request(tmp_path):
    model = save_tokenizer(tiny_checkpoint(tmp_path / "model", **SIZES))
    with Up(model, *FLAGS.split(), "--dtype=float32", "--no-enable-log-requests") as cluster:
        pids = {node["pid"] for node in (await cluster.nodes()).values()}
        await keep_busy_until(cluster, ["decode", "prefill", "prefill"], 8, 400, 2)
        await keep_busy_until(cluster, ["decode", "decode", "prefill"], 48, 4, 60)
        assert {node["pid"] for node in (await cluster.nodes()).values()} == pids
        decisions = (await cluster.admin("Status"))["planner"]["decisions"]
        assert [(each["prefill"], each["decode"]) for each in decisions[:2]] == [(2, 1), (1, 2)]
        assert all(each["reason"] in cluster.output for each in decisions[:2])
        await cluster.until_idle()
