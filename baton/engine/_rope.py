"""The angles of rotary position embeddings."""

import math

import torch
from torch import Tensor

from baton.engine.backends import Angles
from baton.models import LinearScaling, Llama3Scaling, LongScaling, ModelSpec, RopeSpec, YarnScaling


class Rope:
    """A pair that does not turn has an angle of 0, so partial and absent RoPE need nothing of a back end."""

    def __init__(self, spec: ModelSpec, device: torch.device, max_model_len: int) -> None:
        frequencies = torch.zeros(len(spec.ropes), 1, max(heads.head_dim for heads in spec.head_kinds) // 2)
        amplitudes = torch.ones_like(frequencies)
        for index, rope in enumerate(spec.ropes):
            turning = rope.dims // 2 - rope.still_pairs
            frequencies[index, :, :turning] = _frequencies(rope, max_model_len)[:turning]
            if isinstance(rope.scaling, YarnScaling | LongScaling):
                amplitudes[index, :, : rope.dims // 2] = rope.scaling.attention_factor
        self._frequencies, self._amplitudes = frequencies.to(device), amplitudes.to(device)
        self._query_scaling = spec.query_scaling

    def __call__(self, positions: Tensor) -> Angles:
        angles, scaling = positions[:, None] * self._frequencies, self._query_scaling
        query_scales = 1 + scaling.beta * (positions // scaling.period).log1p() if scaling else None
        return Angles(angles.cos() * self._amplitudes, angles.sin() * self._amplitudes, query_scales)


def _frequencies(rope: RopeSpec, max_model_len: int) -> Tensor:
    # float32 throughout, as the models were trained: at long range, more precise angles are different angles.
    periods: Tensor = rope.theta ** (torch.arange(0, rope.dims, 2).float() / rope.dims)
    frequencies = periods.reciprocal()
    match scaling := rope.scaling:
        case None:
            return frequencies
        case LinearScaling():
            return frequencies / scaling.factor
        case LongScaling():
            # Chosen once. transformers switches as a sequence grows, which would leave its cached keys stale.
            factors = scaling.long_factors if max_model_len > scaling.original_len else scaling.short_factors
            return (torch.tensor(factors) * periods).reciprocal()
    slowed = _yarn_ramp(rope, scaling) if isinstance(scaling, YarnScaling) else _llama3_ramp(frequencies, scaling)
    return torch.lerp(frequencies, frequencies / scaling.factor, slowed.clamp(0, 1))


# Both ramps leave alone the pairs that turn often within the original context (0 or less), slow those that turn
# seldom by the whole factor (1 or more), and blend the ones between.


def _llama3_ramp(frequencies: Tensor, scaling: Llama3Scaling) -> Tensor:
    turns = frequencies * (scaling.original_len / math.tau)
    return (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)


def _yarn_ramp(rope: RopeSpec, scaling: YarnScaling) -> Tensor:
    pairs = rope.dims // 2
    first, last = (
        pairs * math.log(scaling.original_len / (math.tau * turns), rope.theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dims - 1)
    return (torch.arange(pairs) - first) / (last - first or 1e-3)
