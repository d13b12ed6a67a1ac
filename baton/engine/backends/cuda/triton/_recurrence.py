"""Gated DeltaNet on a GPU. Long prompts go to the chunked kernels of fla-core, if that extra is installed.

All else goes token by token. fla-core has a kernel for that too, but it cannot address a pool, and gathering and
scattering the states would triple what a decode moves.
"""

import logging
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional

from baton.core import power_of_two
from baton.engine._batch import NO_STATE, StateSpan
from baton.engine.backends._operations import Recurrence, RecurrentLayer
from baton.engine.backends.cuda.triton import _delta
from baton.engine.backends.cuda.triton._launches import by_rows, by_tiles
from baton.models import RecurrenceSpec

# Shorter spans run side by side in one launch, where the chunked kernels take several launches for each span.
LEAST_CHUNKED = 512
_COLUMNS = 32

_log = logging.getLogger(__name__)


def gate(x: Tensor, gates: Tensor) -> Tensor:
    (count, width), out = x.shape, torch.empty_like(x)
    by_tiles(_delta.gate, count, width, out, x, gates, count, width, gates.shape[1])
    return out


class DeltaRule:
    def __init__(self, spec: RecurrenceSpec, eps: float, pool: Tensor, dtype: torch.dtype) -> None:
        """`pool` is the `values` of a `StatePool`, and `dtype` that of the activations."""
        self._spec = spec
        self._eps = eps
        self._pool = pool
        self._dtype = dtype
        self._sides = (pool.stride(0), spec.key_heads, spec.group, spec.key_dim, spec.value_dim, spec.taps)
        self._chunked = _chunked_kernels() if pool.is_cuda else None
        if self._chunked:  # They compile and tune themselves on first use, which no request should wait for.
            zeros = pool.new_zeros(LEAST_CHUNKED, spec.value_heads)
            self._in_chunks(self._buffers(LEAST_CHUNKED)[1:], zeros, zeros, torch.zeros_like(self._matrices(0, 0)))

    def prepare(self, rows: int, words: Tensor, known: list[StateSpan]) -> Recurrence:
        """`words` are the spans on the device. `known` are the same on the host, or empty in a graph."""
        spec, count = self._spec, len(words) // len(StateSpan._fields)
        # All layers use these in turn. No kernel writes a row of padding, which stays 0.
        answers, *mixed = self._buffers(rows)
        long = [span for span in known if span.length >= LEAST_CHUNKED] if self._chunked else []
        longest = LEAST_CHUNKED - 1 if long else rows
        convolving = (power_of_two(spec.taps), 16, power_of_two(max(spec.key_dim, spec.value_dim)))

        def recur(layer: RecurrentLayer, x: Tensor, gates: Tensor) -> Tensor:
            states, out, heads = self._pool[0, layer.number], torch.empty_like(answers), rows * spec.value_heads
            _delta.convolve[count, spec.key_heads, 2 + spec.group](
                *mixed, x, layer.taps, states, words, *self._sides, *convolving
            )
            operands = (answers, *mixed, gates, layer.rates, layer.biases, states, words, longest)
            _delta.recur[count, spec.value_heads, -(-spec.value_dim // _COLUMNS)](
                *operands, *self._sides, power_of_two(spec.key_dim), _COLUMNS, num_warps=2
            )
            for row, length, source, target in long:
                own, slot = slice(row, row + length), self._matrices(target, layer.number)
                strengths, times = gates[own].float().chunk(2, dim=1)
                log_decays = -layer.rates * functional.softplus(times + layer.biases)
                before = torch.zeros_like(slot) if source == NO_STATE else self._matrices(source, layer.number)
                answers[own], after = self._in_chunks([each[own] for each in mixed], log_decays, strengths, before)
                slot.copy_(after)
            sides = (self._eps, x.shape[1], spec.value_heads, spec.value_dim)
            by_rows(_delta.norm_and_gate, heads, spec.value_dim, out, answers, x, layer.norm, heads, *sides)
            return out.flatten(1)

        return recur

    def _buffers(self, rows: int) -> list[Tensor]:
        """For the answers, and the convolved queries, keys and values."""
        keys, values = (self._spec.key_heads, self._spec.key_dim), (self._spec.value_heads, self._spec.value_dim)
        return [self._pool.new_zeros(rows, *sides, dtype=self._dtype) for sides in (values, keys, keys, values)]

    def _matrices(self, slot: int, layer: int) -> Tensor:
        return self._pool[slot, layer, :, : self._spec.matrix_floats]

    def _in_chunks(
        self, mixed: list[Tensor], log_decays: Tensor, strengths: Tensor, matrices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`mixed` are the queries, keys and values. Return the answers, and the next matrices."""
        assert self._chunked
        tokens = (each[None] for each in (*mixed, log_decays, strengths.sigmoid()))
        state = matrices.reshape(1, self._spec.value_heads, self._spec.key_dim, self._spec.value_dim)
        answers, state = self._chunked(*tokens, initial_state=state, output_final_state=True)
        return answers[0], state.view(matrices.shape)


@cache
def _chunked_kernels() -> Callable[..., tuple[Tensor, Tensor]] | None:
    if not find_spec("fla"):
        _log.warning(
            "The recurrent layers will compute long prompts token by token, which is slower than in chunks. "
            "Install the extra `recurrent` for the chunked kernels."
        )
        return None
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    kernels: Callable[..., tuple[Tensor, Tensor]] = chunk_gated_delta_rule
    return kernels
