"""A model with recurrent layers, on a real cluster whose nodes differ in their ranks and blocks."""

import pytest

from baton.models import ModelSpec
from tests.checkpoints import reference_logits, tiny_checkpoint
from tests.families import RECURRENT_FAMILIES
from tests.rig import prompt
from tests.tokenizer import VOCAB_SIZE, save_tokenizer
from tests.up import Up

pytestmark = pytest.mark.slow


async def test_two_turns_with_forks_equal_transformers_and_each_hands_off_one_state(tmp_path):
    folder = save_tokenizer(tiny_checkpoint(tmp_path, vocab_size=VOCAB_SIZE, **RECURRENT_FAMILIES["qwen3.5"]))
    shape = ModelSpec.read(folder).kv_shape("float32")

    async def turn(tokens):
        reply = await up.complete(tokens, 24, n=2, seed=0, temperature=1, logprobs=0, ignore_eos=True)
        for choice in reply["choices"]:
            made = choice["token_ids"]
            expected = reference_logits(folder, tokens + made).log_softmax(1)[len(tokens) - 1 : -1][range(24), made]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
        await up.until_idle()
        return made, reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    flags = "--dtype float32 --local-prefill never --prefill-chunk-size 70 --prefill-set block-size=5 --num-blocks 400"
    with Up(folder, *flags.split(), "--decode-set", "tensor-parallel-size=2") as up:
        answer, _ = await turn(prompt(200))
        first = 200 * shape.token_bytes + shape.state.slot_bytes
        await up.node_where("decode", lambda node: node["kv_bytes_received"] == first)
        assert (await turn(prompt(200) + answer + prompt(30, 1)))[1] == 180
        second = (254 - 208) * shape.token_bytes + shape.state.slot_bytes
        await up.node_where("decode", lambda node: node["kv_bytes_received"] == first + second)
