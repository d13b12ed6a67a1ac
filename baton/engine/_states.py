"""The pool of recurrent states."""

import mmap

import numpy as np
import torch

from baton.core import KVBytes, StateShape

_CPU = torch.device("cpu")


class StatePool:
    """A `StateStore` over `values`, which is [slot, layer, head, float]. A subclass copies on a GPU.

    A head's floats are as `RecurrenceSpec` describes. Nothing is ever cleared: a step at position 0 reads no slot.
    """

    def __init__(self, shape: StateShape, slots: int, device: torch.device = _CPU) -> None:
        self.shape = shape
        self.slots = slots
        sides = (slots, shape.layers, shape.heads, shape.head_bytes // 4)
        if device.type == "cpu":
            # An anonymous mapping takes memory only as it is written.
            memory = mmap.mmap(-1, slots * shape.slot_bytes, flags=mmap.MAP_PRIVATE)
            self.values = torch.frombuffer(memory, dtype=torch.float32).view(sides)
        else:
            self.values = torch.empty(sides, dtype=torch.float32, device=device)

    # Copies go through numpy, since torch would start a pool of threads for each thread that calls it.

    def read_into(self, out: KVBytes, slot: int, layers: range, heads: range) -> None:
        assert isinstance(out, memoryview)
        part = self._part(slot, layers, heads, out).numpy()
        np.copyto(np.frombuffer(out, np.uint8).reshape(part.shape), part)

    def write(self, slot: int, layers: range, heads: range, data: KVBytes) -> None:
        assert isinstance(data, memoryview)
        part = self._part(slot, layers, heads, data).numpy()
        np.copyto(part, np.frombuffer(data, np.uint8).reshape(part.shape))

    def copy(self, source: int, target: int) -> None:
        np.copyto(self._slot(target).numpy(), self._slot(source).numpy())

    def _slot(self, slot: int) -> torch.Tensor:
        if not 0 <= slot < self.slots:
            raise ValueError(f"slot {slot} lies outside a pool of {self.slots} states")
        return self.values[slot].view(torch.uint8)

    def _part(self, slot: int, layers: range, heads: range, data: KVBytes) -> torch.Tensor:
        """[layer, head, byte], which must be as large as `data`."""
        shape = self.shape
        if not (0 <= layers.start <= layers.stop <= shape.layers and 0 <= heads.start <= heads.stop <= shape.heads):
            raise ValueError(f"layers {layers} and heads {heads} lie outside a state of {shape}")
        if data.nbytes != (size := len(layers) * len(heads) * shape.head_bytes):
            raise ValueError(f"{len(heads)} heads of {len(layers)} layers take {size} bytes, not {data.nbytes}")
        return self._slot(slot)[layers.start : layers.stop, heads.start : heads.stop]
