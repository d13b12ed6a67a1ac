"""LoRA adapters on real clusters, against peft."""

import asyncio
import os
import shutil
import signal
import subprocess

import pytest
import torch

from baton.cluster import free_ports
from baton.core import BatonError
from tests.adapters import MAX_RANK, peft_model, three_adapters, tiny_adapter
from tests.checkpoints import assert_same_tokens, reference_logits
from tests.client import Api, answer, until
from tests.rig import prompt
from tests.up import BATON, Command, Up

pytestmark = pytest.mark.slow

FLAGS = (
    f"--dtype float32 --local-prefill never --block-size 4 --num-blocks 400 --enable-lora --max-lora-rank {MAX_RANK}"
)
PROMPT = prompt(21)
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def adapters(tiny_model, tmp_path):
    return three_adapters(tmp_path, tiny_model)


async def listed(api):
    return {card["id"]: card.get("parent") for card in (await api.call("GET", "/v1/models"))[1]["data"]}


async def cached_after_matching(api, name, reference):
    """Hold the logprobs of a prompt's answer against peft's, and return how much of the prompt was cached."""
    reply = await api.complete(PROMPT, 24, model=name, logprobs=0, ignore_eos=True)
    (choice,) = reply["choices"]
    assert reply["model"] == name
    assert_same_tokens(reference, PROMPT, tokens := choice["token_ids"])
    expected = reference_logits(reference, PROMPT + tokens).log_softmax(1)[range(20, 44), tokens]
    torch.testing.assert_close(torch.tensor(choice["logprobs"]["token_logprobs"]), expected, atol=1e-4, rtol=0)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_adapters_hold_through_the_hand_off_ranks_and_recovery_and_share_no_kv(tiny_model, adapters, tmp_path):
    references = {name: peft_model(tiny_model, folder) for name, folder in (adapters | {"base": None}).items()}
    modules = [f"{name}=./{name}" for name in adapters]
    flags = *FLAGS.split(), "--served-model-name=base", "--decode-set=tensor-parallel-size=2", "--max-loras=3"
    with Up(tiny_model, *flags, "--lora-modules", *modules, cwd=tmp_path) as up:
        assert await listed(up) == {"base": None} | dict.fromkeys(adapters, "base")
        assert [await cached_after_matching(up, *each) for each in references.items()] == [0] * 4
        assert await asyncio.gather(*(cached_after_matching(up, *each) for each in references.items())) == [20] * 4
        assert (await up.nodes())["decode-0"]["kv_bytes_received"]
        for path, body in [
            ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 8}),
            ("/v1/messages", {"messages": CHAT, "max_tokens": 8}),
            ("/v1/responses", {"input": "hi", "max_output_tokens": 16}),
        ]:
            texts = set()
            for name in "base", "whole":
                status, reply = await up.call("POST", path, json=body | {"model": name, "temperature": 0})
                assert (status, reply["model"]) == (200, name)
                texts.add(str(reply.get("choices") or reply.get("content") or reply["output"][0]["content"]))
            assert len(texts) == 2

        # A fourth adapter has to wait for a slot, and then evicts another.
        fourth = tiny_adapter(tmp_path / "fourth", tiny_model, 4, target_modules=["v_proj"])
        references["fourth"] = peft_model(tiny_model, fourth)
        command = BATON, "admin", "--address", up.admin_address, "load-lora", "fourth", "fourth"
        subprocess.run(command, cwd=tmp_path, check=True)
        await asyncio.gather(*(cached_after_matching(up, *each) for each in [*references.items()] * 2))

        # A name that passes to another adapter leaves its KV behind.
        await up.admin("LoadLora", name="scaled", path=str(fourth), replace=True)
        await cached_after_matching(up, "scaled", references["fourth"])

        # A stream outlives its adapter's name, its folder and its node.
        long = {"prompt": PROMPT, "max_tokens": 600, "model": "whole", "ignore_eos": True}
        expected, pid = answer(await up.complete(**long)), (await up.nodes())["decode-0"]["pid"]

        async def take_all_away():
            os.kill(pid, signal.SIGKILL)
            shutil.rmtree(adapters["whole"])
            await up.admin("UnloadLora", name="whole")

        assert answer(await up.streamed(**long, after={3: take_all_away})) == expected
        assert (await up.node_where("decode", lambda node: node["pid"] != pid))["requests_served"]
        status, reply = await up.post(PROMPT, model="whole")
        assert (status, reply["error"]["code"]) == (404, "model_not_found")


async def test_a_host_that_joins_later_needs_no_folder_and_keeps_the_adapters_for_a_new_head(tiny_model, adapters):
    """The base is quantised, so an adapter is held to its own first answer."""
    ports, (port, admin_port) = free_ports(4), free_ports(2)
    flags = *FLAGS.split(), "--quantization=int8", "--prefill=0", "--decode=0", "--node-address=127.0.0.1"
    options = {"verb": "head", "ready": "once a decode node", "ports": ports}
    arguments, other = (tiny_model, *flags, f"--lora-modules=whole={adapters['whole']}"), Api(port, admin_port)
    join = f"--decode=1 --controllers=1 --port={port} --admin-port={admin_port}".split()
    with Up(*arguments, **options) as head:
        await head.admin("LoadLora", name="early", path=str(adapters["scaled"]))
        shutil.rmtree(adapters["scaled"])
        with Command("join", head.admin_address, *join, ready="This host is ready"):
            await other.admin("LoadLora", name="late", path=str(adapters["patterned"]))
            shutil.rmtree(adapters["patterned"])
            with pytest.raises(BatonError, match=r"has no adapter_config\.json"):
                await other.admin("LoadLora", name="gone", path=str(adapters["patterned"]))
            names = str(tiny_model), "whole", "early", "late"
            expected = [await other.tokens(PROMPT, model=name) for name in names]
            assert len(set(map(tuple, expected))) == 4

            async def has_all(api):
                return tuple(await listed(api)) == names and await api.is_healthy()

            await until(lambda: has_all(head))
            assert [await head.tokens(PROMPT, model=name) for name in names] == expected
            head.interrupt()
            head.wait()
            with Up(*arguments, **options) as successor:
                await until(successor.is_healthy)
                await until(lambda: has_all(successor))
                assert [await successor.tokens(PROMPT, model=name) for name in names] == expected
