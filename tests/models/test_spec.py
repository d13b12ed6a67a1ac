import json

import pytest

from baton.core import KVShape, Sampling, StartupError
from baton.models import Llama3Scaling, ModelSpec, RopeSpec

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 100,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": 2,
}
QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "sliding_window": 128}
LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}


@pytest.fixture
def read(tmp_path):
    def write_and_read(**changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        return ModelSpec.read(tmp_path)

    return write_and_read


def test_the_kv_shape_follows_the_config_and_the_dtype(read):
    assert read().kv_shape("float32") == KVShape(3, 2, 8, 4)
    assert read(head_dim=32, num_key_value_heads=None).kv_shape("bfloat16") == KVShape(3, 6, 32, 2)


def test_old_and_new_spellings_describe_the_same_model(read):
    old = read(torch_dtype="bfloat16", rope_theta=5e5, rope_scaling=LLAMA3 | {"type": "llama3"})
    new = read(dtype="bfloat16", rope_parameters=LLAMA3 | {"rope_type": "llama3", "rope_theta": 5e5})
    assert old == new
    assert (new.checkpoint_dtype, new.ropes) == ("bfloat16", [RopeSpec(8, 5e5, Llama3Scaling(8, 64, 1, 4))])


def test_yarn_lengthens_the_context_once(read):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert read(rope_scaling=yarn).max_model_len == 2048
    assert read(rope_scaling=yarn, max_position_embeddings=2048).max_model_len == 2048


def test_end_tokens_come_from_both_configs(read, tmp_path):
    assert read(eos_token_id=None).eos_token_ids == frozenset()
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    assert read().eos_token_ids == {0, 2, 7}


@pytest.mark.parametrize(
    "window", [{"use_sliding_window": False}, {"use_sliding_window": True, "max_window_layers": 3}]
)
def test_a_sliding_window_that_no_layer_uses_is_accepted(read, window):
    assert read(**QWEN2, **window).windows == (None, None, None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["FalconForCausalLM"]}, "FalconForCausalLM is not supported.*LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"], "model_type": "llama"}, "SequenceClassification"),
        ({"architectures": None, "model_type": "gpt2"}, "gpt2 is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'.*yarn"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor must have 4 values"),
        ({"partial_rotary_factor": 0.5}, "Partial RoPE"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes.*unquantised"),
        ({"layer_types": ["full_attention", "sliding_attention", "full_attention"]}, "'sliding_attention'.*layer 1"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "100"}, "vocab_size must be a positive number"),
        ({"num_attention_heads": 0}, "num_attention_heads must be a positive number"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers must be a whole number"),
        ({"num_key_value_heads": 4}, "does not divide"),
        ({"head_dim": 7}, "even"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor is missing"),
    ],
)
def test_an_unsupported_or_invalid_model_is_refused_by_name(read, changes, message):
    with pytest.raises(StartupError, match=message):
        read(**changes)


@pytest.mark.parametrize("content", [None, b"", b'{"vocab_size": ', b"[]", b"\xff\xfe\xff"])
def test_a_missing_or_broken_config_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(StartupError, match=r"config\.json"):
        ModelSpec.read(tmp_path)


def test_the_models_sampling_defaults_are_read_and_senseless_ones_passed_over(read, tmp_path):
    assert read().sampling == Sampling()
    defaults = {"temperature": 0.6, "top_k": 20.0, "top_p": 7, "min_p": "low", "repetition_penalty": 1.05}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults | {"max_new_tokens": 20}))
    assert read().sampling == Sampling(temperature=0.6, top_k=20, repetition_penalty=1.05)
