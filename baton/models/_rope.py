"""Rotary position embeddings, as a config describes them."""

import math
from dataclasses import dataclass, replace

from baton.core import StartupError
from baton.models._config import Config


@dataclass(frozen=True, slots=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    factor: float
    original_len: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True, slots=True)
class YarnScaling:
    factor: float
    original_len: int
    attention_factor: float
    beta_fast: float
    beta_slow: float
    truncate: bool


@dataclass(frozen=True, slots=True)
class LongScaling:
    """LongRoPE has a factor for each pair: one set for contexts up to the original length, and one for longer ones."""

    original_len: int
    attention_factor: float
    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]


_Scaling = LinearScaling | Llama3Scaling | YarnScaling | LongScaling | None


@dataclass(frozen=True, slots=True)
class RopeSpec:
    dims: int  # How many of a head's first values turn. Value i is paired with value i + dims / 2.
    theta: float
    scaling: _Scaling = None
    still_pairs: int = 0  # So many of the slowest pairs do not turn, and the others keep their frequencies.


NO_ROPE = RopeSpec(dims=0, theta=1.0)


def rope_parameters(config: Config) -> Config:
    """Merge transformers 4's top-level keys and `rope_scaling` with transformers 5's `rope_parameters`."""
    rope = config.only("rope_theta", "partial_rotary_factor")
    for section in config.section("rope_parameters"), config.section("rope_scaling"):
        rope = rope.with_values(section.with_defaults(rope_type=section["type"]) if "type" in section else section)
    return rope.with_values(config.only("original_max_position_embeddings"))


def read_rope(config: Config, rope: Config | None = None, *, may_be_partial: bool = False) -> RopeSpec:
    """`rope` stands in for the config's own parameters."""
    rope = rope_parameters(config) if rope is None else rope
    share = rope.number("partial_rotary_factor", 1.0)
    if rope.get("rope_type") == "proportional" and share <= 1:
        whole = read_rope(config, rope.only("rope_theta"))
        still_pairs = whole.dims // 2 - int(share * whole.dims // 2)
        return replace(whole, scaling=LinearScaling(rope.number("factor", 1.0)), still_pairs=still_pairs)
    if share != 1 and not may_be_partial:
        raise StartupError(
            "Partial RoPE is not supported in this family. Use a model whose partial_rotary_factor is 1."
        )
    dims = int(config.head_dim * share)
    if config.head_dim % 2 or dims % 2 or share > 1:
        raise ValueError(f"RoPE needs an even part of an even head_dim, not {dims} of {config.head_dim}")
    return RopeSpec(
        dims, rope.number("rope_theta", 10_000.0), _scaling(rope, dims, config.size("max_position_embeddings"))
    )


def _scaling(rope: Config, dims: int, max_len: int) -> _Scaling:
    original_len = rope.size("original_max_position_embeddings", max_len)
    match kind := rope.get("rope_type") or "default":
        case "default":
            return None
        case "linear":
            return LinearScaling(rope.number("factor"))
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            if high <= low:
                raise ValueError("high_freq_factor must be greater than low_freq_factor")
            return Llama3Scaling(rope.number("factor"), original_len, low, high)
        case "yarn":
            return _yarn(rope, rope.number("factor", max_len / original_len), original_len)
        case "longrope":
            growth = math.log(max(rope.number("factor", max_len / original_len), 1.0), max(original_len, 2))
            short, long = (_factors(rope, key, dims // 2) for key in ("short_factor", "long_factor"))
            return LongScaling(original_len, rope.number("attention_factor", math.sqrt(1 + growth)), short, long)
    raise StartupError(
        f"The RoPE type {kind!r} is not supported. "
        "Use a model with default, linear, llama3, yarn, longrope or proportional RoPE."
    )


def _yarn(rope: Config, factor: float, original_len: int) -> YarnScaling:
    growth = 0.1 * math.log(max(factor, 1.0))
    attention_factor = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        attention_factor = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return YarnScaling(
        factor,
        original_len,
        attention_factor=rope.number("attention_factor", attention_factor),
        beta_fast=rope.number("beta_fast", 32.0),
        beta_slow=rope.number("beta_slow", 1.0),
        truncate=bool(rope.get("truncate", True)),
    )


def _factors(rope: Config, key: str, pairs: int) -> tuple[float, ...]:
    if len(values := rope.list(key)) != pairs:
        raise ValueError(f"{key} must have {pairs} values, not {len(values)}")
    return tuple(Config({key: value}).number(key) for value in values)
