"""Streams move, and nodes switch roles, on a real cluster with adapters and speculation."""

import asyncio
import itertools
import json
import os
import signal
import subprocess

import pytest

from tests.adapters import KINDS, tiny_adapter
from tests.client import until
from tests.rig import prompt
from tests.up import BATON, Up

pytestmark = pytest.mark.slow

FLAGS = "--dtype float32 --local-prefill never --decode 2 --num-blocks 256 --enable-lora"
NGRAMS = '{"method": "ngram", "num_speculative_tokens": 3}'
REQUESTS = [
    {"model": "tuned", "n": 3},
    {"structured_outputs": {"regex": "[a-c ]{600}"}, "presence_penalty": 0.2},
]


async def admin(up, *words):
    command = [BATON, "admin", "--address", up.admin_address, *words]
    ended = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    return ended.stdout + ended.stderr


async def total(up, counter):
    return sum(node[counter] for node in (await up.nodes()).values())


async def test_streams_move_unchanged_and_nodes_switch_in_their_own_processes(tiny_model, tmp_path):
    async def move():
        source = max((await up.nodes()).values(), key=lambda node: (node["role"] == "decode", node["running"]))
        computed = await total(up, "prompt_tokens_computed")
        assert (await up.admin("Drain", id=source["id"], move=True, wait=True))["state"] == "drained"
        await up.admin("Resume", id=source["id"])
        assert await total(up, "prompt_tokens_computed") == computed

    async def pids():
        return {name: node["pid"] for name, node in (await up.nodes()).items() if node["state"] == "ready"}

    async def has(expected):
        return await pids() == expected and len(await up.nodes()) == len(expected)

    names = itertools.count(20)
    adapter = tiny_adapter(tmp_path, tiny_model, **KINDS["whole"])
    with Up(tiny_model, *FLAGS.split(), "--lora-modules", f"tuned={adapter}", "--speculative-config", NGRAMS) as up:
        for fields in REQUESTS:
            fields = fields | {"temperature": 1, "seed": 1, "ignore_eos": True}
            before = await total(up, "sequences_moved_in")
            for _ in range(5):  # On a busy machine, a stream may end before it is moved.
                tokens = prompt(50, next(names))
                moved = await up.streamed(tokens, 450, after={5: move}, **fields)
                assert moved["choices"] == (await up.streamed(tokens, 450, **fields))["choices"]
                if gained := await total(up, "sequences_moved_in") - before:
                    break
            assert gained == fields.get("n", 1)
        assert await total(up, "sequences_moved_in") == await total(up, "sequences_moved_out")

        prefill, first, second = (await pids()).values()
        expected = await up.tokens(prompt(100, 9), 20)
        assert json.loads(await admin(up, "switch", "decode-0", "--json"))["id"] == "prefill-1"
        assert "decode-1 cannot switch: it is the last decode node" in await admin(up, "switch", "decode-1")
        await until(lambda: has({"prefill-0": prefill, "prefill-1": first, "decode-1": second}))

        await up.admin("Drain", id="prefill-0")  # So that it is the one to switch.
        await asyncio.sleep(1.5)  # The reconciler hears of that with its next check.
        await up.admin("Scale", prefill=1, decode=2)
        await until(lambda: has({"prefill-1": first, "decode-0": prefill, "decode-1": second}))
        assert "decode-1 is drained" in await admin(up, "drain", "decode-1", "--move", "--wait")
        await up.admin("Drain", id="prefill-1")
        reply = await up.complete(prompt(100, 9), 20, ignore_eos=True)
        assert reply["choices"][0]["token_ids"] == expected
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 96

        os.kill(prefill, signal.SIGKILL)
        await up.node_where("decode-0", lambda node: node["state"] == "ready" and node["pid"] != prefill)
        assert await up.tokens(prompt(100, 9), 20) == expected
        assert "is retried" not in up.output
