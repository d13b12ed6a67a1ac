"""Checkpoints whose config disagrees with their tensors."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from baton.core import StartupError
from baton.launch._download import find_model
from baton.models import EMBEDDING, HEAD
from tests.checkpoints import assert_same_tokens, reference_model, tiny_checkpoint
from tests.engine.driving import generate, make_engine, random_tokens
from tests.engine.test_sharding import Ranks
from tests.families import FAMILIES, assert_logprobs_equal_transformers


def checkpoint(folder, edit=None, max_shard_size="1GB", **stated):
    """An untied float32 one, whose config then states otherwise."""
    tiny_checkpoint(folder, max_shard_size=max_shard_size)
    if edit:
        edit(tensors := load_file(folder / "model.safetensors"))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | stated))
    (folder / "tokenizer.json").touch()
    return folder


def planned(folder, needs_weights=True):
    return find_model(str(folder), None, needs_weights=needs_weights)[1]


def copy_but_for_the_last_row(tensors):
    tensors[HEAD] = torch.cat([tensors[EMBEDDING][:-1], tensors[HEAD][-1:]])


TABLES = {
    "two that differ": (False, {}),
    "two that differ, in two files": (False, {"max_shard_size": "50KB"}),
    "two that differ on the last rank only": (False, {"edit": copy_but_for_the_last_row}),
    "two that are equal": (True, {"edit": lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()})}),
    "only the embedding": (True, {"edit": lambda tensors: tensors.pop(HEAD)}),
    "only the head": (True, {"edit": lambda tensors: tensors.pop(EMBEDDING)}),
}


@pytest.mark.parametrize("tables", TABLES)
def test_under_a_config_that_ties_them_the_stored_tables_decide_as_in_transformers(tmp_path, tables, caplog):
    is_tied, options = TABLES[tables]
    folder, prompt = checkpoint(tmp_path, tie_word_embeddings=True, **options), random_tokens(20)
    spec = planned(folder)
    assert (spec.tied_embeddings, "its config ties it" in caplog.text) == (is_tied, not is_tied)
    assert spec.parameter_count == reference_model(folder).num_parameters()
    for engine in make_engine(folder), Ranks(folder, 2):
        assert_same_tokens(folder, prompt, *generate(engine, [prompt], 8))
    assert "does not use" not in caplog.text


def test_random_weights_follow_the_config_alone(tmp_path):
    folder = checkpoint(tmp_path, tie_word_embeddings=True)
    assert planned(folder, needs_weights=False).tied_embeddings
    assert make_engine(folder, dummy_seed=0).spec.tied_embeddings


@pytest.mark.parametrize("missing", [HEAD, EMBEDDING])
def test_one_table_under_a_config_that_does_not_tie_it_is_refused_with_both_remedies(tmp_path, missing):
    folder = checkpoint(tmp_path, lambda tensors: tensors.pop(missing))
    for load in planned, make_engine:
        with pytest.raises(StartupError, match=f"lacks the tensor {missing}.*tie_word_embeddings to true.*download"):
            load(folder)


def test_the_planner_sizes_weights_by_their_stored_dtype(tmp_path):
    assert planned(checkpoint(tmp_path, dtype="bfloat16")).checkpoint_dtype == "float32"


def test_tensors_that_the_config_leaves_unused_are_named(tmp_path, caplog):
    make_engine(checkpoint(tmp_path, num_hidden_layers=1))
    assert "does not use 9 of the stored tensors, such as model.layers.1." in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:100],
        lambda data: b"",
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: data.replace(b'"shape"', b'"shap_"'),
    ],
)
def test_a_damaged_file_is_named_before_any_node_starts(tmp_path, damage):
    path = checkpoint(tmp_path) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=r"model\.safetensors is missing, truncated or damaged"):
        planned(tmp_path)


def adding(name):
    return lambda tensors: tensors.update({name: torch.ones(4)})


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.sinks", "model.layers.0.mlp.up_proj.bias", "lm_head.bias"])
def test_a_tensor_that_may_change_the_tokens_and_is_not_read_is_refused_by_name(tmp_path, name):
    with pytest.raises(StartupError, match=f"holds the tensor {name}, which is no part of the llama model"):
        planned(checkpoint(tmp_path, adding(name)))


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "v_head.weight",
        "model.value_head.weight",
        "model.visual.blocks.0.norm1.weight",
    ],
)
def test_a_tensor_that_is_known_to_change_nothing_is_passed_over(tmp_path, name):
    folder, prompt = checkpoint(tmp_path, adding(name)), random_tokens(5)
    assert_same_tokens(folder, prompt, *generate(make_engine(folder), [prompt], 2))


def test_a_vision_tower_is_left_out_and_the_log_says_so(tmp_path, caplog):
    (tiny_checkpoint(tmp_path, **FAMILIES["gemma3-vision"]) / "tokenizer.json").touch()
    planned(tmp_path)
    make_engine(tmp_path)
    assert "has a vision tower, which is not loaded" in caplog.text
    assert "does not use" not in caplog.text


@pytest.fixture
def mxfp4(tmp_path):
    """A gpt-oss with random experts in MXFP4, and the same with the values that transformers reads from them."""
    settings = FAMILIES["gpt-oss"] | {"intermediate_size": 96, "stored_as": torch.bfloat16}
    packed, plain = (tiny_checkpoint(tmp_path / name, **settings) for name in ("packed", "plain"))
    tensors, values, generator = load_file(plain / "model.safetensors"), {}, torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        random_bytes = partial(torch.randint, dtype=torch.uint8, generator=generator)
        tensors[f"{name}_blocks"] = blocks = random_bytes(0, 256, (experts, outputs, inputs // 32, 16))
        tensors[f"{name}_scales"] = scales = random_bytes(120, 124, blocks.shape[:-1])
        values[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(load_file(plain / "model.safetensors") | values, plain / "model.safetensors", {"format": "pt"})
    save_file(tensors, packed / "model.safetensors")
    config = json.loads((packed / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (packed / "config.json").write_text(json.dumps(config))
    (packed / "tokenizer.json").touch()
    return packed, plain


def test_experts_in_mxfp4_are_read_as_transformers_reads_them_even_if_ranks_cut_a_group(mxfp4):
    packed, plain = mxfp4
    assert planned(packed).checkpoint_dtype == "bfloat16"
    assert_logprobs_equal_transformers(Ranks(packed, 2), plain)


def test_mxfp4_without_its_scales_is_refused(mxfp4):
    tensors = load_file(path := mxfp4[0] / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(tensors, path)
    with pytest.raises(StartupError, match=r"layers\.1\.mlp\.experts\.down_proj_blocks .* its scales is missing"):
        planned(path.parent)
