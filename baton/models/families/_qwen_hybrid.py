"""Qwen3-Next, and Qwen3.5 with and without experts, which Qwen3.6 is too. Most of their layers are recurrent."""

from dataclasses import replace

from baton.core import StartupError
from baton.models._config import Config
from baton.models._decoder import Decoder, LayerSpec, MlpSpec, Names, RecurrenceSpec, Stored
from baton.models._rope import read_rope
from baton.models.families._parts import FULL, attention, decoder, mlp, routing, text_config

_RECURRENT = "linear_attention"
_MOST_TAPS = 64
_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_STACKED = Names(
    expert_gate_up=Stored(("mlp.experts.gate_up_proj",), weight=""),
    expert_down=Stored(("mlp.experts.down_proj",), weight=""),
)


def qwen3_5(config: Config) -> Decoder:
    config = config.with_defaults(num_key_value_heads=4).with_defaults(**_DEFAULTS)
    return _hybrid(config, [mlp(config)] * len(config.layers))


def qwen3_5_moe(config: Config) -> Decoder:
    config = config.with_defaults(**_DEFAULTS, num_experts=256, num_experts_per_tok=8)
    return _hybrid(config, [_experts(config, renormalised=True)] * len(config.layers))


def qwen3_5_with_vision(config: Config) -> Decoder:
    return qwen3_5(text_config(config.with_defaults(tie_word_embeddings=False)))


def qwen3_5_moe_with_vision(config: Config) -> Decoder:
    return qwen3_5_moe(text_config(config.with_defaults(tie_word_embeddings=False)))


def qwen3_next(config: Config) -> Decoder:
    config = config.with_defaults(**_DEFAULTS, num_experts=512, num_experts_per_tok=10, norm_topk_prob=True)
    step, only_dense = config.size("decoder_sparse_step", 1), config.list("mlp_only_layers")
    mlps = [
        mlp(config)
        if index in only_dense or (index + 1) % step or config["num_experts"] == 0
        else _experts(config, config.flag("norm_topk_prob"))
        for index in config.layers
    ]
    return _hybrid(config, mlps, by_key_head=True)


def _experts(config: Config, renormalised: bool) -> MlpSpec:
    each, shared = (
        mlp(config.with_values({"intermediate_size": config.size(key)}))
        for key in ("moe_intermediate_size", "shared_expert_intermediate_size")
    )
    routed = routing(config)._replace(renormalised=renormalised)
    return replace(each, routing=routed, shared=shared, gates_shared=True)


def _hybrid(config: Config, mlps: list[MlpSpec], *, by_key_head: bool = False) -> Decoder:
    # The convolution takes the first too. transformers ignores the second, but SGLang gates the recurrence with it.
    for key in "hidden_act", "output_gate_type":
        if config.get(key) not in (None, "silu", "swish"):
            raise StartupError(f"Only SiLU is supported in a recurrent model. Use a model whose {key} is silu.")
    # With text alone, the three axes of Qwen3.5's RoPE all have the token's position, which is plain RoPE.
    plain = attention(config, read_rope(config, may_be_partial=True), bias=config.flag("attention_bias"))
    gated, period = replace(plain, qk_norm="each head", gated=True), config.size("full_attention_interval", 4)
    kinds = config.list("layer_types") or [_RECURRENT if (index + 1) % period else FULL for index in config.layers]
    if len(kinds) < len(mlps):
        raise ValueError(f"layer_types has {len(kinds)} values for {len(mlps)} layers")
    if FULL not in kinds[: len(mlps)]:
        raise StartupError("A model with only recurrent layers is not supported. Use one with a full_attention layer.")
    layers = [LayerSpec(gated, each, is_recurrent=kind == _RECURRENT) for each, kind in zip(mlps, kinds, strict=False)]
    others = config.with_values({"layer_types": [FULL if kind == _RECURRENT else kind for kind in kinds]})
    return replace(
        decoder(others, layers),
        recurrence=_recurrence(config, by_key_head) if any(layer.is_recurrent for layer in layers) else None,
        norm_offset=1.0,
        other_names=_STACKED,
    )


def _recurrence(config: Config, by_key_head: bool) -> RecurrenceSpec:
    keys, values = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    if values % keys:
        raise ValueError(f"linear_num_key_heads ({keys}) does not divide linear_num_value_heads ({values})")
    if (value_dim := config.size("linear_value_head_dim")) % 2:
        raise ValueError(f"linear_value_head_dim must be even, not {value_dim}")
    if (taps := config.size("linear_conv_kernel_dim")) > _MOST_TAPS:
        raise ValueError(f"linear_conv_kernel_dim must be at most {_MOST_TAPS}, not {taps}")
    return RecurrenceSpec(keys, values // keys, config.size("linear_key_head_dim"), value_dim, taps, by_key_head)
