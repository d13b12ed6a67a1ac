"""Configs as people publish them."""

import json
import os
from pathlib import Path

import pytest
import transformers

from baton.core import StartupError
from baton.models import ModelSpec
from baton.models.families import FAMILIES

SIZES = {
    "vocab_size": 200_000,
    "hidden_size": 1024,
    "intermediate_size": 96,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
}
EXPERTS = {"num_local_experts": 16, "moe_intermediate_size": 32}
LONG = {"type": "longrope", "short_factor": [1.5] * 12, "long_factor": [4.0] * 12}
MINISTRAL3 = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}
GEMMA4 = {"vocab_size_per_layer_input": SIZES["vocab_size"]}
# With keys that transformers 5 reads and no longer writes, and without those that it has defaults for.
OLDER = [
    *((name, {}) for name in ("llama", "qwen2", "qwen3", "mistral", "ministral", "gemma2", "gemma3_text", "phi3")),
    *((name, {}) for name in ("granite", "olmo2", "smollm3")),
    *((name, EXPERTS) for name in ("qwen3_moe", "mixtral", "granitemoe", "gpt_oss")),
    ("qwen2", {"use_sliding_window": True, "max_window_layers": 7}),
    ("qwen3_moe", {"num_experts": 16, "moe_intermediate_size": 32, "decoder_sparse_step": 2}),
    *((name, {"num_experts": 16, "num_experts_per_tok": 2}) for name in ("qwen3_5_moe_text", "qwen3_next")),
    ("qwen3_5_text", {"full_attention_interval": 3}),
    ("ministral3", {"rope_parameters": MINISTRAL3}),
    ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 3}),
    ("gemma3_text", {"rope_theta": 5e5, "rope_local_base_freq": 50.0}),
    ("gemma4_text", GEMMA4 | {"num_global_key_value_heads": 2, "num_kv_shared_layers": 4, "use_double_wide_mlp": True}),
    ("gemma4_text", GEMMA4 | {"attention_k_eq_v": True, "layer_types": ["sliding_attention"] * 12}),
    ("gemma4_unified_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("phi3", {"rope_scaling": LONG, "partial_rotary_factor": 0.75, "max_position_embeddings": 131072}),
    ("smollm3", {"no_rope_layer_interval": 3, "use_sliding_window": True, "sliding_window": 64}),
]
# Billions of parameters as their makers state them, or why they are refused.
PUBLISHED = {
    "Qwen--Qwen3-8B": 8.2,
    "Qwen--Qwen3-30B-A3B": 30.5,
    "meta-llama--Meta-Llama-3.1-8B": 8.0,
    "meta-llama--Meta-Llama-3.1-70B": 70.6,
    "mistralai--Mixtral-8x7B-v0.1": 46.7,
    "openai--gpt-oss-20b": 20.9,
    "Qwen--Qwen3-30B-A3B-FP8": 30.5,
    "Qwen--Qwen3-32B-FP8": 32.8,
    "Qwen--Qwen3-VL-8B-Instruct": "Qwen3VLForConditionalGeneration",
    "Qwen--Qwen3.5-27B": 26.9,
    "Qwen--Qwen3.5-35B-A3B": 34.7,
    "deepseek-ai--DeepSeek-V3": "DeepseekV3ForCausalLM",
    "google--gemma-4-26B-A4B": 25.2,
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return ModelSpec.read(tmp_path)

    return write_and_read


@pytest.mark.parametrize(("family", "settings"), OLDER, ids=[family for family, _ in OLDER])
def test_a_config_means_what_transformers_takes_it_to(read, tmp_path, family, settings):
    spec = read(SIZES | settings | {"model_type": family, "eos_token_id": 2})
    assert spec == read(transformers.AutoConfig.from_pretrained(tmp_path).to_dict())


@pytest.mark.parametrize(("name", "outcome"), PUBLISHED.items())
def test_a_published_config_has_its_stated_size_or_is_refused_by_name(read, tmp_path, name, outcome):
    if not (path := Path(os.environ.get("TRACE_DATA", tmp_path), "configs", f"{name}_config.json")).is_file():
        pytest.skip("TRACE_DATA does not name a folder with configs")
    config = json.loads(path.read_text())
    if isinstance(outcome, str):
        with pytest.raises(StartupError, match=f"{outcome}.* not supported"):
            read(config)
    else:
        assert round(read(config).parameter_count / 1e9, 1) == outcome


def test_a_token_uses_only_some_of_a_mixture(read):
    spec = read(SIZES | EXPERTS | {"model_type": "mixtral", "num_experts_per_tok": 3})
    assert spec.parameter_count - spec.active_parameter_count == 12 * (16 - 3) * 3 * 96 * 1024


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is not supported"),
        ("gemma2", {"hidden_activation": "relu"}, "activation 'relu'.*hidden_activation"),
        ("gemma2", {"layer_types": ["linear_attention"] * 12}, "layer type 'linear_attention'"),
        ("gemma2", {"layer_types": ["sliding_attention"]}, "1 values for 12 layers"),
        ("gemma4_text", GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", GEMMA4 | {"per_layer_config": {"03": {"sliding_window": 9}}}, "sliding_window is not supp"),
        ("gemma4_text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 8}, "num_global_key_value"),
        ("gemma4_text", GEMMA4 | {"num_kv_shared_layers": 7}, "no layer of full_attention with KV of its own"),
        ("gemma4_text", {}, "vocab_size_per_layer_input"),
        ("mistral", {"sliding_window": 0}, "sliding_window must be a positive number"),
        ("mistral3", {"text_config": SIZES | {"model_type": "mistral4"}}, "text model mistral4"),
        ("mistral3", {"text_config": SIZES | {"quantization_config": {"quant_method": "hqq"}}}, "hqq"),
        ("mixtral", {"num_experts_per_tok": 9}, "exceeds the 8 experts"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts must be at most"),
        ("gpt_oss", EXPERTS | {"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 12}, "only recurrent layers"),
        ("qwen3_5_text", {"layer_types": ["full_attention", "mamba"] * 6}, "layer type 'mamba'"),
        ("qwen3_5_text", {"linear_num_value_heads": 24}, "does not divide linear_num_value_heads"),
        ("qwen3_next", {"hidden_act": "gelu_new"}, "Only SiLU"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "Only SiLU .* output_gate_type"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must be a list of 12"),
    ],
)
def test_a_setting_that_baton_would_not_follow_is_refused_by_name(read, family, settings, message):
    with pytest.raises(StartupError, match=message):
        read(SIZES | settings | {"model_type": family})


def test_the_manual_lists_every_architecture():
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert [each.architecture for each in FAMILIES if f"`{each.architecture}`" not in manual] == []
