"""Gated DeltaNet in plain torch, in the chunked form of Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024)."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.engine._batch import NO_STATE, StateSpan
from baton.engine.backends._operations import RecurrentLayer
from baton.models import RecurrenceSpec

_CHUNK = 64


def recur(
    spec: RecurrenceSpec,
    eps: float,
    pool: Tensor,
    spans: list[StateSpan],
    layer: RecurrentLayer,
    x: Tensor,
    gates: Tensor,
) -> Tensor:
    """A `Recurrence`, over the `values` of a `StatePool`."""
    keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
    *parts, output_gates = x.split([keys, keys, values, values], dim=1)
    inputs, taps = _by_key_head(spec, parts), _by_key_head(spec, layer.taps.split([keys, keys, values], dim=1))
    strengths, times = gates.T.unflatten(0, (2, spec.key_heads, spec.group))
    rates, biases = (each.view(spec.key_heads, spec.group, 1) for each in (layer.rates, layer.biases))
    strengths, log_decays = strengths.sigmoid(), -rates * functional.softplus(times + biases)
    answers = []
    for row, length, source, target in spans:
        slot, rows = pool[target, layer.number], slice(row, row + length)
        state = torch.zeros_like(slot) if source == NO_STATE else pool[source, layer.number]
        matrices = state[:, : spec.matrix_floats].view(spec.key_heads, spec.group, spec.key_dim, spec.value_dim)
        history = state[:, spec.matrix_floats :].view(spec.key_heads, spec.taps - 1, inputs.shape[2])
        seen = torch.cat([history, inputs[:, rows]], dim=1)
        mixed = functional.silu((seen.unfold(1, spec.taps, 1) * taps.mT[:, None]).sum(3))
        query, key = (_unit(mixed[:, None, :, first : first + spec.key_dim]) for first in (0, spec.key_dim))
        value = mixed[:, :, 2 * spec.key_dim :].unflatten(2, (spec.group, -1)).transpose(1, 2)
        tokens = query * spec.key_dim**-0.5, key, value, strengths[:, :, rows, None], log_decays[:, :, rows, None]
        for chunk in zip(*(each.split(_CHUNK, dim=2) for each in tokens), strict=True):
            answer, matrices = _chunk(matrices, *chunk)
            answers.append(answer)
        slot.copy_(torch.cat([matrices.flatten(1), seen[:, length:].flatten(1)], dim=1))
    normed = functional.rms_norm(torch.cat(answers, dim=2), layer.norm.shape, layer.norm, eps)
    return normed.permute(2, 0, 1, 3).flatten(1) * functional.silu(output_gates)


def _by_key_head(spec: RecurrenceSpec, parts: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    """The rows of all the queries, keys and values, to [key head, row, its channels]."""
    return torch.cat([part.unflatten(1, (spec.key_heads, -1)) for part in parts], dim=2).transpose(0, 1)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the answers and the next state. A chunk of one token is the recurrence itself.

    Each token's change depends on the earlier ones' through a triangular system, which gives them all at once.
    """
    total = log_decay.cumsum(2)
    since_start, between = total.exp(), (total - total.mT).tril().exp().tril()
    changes = strength * (value - since_start * (key @ state))
    if key.shape[2] > 1:
        overlaps = strength * between * (key @ key.mT)
        changes = torch.linalg.solve_triangular(overlaps, changes, upper=False, unitriangular=True)
    answers = since_start * (query @ state) + (between * (query @ key.mT)) @ changes
    return answers, since_start[:, :, -1:] * state + (key.mT * between[:, :, -1:]) @ changes
