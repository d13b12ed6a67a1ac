"""Writes a GGUF file's metadata as a config.json. A key of its architecture that nothing here reads is refused."""

import math
from collections.abc import Callable
from typing import Any

from baton.core import StartupError
from baton.models.gguf._file import Gguf

MARK = "gguf_architecture"  # The key by which a config says that it stands for a GGUF file.

_Json = dict[str, Any]
_REQUIRED = object()
# What a key may be if nothing reads it, besides zero, which is how writers say that a feature is off.
_NEUTRAL = {
    "attention.causal": True,
    "expert_gating_func": 1,  # Softmax.
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_HARMLESS = ("vocab_size", "rope.scaling.finetuned")
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# A file has room for few end tokens, so the others are known by their names, as in llama.cpp.
_ENDS = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<|end|>"}
_HARMONY_ENDS = {"<|endoftext|>", "<|return|>", "<|call|>"}  # Its <|end|> only ends a thought.


class _Keys:
    """The keys of a file's architecture, which are taken one by one."""

    def __init__(self, model: Gguf) -> None:
        self.model, self._prefix = model, f"{model.architecture}."
        own = (key for key in model.metadata if key.startswith(self._prefix))
        self._left = {key.removeprefix(self._prefix): model.metadata[key] for key in own}

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self._left.pop(key, default)) is _REQUIRED:
            raise ValueError(f"it has no {self._prefix}{key}")
        return value

    def expect(self, key: str, value: object) -> None:
        if (found := self.take(key, value)) != value:
            raise self.unsupported(key, found)

    def has(self, tensor: str) -> bool:
        return tensor in self.model.entries

    def refuse_rest(self) -> None:
        for key, value in self._left.items():
            if value != _NEUTRAL.get(key, 0) and key not in _HARMLESS:
                raise self.unsupported(key, value)

    def unsupported(self, key: str, value: object) -> StartupError:
        return StartupError(
            f"{self.model.name} sets {self._prefix}{key} to {value!r:.60}, which is not supported and may change the "
            "answers. Use the model's safetensors release."
        )


def config_of(model: Gguf) -> _Json:
    """Raise StartupError for what is not supported, and ValueError or the like for what makes no sense."""
    if (kind := model.metadata.get("general.type", "model")) != "model":
        raise StartupError(f"{model.name} is not a model: its general.type is {kind!r:.60}. Name the model's own file.")
    if model.architecture not in _ARCHITECTURES:
        raise StartupError(
            f"The GGUF architecture {model.architecture!r:.60} of {model.name} is not supported. "
            f"Use a file of: {', '.join(_ARCHITECTURES)}."
        )
    keys = _Keys(model)
    config = _common(keys)
    config |= _ARCHITECTURES[model.architecture](keys, config)
    keys.expect("rope.dimension_count", config["head_dim"])
    keys.refuse_rest()
    return config


def generation_config_of(model: Gguf) -> _Json:
    found, names = model.metadata, _HARMONY_ENDS if model.architecture == "gpt-oss" else _ENDS
    ends = {found.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")}
    ends |= set(found.get("tokenizer.ggml.eos_token_ids", ()))  # Ollama's.
    ends |= {token for token, text in enumerate(found.get("tokenizer.ggml.tokens", ())) if text in names}
    sampling = {name: found.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return sampling | {"eos_token_id": sorted(token for token in ends if token is not None)}


def _common(keys: _Keys) -> _Json:
    if not keys.has("token_embd.weight"):
        raise ValueError("it has no tensor token_embd.weight")
    hidden, heads = keys.take("embedding_length"), keys.take("attention.head_count")
    kv_heads, width = keys.take("attention.head_count_kv", heads), keys.take("feed_forward_length")
    for key, value in {"attention.head_count": heads, "attention.head_count_kv": kv_heads}.items():
        if isinstance(value, list):  # One for each layer.
            raise keys.unsupported(key, value)
    head_dim = keys.take("attention.key_length", hidden // heads)
    keys.expect("attention.value_length", head_dim)
    keys.expect("attention.head_dim", head_dim)  # Ollama's.
    length = keys.take("context_length")
    return {
        MARK: keys.model.architecture,
        "vocab_size": keys.model.entries["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": keys.take("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": length,
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
        "rope_parameters": {"rope_theta": keys.take("rope.freq_base", 10_000.0)} | _rope_scaling(keys, length),
        "tie_word_embeddings": not keys.has("output.weight"),
        "attention_bias": keys.has("blk.0.attn_output.bias"),
        "mlp_bias": keys.has("blk.0.ffn_down.bias"),
        "sliding_window": None,
    }


def _rope_scaling(keys: _Keys, length: int) -> _Json:
    kind, original = keys.take("rope.scaling.type", "linear"), keys.take("rope.scaling.original_context_length", length)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.unsupported("rope.scaling.type", kind)
    # Llama 3's scaling is stored as a divisor for each frequency, which is LongRoPE with one set of factors.
    sets = ["rope_freqs"] * 2 if keys.has("rope_freqs.weight") else ["rope_factors_short", "rope_factors_long"]
    if any(keys.has(f"{name}.weight") for name in sets):
        short, long = (keys.model.floats(f"{name}.weight") for name in sets)
        factors = {"short_factor": short, "long_factor": long, "original_max_position_embeddings": original}
        return factors | {"rope_type": "longrope", "attention_factor": keys.take("rope.scaling.attn_factor", 1.0)}
    if kind == "longrope":
        raise ValueError("it has no tensor rope_factors_long.weight")
    factor = keys.take("rope.scaling.factor", 0) or keys.take("rope.scale_linear", 0)
    if kind == "none" or not factor:
        return {}
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    growth = 0.1 * math.log(max(factor, 1))
    attention = (1 + growth) / (1 + growth * keys.take("rope.scaling.yarn_log_multiplier", 0))
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": keys.take("rope.scaling.yarn_attn_factor", attention),
        "beta_fast": keys.take("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.take("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": keys.take("rope.scaling.yarn_truncate", keys.model.architecture != "gpt-oss"),
    }


def _experts(keys: _Keys) -> _Json:
    return {"num_local_experts": keys.take("expert_count"), "num_experts_per_tok": keys.take("expert_used_count")}


def _llama(keys: _Keys, _: _Json) -> _Json:
    """Mistral and Mixtral are stored under this name too."""
    if keys.model.metadata.get("llama.expert_count"):
        return {"model_type": "mixtral"} | _experts(keys)
    return {"model_type": "llama"}


def _mistral3(keys: _Keys, config: _Json) -> _Json:
    beta = {"llama_4_scaling_beta": keys.take("attention.temperature_scale", 0)}
    return {"model_type": "ministral3", "rope_parameters": config["rope_parameters"] | beta}


def _qwen3_moe(keys: _Keys, _: _Json) -> _Json:
    width = keys.take("expert_feed_forward_length")
    return {"model_type": "qwen3_moe", "moe_intermediate_size": width, "norm_topk_prob": True} | _experts(keys)


def _gemma(config: _Json, layers_of_27b: int) -> _Json:
    """No key has the scale of the queries. As in llama.cpp, the one size in which it differs is known by its depth."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": width}


def _gemma2(keys: _Keys, config: _Json) -> _Json:
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return _gemma(config, 46) | {
        "model_type": "gemma2",
        "sliding_window": keys.take("attention.sliding_window", 4096),
        "attn_logit_softcapping": keys.take("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.take("final_logit_softcapping", 30.0),
    }


def _gemma3(keys: _Keys, config: _Json) -> _Json:
    window = keys.take("attention.sliding_window", 0)
    near = {"rope_theta": keys.take("rope.freq_base_swa", 10_000.0)}
    return _gemma(config, 62) | {
        "model_type": "gemma3_text",
        "sliding_window": window or None,
        "sliding_window_pattern": 6 if window else 1,
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": near},
        "final_logit_softcapping": keys.take("final_logit_softcapping", 0) or None,
    }


def _phi3(keys: _Keys, config: _Json) -> _Json:
    head_dim = config["head_dim"]
    return {
        "model_type": "phi3",
        "sliding_window": keys.take("attention.sliding_window", 0) or None,
        # The half guards against rounding down, when this is multiplied by the head's size again.
        "partial_rotary_factor": min(1, (keys.take("rope.dimension_count", head_dim) + 0.5) / head_dim),
        "original_max_position_embeddings": config["rope_parameters"].get("original_max_position_embeddings"),
    }


def _granite(keys: _Keys, config: _Json) -> _Json:
    keys.expect("rope.scaling.finetuned", True)  # Here, false turns RoPE off.
    has_experts = keys.model.metadata.get(f"{keys.model.architecture}.expert_count")
    return ({"model_type": "granitemoe"} | _experts(keys) if has_experts else {"model_type": "granite"}) | {
        "attention_multiplier": keys.take("attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.take("embedding_scale", 0) or 1,
        "residual_multiplier": keys.take("residual_scale", 0) or 1,
        "logits_scaling": keys.take("logit_scale"),
    }


def _smollm3(keys: _Keys, _: _Json) -> _Json:
    return {"model_type": "smollm3", "no_rope_layers": keys.take("attention.rope_pattern", None)}


def _gpt_oss(keys: _Keys, config: _Json) -> _Json:
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return _experts(keys) | {
        "model_type": "gpt_oss",
        "intermediate_size": keys.take("expert_feed_forward_length"),
        "sliding_window": keys.take("attention.sliding_window"),
    }


_ARCHITECTURES: dict[str, Callable[[_Keys, _Json], _Json]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda *_: {"model_type": "qwen2"},
    "qwen3": lambda *_: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "granite": _granite,
    "granitemoe": _granite,
    "olmo2": lambda *_: {"model_type": "olmo2"},
    "smollm3": _smollm3,
    "gpt-oss": _gpt_oss,
}
