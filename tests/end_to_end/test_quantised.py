"""Quantised checkpoints through `baton up`."""

import os
import shutil
import signal

import pytest

from baton.launch.specs import find_folder
from tests.checkpoints import tiny_checkpoint
from tests.end_to_end.accuracy import assert_close_to_transformers
from tests.engine.driving import generate, make_engine
from tests.families import FAMILIES
from tests.quantised_checkpoints import FORMATS, quantise
from tests.rig import prompt
from tests.tokenizer import VOCAB_SIZE, save_tokenizer
from tests.up import SMOLLM, Up


def quantised_copy(root, config, write):
    plain = shutil.copytree(find_folder(SMOLLM), root / "plain", copy_function=shutil.copyfile)
    return quantise(plain, root / "packed", config, write), plain


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name == "awq" else pytest.mark.soak) for name in FORMATS]
)
async def test_a_real_model_stays_close_to_transformers_on_its_dequantised_weights(tmp_path, name):
    packed, plain = quantised_copy(tmp_path, *FORMATS[name]())
    await assert_close_to_transformers(packed, plain, "bfloat16", lambda: plain)
    shutil.rmtree(tmp_path)


@pytest.mark.slow
async def test_experts_that_are_rounded_at_load_agree_between_unequal_nodes_and_after_a_restart(tmp_path):
    folder = save_tokenizer(tiny_checkpoint(tmp_path, **FAMILIES["qwen3-moe"], vocab_size=VOCAB_SIZE))
    tokens, flags = prompt(40), "--dtype float32 --local-prefill never --prefill-set tensor-parallel-size=2"
    (expected,) = generate(make_engine(folder, quantization="int4"), [tokens], 30)
    assert [expected] != generate(make_engine(folder), [tokens], 30)
    with Up(folder, "--quantization", "int4", *flags.split()) as up:
        assert await up.tokens(tokens, 30) == expected
        pid = (await up.node_where("decode", lambda node: node["kv_bytes_received"]))["pid"]
        os.kill(pid, signal.SIGKILL)
        await up.node_where("decode", lambda node: node["pid"] != pid and node["state"] == "ready")
        assert await up.tokens(tokens, 30) == expected
