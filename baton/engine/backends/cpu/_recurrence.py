"""Calls the kernels of csrc/recurrence.h."""

import numpy as np
import torch
from torch import Tensor

from baton.engine._batch import Batch, StateSpan
from baton.engine.backends._operations import Recurrence, RecurrentLayer
from baton.engine.backends.cpu._kernels import MOST_REPLAYED_ROWS, Kernels, address
from baton.kernels import native
from baton.models import RecurrenceSpec


def recurrence(kernels: Kernels, spec: RecurrenceSpec, eps: float, pool: Tensor, batch: Batch) -> Recurrence:
    """`pool` is the `values` of a `StatePool`."""
    rows, heads, convolved = len(batch.tokens), spec.value_heads, spec.key_heads * spec.channels
    # A recording serves every step of as many rows, however many sequences those belong to.
    padding = [StateSpan(0, 0, 0, 0)] * (min(rows, MOST_REPLAYED_ROWS) - len(batch.states))
    spans = kernels.input("state spans", torch.from_numpy(np.array(batch.states + padding, np.int64)))
    sizes = (len(spans), pool.stride(0), spec.key_heads, spec.group, spec.key_dim, spec.value_dim, spec.taps)

    def recur(layer: RecurrentLayer, x: Tensor, gates: Tensor) -> Tensor:
        out = kernels.output(rows, heads * spec.value_dim)
        kernels.call(
            native.recurrence,
            out.data_ptr(),
            address(x, rows, convolved + heads * spec.value_dim),
            address(gates, rows, 2 * heads),
            address(pool[0, layer.number], spec.key_heads, spec.state_floats),
            address(layer.taps, spec.taps, convolved),
            address(layer.rates, heads),
            address(layer.biases, heads),
            address(layer.norm, spec.value_dim),
            spans.data_ptr(),
            *sizes,
            eps,
        )
        return out

    return recur


def gate(kernels: Kernels, x: Tensor, gates: Tensor) -> Tensor:
    rows, width = x.shape
    out, gate_width = kernels.output(rows, width), 1 if gates.shape[1] == 1 else width
    operands = (out.data_ptr(), address(x, rows, width), address(gates, rows, gate_width))
    kernels.call(native.gate, *operands, rows, width, gate_width)
    return out
