"""A tiny checkpoint of each family, with settings under which all that sets it apart shows in its logprobs."""

import functools
from dataclasses import replace

import torch

from tests.checkpoints import reference_logits, tiny_checkpoint
from tests.engine.driving import piece, random_tokens, scattered_tables

WINDOW = 21  # No multiple of a block's size.

_FULL, _SLIDING = "full_attention", "sliding_attention"
_TIED = {"tie_word_embeddings": True}
_WINDOWED = {"sliding_window": WINDOW}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40}
_QWEN_EXPERTS = {"family": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 26}
_YARN = {"rope_type": "yarn", "rope_theta": 5e3, "factor": 128.0, "original_max_position_embeddings": 16}
_MINISTRAL3 = {"family": "ministral3", "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}}
_GEMMA = _TIED | _WINDOWED | {"query_pre_attn_scalar": 9}
_GEMMA3 = _GEMMA | {
    "family": "gemma3_text",
    "num_hidden_layers": 3,
    "layer_types": [_SLIDING, _FULL, _SLIDING],
    "rope_parameters": {
        _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
    },
}
_GEMMA4 = (
    _TIED
    | _WINDOWED
    | {
        "family": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL],
        "global_head_dim": 24,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 4.0,
    }
)
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 26}
_SHARED_KV = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 12}
_PHI = {"family": "phi3", "pad_token_id": 0}
_LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.5, 2.0, 4.0, 7.0, 11.0, 16.0],
}
_GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.3, "attention_multiplier": 0.15, "logits_scaling": 1.7}

FAMILIES = {
    "qwen2-windowed": _WINDOWED | {"family": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
    "qwen3-moe": _QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3-moe-partly-dense": _QWEN_EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [1]},
    "mistral": _WINDOWED | {"family": "mistral"},
    "ministral": _WINDOWED | {"family": "ministral", "layer_types": [_FULL, _SLIDING]},
    "ministral3": _MINISTRAL3,
    "ministral3-vision": _MINISTRAL3 | {"within": "mistral3"},
    "mixtral": _EXPERTS | {"family": "mixtral"},
    "gemma2": _GEMMA | {"family": "gemma2", "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3": _GEMMA3,
    "gemma3-vision": _GEMMA3 | {"within": "gemma3"},
    "gemma4-shared-kv": _GEMMA4 | _SHARED_KV | {"attention_bias": True},
    "gemma4-moe-vision": _GEMMA4
    | _GEMMA4_EXPERTS
    | _KEYS_AS_VALUES
    | {"within": "gemma4", "num_key_value_heads": 4, "num_global_key_value_heads": 2},
    "gemma4-unified-vision": _GEMMA4 | _KEYS_AS_VALUES | {"family": "gemma4_unified_text", "within": "gemma4_unified"},
    "phi3": _PHI | _WINDOWED,
    "phi4-mini": _PHI | _TIED | {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 32},
    "granite": _GRANITE | {"family": "granite", "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    "granite-moe": _GRANITE | _EXPERTS | _TIED | {"family": "granitemoe"},
    "olmo2": {"family": "olmo2"},
    "smollm3": {"family": "smollm3", "no_rope_layers": [0, 1], "pad_token_id": 0},
    "gpt-oss": _WINDOWED
    | _EXPERTS
    | {"family": "gpt_oss", "swiglu_limit": 2.0, "rope_parameters": _YARN | {"truncate": False}},
}

_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", _FULL, "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,  # One whole panel of the widest kernels, and a part of one.
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5},
}
_SHARED = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 34}
# These take no drafts, and their slices name slots.
RECURRENT_FAMILIES = {
    "qwen3.5": _HYBRID | _TIED | {"family": "qwen3_5_text", "attention_bias": True, "linear_conv_kernel_dim": 3},
    "qwen3.5-moe-vision": _HYBRID | _SHARED | {"family": "qwen3_5_moe_text", "within": "qwen3_5_moe"},
    "qwen3-next": _HYBRID | _SHARED | {"family": "qwen3_next", "norm_topk_prob": False, "mlp_only_layers": [0]},
}
ALL_FAMILIES = FAMILIES | RECURRENT_FAMILIES


def family_checkpoint(tmp_path_factory, name):
    """The folder of one of `ALL_FAMILIES`. It is written once in a process, so do not change it."""
    return _written(tmp_path_factory.getbasetemp() / f"family-{name}", name)


@functools.cache
def _written(folder, name):
    return tiny_checkpoint(folder, **ALL_FAMILIES[name])


def logprobs_in_steps(engine, stops=(19, 20, 48, 69, 70, 71)):
    """Return some tokens, and the logprobs after each. A step ends at each of `stops`, and the last two decode.

    Beside it runs a second sequence, which is a step behind.
    """
    sequences = [random_tokens(stops[-1], seed) for seed in range(2)]
    tables, edges, logits = scattered_tables(engine.cache, [stops[-1]] * 2), (0, *stops), []

    def chunk(index, step):
        start, stop = edges[step : step + 2]
        own = piece(sequences[index], start, stop, tables[index])
        return replace(own, prompt_len=stops[-3], scored=range(start + 1, stop))

    for step in range(len(stops)):
        own, beside = chunk(0, step), [chunk(1, step - 1)] if step else []
        logits.append(engine.logits([*beside, own])[own.start - own.stop :])
    return sequences[0], torch.cat(logits).float().log_softmax(1).cpu()


def assert_logprobs_equal_transformers(engine, folder, **options):
    tokens, actual = logprobs_in_steps(engine, **options)
    torch.testing.assert_close(actual, reference_logits(folder, tokens).log_softmax(1), atol=1e-4, rtol=0)
