"""GGUF's types against the gguf package, and its architectures against transformers."""

import json
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from baton.core import StartupError
from baton.engine._weights import Checkpoint
from baton.launch._download import find_model
from baton.models import EMBEDDING, ModelSpec
from baton.models.gguf._tensors import _FORMS
from tests.engine.driving import KERNELS, make_engine
from tests.engine.test_sharding import Ranks
from tests.families import assert_logprobs_equal_transformers, logprobs_in_steps
from tests.gguf_files import ARCHITECTURES, RECORDED, contents, is_matrix, source_checkpoint, write_gguf

pytestmark = pytest.mark.usefixtures("own_cache")


def folder_of(path):
    return find_model(str(path), None, needs_weights=True)[0]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_gives_the_logprobs_of_the_checkpoint_that_it_was_made_from(tmp_path_factory, tmp_path, name):
    source = source_checkpoint(tmp_path_factory, name)
    path = write_gguf(tmp_path / "model.gguf", *contents(source, name))
    assert_logprobs_equal_transformers(make_engine(folder_of(path)), source)


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP names no source of llama.cpp")
def test_the_files_of_these_tests_are_those_of_llama_cpps_converter(tmp_path):
    command = [sys.executable, RECORDED.with_name("convert.py"), os.environ["LLAMA_CPP"], tmp_path]
    subprocess.run(command, check=True)
    assert json.loads((tmp_path / RECORDED.name).read_text()) == json.loads(RECORDED.read_text())
    for name in ARCHITECTURES:
        theirs = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / f"{name}.gguf").tensors}
        np.testing.assert_equal(contents(tmp_path / name, name)[1], theirs)


def random_blocks(kind, rows, inputs):
    """Any bytes are a block, if its scales are numbers. The package can write only some of the types."""
    number = gguf.GGMLQuantizationType[kind]
    block, size = gguf.GGML_QUANT_SIZES[number]
    blocks = np.random.default_rng(0).integers(0, 256, (2 * rows * inputs // block, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        is_usable = np.abs(gguf.dequantize(blocks, number)).max(axis=1) < 1e30
    return blocks[is_usable][: rows * inputs // block].reshape(rows, -1)


@pytest.fixture
def with_embedding(tmp_path_factory, tmp_path):
    """Makes a folder whose embedding is replaced with any matrix."""

    def make(values, kind):
        folder = folder_of(write_gguf(tmp_path / "model.gguf", *whole))
        write_gguf(tmp_path / "model.gguf", whole[0], {"token_embd.weight": values}, lambda _: kind)
        return folder

    whole = contents(source_checkpoint(tmp_path_factory, "llama"), "llama")
    return make


@pytest.mark.parametrize("kind", [*_FORMS, "F32", "F16", "BF16"])
def test_a_type_gives_the_values_that_the_gguf_package_gives(with_embedding, kind, monkeypatch):
    monkeypatch.setattr("baton.engine.quantised._gguf._AT_ONCE", 2000)
    number, floats = gguf.GGMLQuantizationType[kind], np.random.default_rng(0).normal(size=(37, 768)).astype("f4")
    data = random_blocks(kind, 37, 768) if kind in _FORMS else gguf.quantize(floats, number).view(np.uint8)
    expected, checkpoint = torch.tensor(gguf.dequantize(data, number)), Checkpoint(with_embedding(data, kind))
    actual = checkpoint.read(EMBEDDING, 37, 768).float()
    if kind in _FORMS and _FORMS[kind].has_offsets:  # An offset is moved to the middle code, which rounds it.
        largest = expected.view(37, -1, 16).abs().amax(2).repeat_interleave(16, dim=1)
        assert ((actual - expected).abs() <= 1e-6 * largest).all()
    else:
        assert actual.equal(expected)
    assert checkpoint.read(EMBEDDING, 37, 768, part=(slice(5, 30), slice(40, 99))).float().equal(actual[5:30, 40:99])
    if coded := checkpoint.coded(EMBEDDING):
        assert coded.read((), slice(5, 30)).values(coded.scheme.form).equal(actual[5:30])


def test_random_weights_stand_for_a_quantised_file_in_as_many_bits(tmp_path_factory, tmp_path):
    model = contents(source_checkpoint(tmp_path_factory, "llama"), "llama")
    folder = folder_of(write_gguf(tmp_path / "model.gguf", *model, lambda key: "Q4_0" if "blk" in key else "Q8_0"))
    forms = ModelSpec.read(folder).quantisation.forms
    assert (forms.tables.bits, forms.dense.bits, forms.experts) == (8, 4, None)
    plain = folder_of(write_gguf(tmp_path / "plain.gguf", *model))
    rounded, exact = (logprobs_in_steps(make_engine(each, dummy_seed=0))[1] for each in (folder, plain))
    assert 1e-3 < (rounded - exact).abs().mean() < 0.5


def test_a_scale_that_is_no_number_is_refused(with_embedding):
    data = random_blocks("Q8_0", 4, 64)
    data[2, :2] = 0xFF
    with pytest.raises(StartupError, match=r"token_embd.weight of .*model.gguf holds a scale that is no number"):
        Checkpoint(with_embedding(data, "Q8_0")).read(EMBEDDING, 4, 64)


def test_a_file_that_shrinks_while_it_loads_is_refused(with_embedding, tmp_path):
    checkpoint = Checkpoint(with_embedding(random_blocks("Q8_0", 4, 64), "Q8_0"))
    os.truncate(tmp_path / "model.gguf", (tmp_path / "model.gguf").stat().st_size - 100)
    with pytest.raises(StartupError, match="truncated"):
        checkpoint.read(EMBEDDING, 4, 64)


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "gpt-oss",
        "qwen35moe",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("phi4-mini", "granitemoe", "gemma4", "gemma4-moe", "qwen35", "qwen3next")
        ),
    ],
)
def test_mixed_types_in_parts_give_the_logprobs_of_their_values_on_any_kernel_and_ranks(
    tmp_path_factory, tmp_path, name
):
    def kind(key):
        kinds = {"attn_q": "Q4_0", "attn_k": "Q5_1", "attn_output": "Q4_1", "ffn_down": "Q5_0", "ffn_up": "Q4_0"}
        kinds |= {"ssm_out": "Q4_1"}
        return "MXFP4" if name == "gpt-oss" and "exps" in key else kinds.get(key.rsplit(".", 2)[-2], "Q8_0")

    def rounded(key, tensor):
        number = gguf.GGMLQuantizationType[kind(key)]
        return gguf.dequantize(gguf.quantize(tensor, number), number) if is_matrix(key) else tensor

    metadata, tensors = contents(source_checkpoint(tmp_path_factory, name), name)
    plain = write_gguf(tmp_path / "plain.gguf", metadata, {key: rounded(key, each) for key, each in tensors.items()})
    folder = folder_of(write_gguf(tmp_path / "mixed.gguf", metadata, tensors, kind, parts=3))
    _, expected = logprobs_in_steps(make_engine(folder_of(plain), kernel="torch"))
    for engine in *(make_engine(folder, kernel=kernel) for kernel in KERNELS), Ranks(folder, 2):
        torch.testing.assert_close(logprobs_in_steps(engine)[1], expected, atol=1e-4, rtol=0)
