"""An 8-bit KV cache on a real cluster, whose nodes differ in their blocks."""

from dataclasses import replace

import pytest

from baton.models import ModelSpec
from tests.checkpoints import tiny_checkpoint
from tests.engine.driving import generate, make_engine
from tests.rig import prompt
from tests.tokenizer import VOCAB_SIZE, save_tokenizer
from tests.up import Up

pytestmark = pytest.mark.slow


async def test_8_bit_rows_cross_with_their_scales_and_give_one_engines_tokens(tmp_path):
    folder = save_tokenizer(tiny_checkpoint(tmp_path, vocab_size=VOCAB_SIZE, head_dim=64))
    tokens, shape = prompt(70), replace(ModelSpec.read(folder).kv_shape("float32"), kv_dtype="fp8")
    flags = "--dtype float32 --kv-cache-dtype fp8 --local-prefill never --prefill-set block-size=5"
    with Up(folder, *flags.split()) as up:
        assert [await up.tokens(tokens, 30)] == generate(make_engine(folder, kv_dtype="fp8"), [tokens], 30)
        await up.node_where("decode", lambda node: node["kv_bytes_received"] == len(tokens) * shape.token_bytes)
