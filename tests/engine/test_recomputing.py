"""A sequence that is recovered or preempted is computed again, in other steps and beside other sequences."""

from dataclasses import replace

import pytest

from baton.core import Sampling, Slice
from baton.hardware import cpu_flags, cpu_kernels
from baton.node.ranks._step_delta import StepReader, StepWriter
from tests.checkpoints import tiny_checkpoint
from tests.engine.driving import make_engine, piece, random_tokens, with_state
from tests.engine.test_sharding import Ranks

SAMPLING = Sampling(seed=7, wants_logprob=True, top_logprobs=5)
PROMPT = random_tokens(101)
OUTPUT_LEN = 40


def run(engine, tokens, start, stop, beside=()):
    own = Slice(tokens, start, stop, list(range(16)), len(PROMPT), SAMPLING, (0,))
    return engine.run([*beside, with_state(own)])[-1][0]


def assert_recomputing_changes_nothing(engine):
    tokens, samples = list(PROMPT), []
    for stop in range(len(PROMPT), len(PROMPT) + OUTPUT_LEN):
        samples.append(run(engine, tokens, stop - 1 if samples else 0, stop))
        tokens.append(samples[-1].token)
    other = piece(random_tokens(23, seed=1), 0, 23, [20, 21])
    for sent, chunk in (0, 100), (1, 2048), (2, 1), (17, 33), (OUTPUT_LEN - 1, 2048):
        stop = len(PROMPT) + sent
        for start in range(0, stop, chunk):
            again = run(engine, tokens[:stop], start, min(start + chunk, stop), [other])
        assert again == samples[sent]


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    if request.param == "bfloat16" and "amx_bf16" in cpu_flags():
        pytest.skip("oneDNN's rounding may depend on the batch")
    return request.param


@pytest.mark.parametrize("kernel", cpu_kernels())
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_recomputed_sequence_has_the_same_logprobs_bit_for_bit(tmp_path, family, kernel, dtype):
    assert_recomputing_changes_nothing(make_engine(tiny_checkpoint(tmp_path, family), kernel=kernel, dtype=dtype))


def test_recomputing_on_several_ranks_changes_no_logprob(tmp_path, dtype):
    assert_recomputing_changes_nothing(Ranks(tiny_checkpoint(tmp_path, "llama"), 2, dtype=dtype))


def test_followers_are_told_where_the_prompt_ends():
    step = StepWriter().write([replace(piece(PROMPT, 0, 50, [0, 1, 2, 3]), prompt_len=42)])
    assert [each.prompt_len for each in StepReader().read(step)] == [42]
