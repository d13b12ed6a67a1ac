"""Gemma 4: E2B and E4B, the dense 12B and 31B, and 26B-A4B with its experts."""

from dataclasses import replace

from baton.core import StartupError
from baton.models._config import Config
from baton.models._decoder import AttentionSpec, Branches, Decoder, Heads, LayerSpec, Names, Stored
from baton.models._rope import read_rope
from baton.models.families._gemma import NORMS
from baton.models.families._parts import FULL, SLIDING, attention, decoder, mlp, routing, text_config, windowed

OWN_KEYS = "use_bidirectional_attention", "per_layer_config"

_DEFAULTS = {
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_NAMES = Names(
    router=Stored(("router.proj",)),
    expert_gate_up=Stored(("experts.gate_up_proj",), weight=""),
    expert_down=Stored(("experts.down_proj",), weight=""),
    shared_gate_up=Names().gate_up,
    shared_down=Names().down,
)
_UNSTACKED = _NAMES._replace(  # As quantisers write them.
    expert_gate_up=Stored(("experts.{expert}.gate_proj", "experts.{expert}.up_proj")),
    expert_down=Stored(("experts.{expert}.down_proj",)),
)
_BRANCHES = Branches(
    before_shared="pre_feedforward_layernorm.weight",
    after_shared="post_feedforward_layernorm_1.weight",
    before_experts="pre_feedforward_layernorm_2.weight",
    after_experts="post_feedforward_layernorm_2.weight",
    before_router="router.scale",
    expert_gains="router.per_expert_scale",
)


def gemma4(config: Config) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    if config.get("use_bidirectional_attention") not in (None, "vision"):  # That one changes nothing for text.
        raise StartupError("This use_bidirectional_attention is not supported. Use a model that generates text.")
    kinds = _layer_types(config)
    config = config.with_values({"layer_types": kinds})
    model = replace(
        decoder(config, (_layer(config, kinds, index) for index in config.layers)),
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_cap=config.optional_number("final_logit_softcapping"),
        layer_input_size=_layer_input_size(config),
        names=_NAMES,
        other_names=_UNSTACKED,
    )
    _check_heads(model)
    return model


def gemma4_with_vision(config: Config) -> Decoder:
    return gemma4(text_config(config))


def unified(config: Config) -> Decoder:
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262144)
    return gemma4(config.with_values({"hidden_size_per_layer_input": 0, "enable_moe_block": False}))


def unified_with_vision(config: Config) -> Decoder:
    return unified(text_config(config))


def _layer_types(config: Config) -> list[str]:
    """transformers makes the last layer a full one, whatever the config says."""
    if not config.flag("layer_types"):
        return [*(SLIDING if (index + 1) % 6 else FULL for index in config.layers[:-1]), FULL]
    return [*config.list("layer_types", least=len(config.layers))[:-1], FULL][: len(config.layers)]


def _layer(config: Config, kinds: list[str], index: int) -> LayerSpec:
    is_full, source = kinds[index] != SLIDING, _kv_source(config, kinds, index)
    own = replace(_attention(config, index, is_full), kv_from=source)
    plain = mlp(config, "hidden_activation")
    if source is not None and config.flag("use_double_wide_mlp"):
        plain = replace(plain, width=2 * plain.width)
    layer = LayerSpec(own, plain, NORMS, scaled=True)
    if config.flag("enable_moe_block"):
        routed = routing(config.with_values({"num_experts_per_tok": config.size("top_k_experts")}))
        experts = replace(plain, width=config.size("moe_intermediate_size"), routing=routed, shared=plain)
        layer = replace(layer, mlp=experts, norms=NORMS._replace(before_mlp=None), branches=_BRANCHES)
    return layer if is_full else windowed(config, layer)


def _attention(config: Config, index: int, is_full: bool) -> AttentionSpec:
    own = config.with_values(_overrides(config, index, is_full))
    heads, usual = (Heads(each.size("num_key_value_heads"), each.head_dim) for each in (own, config))
    ropes = config.section("rope_parameters") or Config(_ROPES)
    rope = read_rope(own, ropes.section(FULL if is_full else SLIDING))
    return replace(
        attention(own, rope, bias=config.flag("attention_bias")),
        scale=1.0,
        qk_norm="each head",
        heads=None if heads == usual else heads,
        value_norm=True,
        keys_as_values=is_full and config.flag("attention_k_eq_v"),
    )


def _overrides(config: Config, index: int, is_full: bool) -> Config:
    """Published configs have keys for the full layers, and transformers now writes out each layer's."""
    if "per_layer_config" not in config:
        kv_heads = config.get("num_global_key_value_heads") if config.flag("attention_k_eq_v") else None
        both = Config(head_dim=config.size("global_head_dim"), num_key_value_heads=kv_heads)
        return both.only(*both) if is_full else Config()
    layers = config.section("per_layer_config")
    own = next((layers.section(key) for key in layers if int(key) == index), Config())
    if others := own.keys() - {"head_dim", "num_key_value_heads"}:
        raise StartupError(
            f"{min(others)} is not supported in per_layer_config. Use a model whose layers differ only in their heads."
        )
    return own


def _kv_source(config: Config, kinds: list[str], index: int) -> int | None:
    """Each of the last layers reads the KV of the last layer of its kind before them."""
    writers = len(kinds) - (config.size("num_kv_shared_layers") if config.flag("num_kv_shared_layers") else 0)
    if index < writers:
        return None
    if not (sources := [each for each in range(writers) if kinds[each] == kinds[index]]):
        raise ValueError(f"num_kv_shared_layers leaves no layer of {kinds[index]} with KV of its own")
    return sources[-1]


def _layer_input_size(config: Config) -> int:
    if not config.flag("hidden_size_per_layer_input"):
        return 0
    if config.size("vocab_size_per_layer_input") != config.size("vocab_size"):
        raise StartupError(
            "A vocab_size_per_layer_input other than vocab_size is not supported. Use a model in which they are equal."
        )
    return config.size("hidden_size_per_layer_input")


def _check_heads(model: Decoder) -> None:
    usual, *others = model.head_kinds
    own = [model.heads_of(layer.attention) for layer in model.layers]
    read = [own[model.kv_layers[model.cache_place(index)]] for index in range(len(own))]
    if len(others) > 1 or any(usual.kv_heads % each.kv_heads for each in others) or read != own:
        raise StartupError(
            "These num_global_key_value_heads or this per_layer_config are not supported. Use a model whose full "
            "layers all have the same KV heads, in a number that divides num_key_value_heads."
        )
