"""Gemma 2 and 3."""

from dataclasses import replace

from baton.core import StartupError
from baton.models._config import Config
from baton.models._decoder import AttentionSpec, Decoder, LayerSpec, Norms
from baton.models._rope import read_rope, rope_parameters
from baton.models.families._parts import FULL, SLIDING, attention, decoder, mlp, sliding_layers, text_config, windowed

NORMS = Norms("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}


def gemma2(config: Config) -> Decoder:
    config = config.with_defaults(**_DEFAULTS, max_position_embeddings=8192)
    config = config.with_defaults(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    capped = replace(_attention(config), soft_cap=config.optional_number("attn_logit_softcapping"))
    return _gemma(config, capped, capped, period=2)


def gemma3(config: Config) -> Decoder:
    config = config.with_defaults(**_DEFAULTS, max_position_embeddings=131072, vocab_size=262208)
    _refuse_cap(config, "attn_logit_softcapping")
    ropes = config.section("rope_parameters")
    everywhere = config.with_values({"rope_parameters": ropes.section(FULL)}).with_defaults(rope_theta=1e6)
    nearby = Config(rope_theta=config.get("rope_local_base_freq"), rope_parameters=ropes.section(SLIDING))
    full, sliding = (
        replace(_attention(config, rope_parameters(each)), qk_norm="each head") for each in (everywhere, nearby)
    )
    return _gemma(config, full, sliding, period=config.size("sliding_window_pattern", 6))


def gemma3_with_vision(config: Config) -> Decoder:
    text = text_config(config)
    _refuse_cap(text, "final_logit_softcapping")
    return gemma3(text)


def _refuse_cap(config: Config, key: str) -> None:
    """transformers reads these caps and then drops them, so what such a config means is in doubt."""
    if config.get(key) is not None:
        raise StartupError(f"{key} is not supported in this kind of Gemma 3. Use a model in which it is null.")


def _attention(config: Config, rope: Config | None = None) -> AttentionSpec:
    plain = attention(config, read_rope(config, rope), bias=config.flag("attention_bias"))
    return replace(plain, scale=config.number("query_pre_attn_scalar") ** -0.5)


def _gemma(config: Config, full: AttentionSpec, sliding: AttentionSpec, period: int) -> Decoder:
    """Of every `period` layers, the last sees the whole context."""
    far, near = (LayerSpec(each, mlp(config, "hidden_activation"), NORMS) for each in (full, sliding))
    slides = sliding_layers(config, lambda index: (index + 1) % period != 0)
    return replace(
        decoder(config, (windowed(config, near) if each else far for each in slides)),
        norm_offset=1.0,
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_cap=config.optional_number("final_logit_softcapping"),
    )
