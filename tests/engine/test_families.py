"""Each family against transformers in float32, with contexts of over three windows."""

import re

import pytest

from baton.hardware import cpu_flags
from baton.models import ModelSpec
from tests.checkpoints import reference_logits, reference_model, tiny_checkpoint
from tests.engine.driving import KERNELS, make_engine
from tests.engine.test_recomputing import assert_recomputing_changes_nothing
from tests.engine.test_sharding import Ranks
from tests.families import (
    ALL_FAMILIES,
    FAMILIES,
    assert_logprobs_equal_transformers,
    family_checkpoint,
    logprobs_in_steps,
)


@pytest.fixture(scope="module", params=ALL_FAMILIES)
def folder(request, tmp_path_factory):
    return family_checkpoint(tmp_path_factory, request.param)


@pytest.mark.parametrize("kernel", KERNELS)
def test_logprobs_equal_transformers_across_windows_chunks_and_blocks(folder, kernel):
    assert_logprobs_equal_transformers(make_engine(folder, kernel=kernel, block_size=4), folder)


@pytest.mark.parametrize("kernel", KERNELS[:-1])
def test_bfloat16_stays_close_to_transformers(folder, kernel):
    """By the median, since rounding may send a token to another expert."""
    tokens, actual = logprobs_in_steps(make_engine(folder, kernel=kernel, dtype="bfloat16"))
    assert (actual - reference_logits(folder, tokens).log_softmax(1)).abs().mean(1).median() < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", *["bfloat16"] * ("amx_bf16" not in cpu_flags())])
def test_a_recomputed_sequence_has_the_same_logprobs_bit_for_bit(folder, dtype):
    assert_recomputing_changes_nothing(make_engine(folder, dtype=dtype))


@pytest.mark.parametrize(
    "name",
    [name if name in ("olmo2", "gpt-oss") else pytest.param(name, marks=pytest.mark.slow) for name in ALL_FAMILIES],
)
def test_four_ranks_that_share_two_kv_heads_give_the_same_logprobs(tmp_path_factory, name):
    folder = family_checkpoint(tmp_path_factory, name)
    assert_logprobs_equal_transformers(Ranks(folder, 4), folder)


def test_the_parameter_count_is_that_of_the_text_model_in_transformers(folder):
    model = reference_model(folder)
    parameters = [*model.named_parameters(), *(each for each in model.named_buffers() if "layer_scalar" in each[0])]
    count = sum(each.numel() for name, each in parameters if not re.search("vision|visual|projector", name))
    assert ModelSpec.read(folder).parameter_count == count


def test_long_rope_takes_its_short_factors_if_no_sequence_can_pass_the_original_length(tmp_path):
    folder = tiny_checkpoint(tmp_path, **FAMILIES["phi4-mini"] | {"original_max_position_embeddings": 71})
    assert_logprobs_equal_transformers(make_engine(folder, max_model_len=71), folder)
