"""The families through `baton up`. Run with -s to see the accuracy of the real models."""

import asyncio
import os
import re
import signal

import pytest

from baton.launch._download import find_model
from tests.checkpoints import assert_same_tokens, reference_logits, tiny_checkpoint
from tests.end_to_end.accuracy import BOUNDS, assert_close_to_transformers
from tests.families import FAMILIES
from tests.rig import prompt
from tests.tokenizer import VOCAB_SIZE, save_tokenizer
from tests.up import Up

# Between them they have experts, sinks, windows, two kinds of RoPE, partial RoPE, norms across ranks, a tower,
# unlike heads and shared KV.
TINY = [
    pytest.param("gpt-oss", 2, 1, marks=pytest.mark.slow),
    pytest.param("gemma3-vision", 1, 2, marks=pytest.mark.soak),
    pytest.param("gemma4-unified-vision", 2, 1, marks=pytest.mark.slow),
    pytest.param("gemma4-shared-kv", 1, 2, marks=pytest.mark.soak),
    pytest.param("olmo2", 4, 1, marks=pytest.mark.soak),
    pytest.param("phi4-mini", 1, 2, marks=pytest.mark.soak),
]
REAL = ["ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct"]


def assert_greedy(folder, tokens, output):
    """In one pass of the reference, for a long output."""
    logits = reference_logits(folder, tokens + output)[len(tokens) - 1 : -1]
    assert (logits.max(1).values - logits[range(len(output)), output]).max() < 1e-4


@pytest.mark.parametrize(("name", "prefill", "decode"), TINY)
async def test_a_family_crosses_unequal_nodes_and_is_cached_forked_and_recovered(tmp_path, name, prefill, decode):
    folder = save_tokenizer(tiny_checkpoint(tmp_path, **FAMILIES[name], vocab_size=VOCAB_SIZE))
    flags = (
        "--dtype float32 --local-prefill never --prefill-chunk-size 24 --num-blocks 512 --decode-set block-size=5 "
        f"--prefill-set tensor-parallel-size={prefill} --decode-set tensor-parallel-size={decode}"
    )
    prompts, longer = [prompt(40, 1), prompt(70, 2)], prompt(70, 2) + prompt(9, 3)
    with Up(folder, *flags.split()) as up:
        outputs = await asyncio.gather(*(up.tokens(each, 30) for each in prompts))
        forked = await up.complete(longer, 30, n=2, ignore_eos=True)
        pid = (await up.node_where("decode", lambda node: node["kv_bytes_received"]))["pid"]
        recovered = await up.streamed(longer, 1500, ignore_eos=True, after={30: lambda: os.kill(pid, signal.SIGKILL)})
        async with up.open("GET", "/metrics") as reply:
            assert re.search(r"^baton_retries_total\S* [1-9]", await reply.text(), re.MULTILINE)
        await up.until_idle()
    for each, output in zip(prompts, outputs, strict=True):
        assert_same_tokens(folder, each, output)
    assert forked["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    for choice in *forked["choices"], *recovered["choices"]:
        assert_greedy(folder, longer, choice["token_ids"])
    assert recovered["usage"]["completion_tokens"] == 1500


@pytest.mark.soak
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("model", REAL)
async def test_a_real_model_stays_close_to_transformers(model, dtype):
    folder = find_model(model, None, needs_weights=True)[0]
    await assert_close_to_transformers(model, folder, dtype, lambda: folder)
