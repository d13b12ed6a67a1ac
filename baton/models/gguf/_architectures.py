"""What each GGUF architecture adds to the keys of config.json that all have."""

from collections.abc import Callable

from baton.models.gguf._keys import Json, Keys

_FULL, _SLIDING = "full_attention", "sliding_attention"


def _experts(keys: Keys) -> Json:
    return {"num_local_experts": keys.take("expert_count"), "num_experts_per_tok": keys.take("expert_used_count")}


def _llama(keys: Keys, _: Json) -> Json:
    """Mistral and Mixtral are stored under this name too."""
    if keys.model.own("expert_count"):
        return {"model_type": "mixtral"} | _experts(keys)
    return {"model_type": "llama"}


def _mistral3(keys: Keys, config: Json) -> Json:
    beta = {"llama_4_scaling_beta": keys.take("attention.temperature_scale", 0)}
    return {"model_type": "ministral3", "rope_parameters": config["rope_parameters"] | beta}


def _qwen3_moe(keys: Keys, _: Json) -> Json:
    width = keys.take("expert_feed_forward_length")
    return {"model_type": "qwen3_moe", "moe_intermediate_size": width, "norm_topk_prob": True} | _experts(keys)


def _gemma(config: Json, layers_of_27b: int) -> Json:
    """No key has the scale of the queries. As in llama.cpp, the one size in which it differs is known by its depth."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": width}


def _gemma2(keys: Keys, config: Json) -> Json:
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return _gemma(config, 46) | {
        "model_type": "gemma2",
        "sliding_window": keys.take("attention.sliding_window", 4096),
        "attn_logit_softcapping": keys.take("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.take("final_logit_softcapping", 30.0),
    }


def _gemma3(keys: Keys, config: Json) -> Json:
    window = keys.take("attention.sliding_window", 0)
    near = {"rope_theta": keys.take("rope.freq_base_swa", 10_000.0)}
    return _gemma(config, 62) | {
        "model_type": "gemma3_text",
        "sliding_window": window or None,
        "sliding_window_pattern": 6 if window else 1,
        "rope_parameters": {_FULL: config["rope_parameters"], _SLIDING: near},
        "final_logit_softcapping": keys.take("final_logit_softcapping", 0) or None,
    }


def _gemma4(keys: Keys, config: Json) -> Json:
    """The keys with no ending are those of the full layers. Their pairs that do not turn have a huge divisor."""
    slides, rope = keys.take("attention.sliding_window_pattern"), config["rope_parameters"]
    head_dim, shared = keys.take("attention.key_length_swa"), keys.take("attention.shared_kv_layers", 0)
    keys.expect("attention.value_length_swa", head_dim)
    keys.expect("rope.dimension_count_swa", head_dim)
    keys.expect("rope.dimension_count", config["head_dim"])
    divisors = rope["short_factor"]
    if min(divisors[(turning := divisors.count(1)) :], default=1e30) < 1e20:
        raise ValueError("rope_freqs.weight holds a factor, which Gemma 4 does not have")
    kv_heads, widths = (
        value if isinstance(value, list) else [value] * len(slides)
        for value in (config["num_key_value_heads"], config["intermediate_size"])
    )
    full = {"rope_type": "proportional", "partial_rotary_factor": min(1, (turning + 0.25) / len(divisors))}
    own = {
        "model_type": "gemma4_text",
        "layer_types": [_SLIDING if each else _FULL for each in slides],
        "sliding_window": keys.take("attention.sliding_window"),
        "head_dim": head_dim,
        "num_key_value_heads": kv_heads[slides.index(True)],
        "per_layer_config": {
            str(index): {"head_dim": config["head_dim"], "num_key_value_heads": kv_heads[index]}
            for index, each in enumerate(slides)
            if not each
        },
        "attention_k_eq_v": not keys.has(f"blk.{slides.index(False)}.attn_v.weight"),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.take("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "rope_parameters": {
            _FULL: full | {"rope_theta": rope["rope_theta"]},
            _SLIDING: {"rope_theta": keys.take("rope.freq_base_swa", 10_000.0)},
        },
        "final_logit_softcapping": keys.take("final_logit_softcapping", 0) or None,
    }
    if keys.model.own("expert_count"):
        own |= {"enable_moe_block": True, "moe_intermediate_size": keys.take("expert_feed_forward_length")}
        own |= {"num_experts": keys.take("expert_count"), "top_k_experts": keys.take("expert_used_count")}
    return own


def _hybrid(keys: Keys, config: Json) -> Json:
    """Qwen3-Next is stored almost as Qwen3.5 is. The last blocks may be for multi-token prediction."""
    layers, heads = config["num_hidden_layers"] - keys.take("nextn_predict_layers", 0), keys.take("ssm.time_step_rank")
    keys.take("rope.dimension_sections", None)  # With text alone, all the sections have one position.
    recurrent = keys.take("attention.recurrent_layers", [])[:layers]
    own = {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if each else _FULL for each in recurrent],
        "full_attention_interval": keys.take("full_attention_interval", 4),
        "attention_bias": any(key.endswith("attn_output.bias") for key in keys.model.entries),
        "partial_rotary_factor": _turning_share(keys, config),
        "linear_conv_kernel_dim": keys.take("ssm.conv_kernel"),
        "linear_key_head_dim": keys.take("ssm.state_size"),
        "linear_num_key_heads": keys.take("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.take("ssm.inner_size") // heads,
    }
    if keys.model.architecture == "qwen35":
        return own
    shared = {"shared_expert_intermediate_size": keys.take("expert_shared_feed_forward_length")}
    return own | _qwen3_moe(keys, config) | shared | {"model_type": "qwen3_5_moe_text"}


def _turning_share(keys: Keys, config: Json) -> float:
    """The half guards against rounding down, when this is multiplied by the head's size again."""
    return float(min(1, (keys.take("rope.dimension_count", config["head_dim"]) + 0.5) / config["head_dim"]))


def _phi3(keys: Keys, config: Json) -> Json:
    return {
        "model_type": "phi3",
        "sliding_window": keys.take("attention.sliding_window", 0) or None,
        "partial_rotary_factor": _turning_share(keys, config),
        "original_max_position_embeddings": config["rope_parameters"].get("original_max_position_embeddings"),
    }


def _granite(keys: Keys, config: Json) -> Json:
    keys.expect("rope.scaling.finetuned", True)  # Here, false turns RoPE off.
    has_experts = keys.model.own("expert_count")
    return ({"model_type": "granitemoe"} | _experts(keys) if has_experts else {"model_type": "granite"}) | {
        "attention_multiplier": keys.take("attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.take("embedding_scale", 0) or 1,
        "residual_multiplier": keys.take("residual_scale", 0) or 1,
        "logits_scaling": keys.take("logit_scale"),
    }


def _smollm3(keys: Keys, _: Json) -> Json:
    return {"model_type": "smollm3", "no_rope_layers": keys.take("attention.rope_pattern", None)}


def _gpt_oss(keys: Keys, config: Json) -> Json:
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return _experts(keys) | {
        "model_type": "gpt_oss",
        "intermediate_size": keys.take("expert_feed_forward_length"),
        "sliding_window": keys.take("attention.sliding_window"),
    }


ARCHITECTURES: dict[str, Callable[[Keys, Json], Json]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda *_: {"model_type": "qwen2"},
    "qwen3": lambda *_: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "qwen3next": _hybrid,
    "qwen35": _hybrid,
    "qwen35moe": _hybrid,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    "granite": _granite,
    "granitemoe": _granite,
    "olmo2": lambda *_: {"model_type": "olmo2"},
    "smollm3": _smollm3,
    "gpt-oss": _gpt_oss,
}
