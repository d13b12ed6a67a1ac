"""Writes a GGUF file's metadata as a config.json. A key of its architecture that nothing here reads is refused."""

import math

from baton.core import StartupError
from baton.models.gguf._architectures import ARCHITECTURES
from baton.models.gguf._file import Gguf
from baton.models.gguf._keys import Json, Keys

MARK = "gguf_architecture"  # The key by which a config says that it stands for a GGUF file.

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# A file has room for few end tokens, so the others are known by their names, as in llama.cpp.
_ENDS = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"}
_ENDS |= {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"}  # Gemma's.
_HARMONY_ENDS = {"<|endoftext|>", "<|return|>", "<|call|>"}  # Its <|end|> only ends a thought.


def config_of(model: Gguf) -> Json:
    """Raise StartupError for what is not supported, and ValueError or the like for what makes no sense."""
    if (kind := model.metadata.get("general.type", "model")) != "model":
        raise StartupError(f"{model.name} is not a model: its general.type is {kind!r:.60}. Name the model's own file.")
    if model.architecture not in ARCHITECTURES:
        raise StartupError(
            f"The GGUF architecture {model.architecture!r:.60} of {model.name} is not supported. "
            f"Use a file of: {', '.join(ARCHITECTURES)}."
        )
    if rotation := next((key for key in model.metadata if "hadamard" in key), None):
        raise StartupError(f"{model.name} has rotated weights ({rotation}), which are not supported. Use another file.")
    keys = Keys(model)
    config = _common(keys)
    config |= ARCHITECTURES[model.architecture](keys, config)
    for key, name in ("attention.head_count_kv", "num_key_value_heads"), ("feed_forward_length", "intermediate_size"):
        if isinstance(config[name], list):  # One for each layer.
            raise keys.unsupported(key, config[name])
    keys.expect("rope.dimension_count", config["head_dim"])
    keys.refuse_rest()
    return config


def generation_config_of(model: Gguf) -> Json:
    found, names = model.metadata, _HARMONY_ENDS if model.architecture == "gpt-oss" else _ENDS
    ends = {found.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")}
    ends |= set(found.get("tokenizer.ggml.eos_token_ids", ()))  # Ollama's.
    ends |= {token for token, text in enumerate(found.get("tokenizer.ggml.tokens", ())) if text in names}
    sampling = {name: found.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return sampling | {"eos_token_id": sorted(token for token in ends if token is not None)}


def _common(keys: Keys) -> Json:
    if not keys.has("token_embd.weight"):
        raise ValueError("it has no tensor token_embd.weight")
    hidden, heads = keys.take("embedding_length"), keys.take("attention.head_count")
    kv_heads, width = keys.take("attention.head_count_kv", heads), keys.take("feed_forward_length", None)
    if isinstance(heads, list):
        raise keys.unsupported("attention.head_count", heads)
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


def _rope_scaling(keys: Keys, length: int) -> Json:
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
