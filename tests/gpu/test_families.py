"""Each family with the Triton kernels, in eager steps and in padded graphs, against transformers."""

import pytest

from baton.core import GraphRule
from tests.checkpoints import reference_logits
from tests.families import (
    ALL_FAMILIES,
    FAMILIES,
    assert_logprobs_equal_transformers,
    family_checkpoint,
    logprobs_in_steps,
)
from tests.gpu.target import ON_GPU

# Steps of 19 and 47 tokens, and then a decode beside a chunk. The interpreter is too slow for more.
STEPS = {} if ON_GPU else {"stops": (19, 47, 48)}


# The interpreter has a narrower recurrent model, in test_recurrence.py.
@pytest.fixture(params=ALL_FAMILIES if ON_GPU else FAMILIES)
def folder(request, tmp_path_factory):
    return family_checkpoint(tmp_path_factory, request.param)


@pytest.mark.slow
def test_logprobs_equal_transformers_across_windows_chunks_and_blocks(gpu_engine, folder, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr("baton.engine.backends.cuda.triton._runner.GpuRunner._rehearse", lambda *_: None)
    engine = gpu_engine(folder, block_size=4, budget=64, max_num_seqs=2, graphs=GraphRule(32, warms_up=ON_GPU))
    assert_logprobs_equal_transformers(engine, folder, **STEPS)
    assert engine.graph_steps == (5 if ON_GPU else 2)


@pytest.mark.skipif(not ON_GPU, reason="the interpreter's bfloat16 is wrong")
def test_bfloat16_stays_near_transformers(gpu_engine, folder):
    """By the median, since rounding sends a few tokens to other experts."""
    tokens, actual = logprobs_in_steps(gpu_engine(folder, dtype="bfloat16", budget=64, graphs=GraphRule(32)))
    assert actual.isfinite().all()
    assert (actual - reference_logits(folder, tokens).log_softmax(1)).abs().median() < 0.1
