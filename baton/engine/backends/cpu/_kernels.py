"""Calls the compiled kernels, and replays a small step's calls from C, as a CUDA graph would on a GPU."""

import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels import native

MOST_REPLAYED_ROWS = 64  # With more, the time in Python no longer shows beside the arithmetic.


def address(tensor: Tensor | None, *shape: int) -> int:
    """The kernels take bare addresses, so this is their only check."""
    if tensor is None:
        return 0
    if tensor.shape != shape or tensor.dtype != torch.float32 or not tensor.is_contiguous():
        raise ValueError(f"a kernel needs contiguous float32 of shape {shape}, not {tensor.dtype} of {tensor.shape}")
    return tensor.data_ptr()


class Kernels:
    """One variant of the kernels, on so many threads."""

    def __init__(self, variant: str, threads: int) -> None:
        self.variant, self.threads = variant, threads
        self._calls: list[bytes] | None = None  # While it records.
        self._recordings: dict[int, bytes] = {}  # By the number of rows.
        self._inputs: dict[str, Tensor] = {}
        # All recordings share these. They are by width, and never freed, since recordings hold their addresses.
        self._spare: dict[int, list[NDArray[np.float32]]] = defaultdict(list)

    def call(self, kernel: Callable[..., bytes], *fields: object) -> None:
        call = kernel(self.variant, self.threads, *fields)
        if self._calls is not None:
            self._calls.append(call)

    def output(self, rows: int, width: int) -> Tensor:
        if self._calls is None:
            return torch.empty(rows, width)
        spare = self._spare[width]
        memory = spare.pop() if spare else torch.empty(MOST_REPLAYED_ROWS, width).numpy()
        weakref.finalize(used := memory[:rows], spare.append, memory)
        return torch.from_numpy(used)

    def input(self, name: str, values: Tensor) -> Tensor:
        """Copy what changes from step to step to the place where recordings expect it."""
        place = self._inputs.get(name)
        if place is None or place.shape != values.shape:
            if place is None or place.untyped_storage().nbytes() < values.nbytes:
                place = self._inputs[name] = values.new_empty(2 * values.numel())
                self._recordings.clear()
            place.resize_(values.shape)  # This keeps the memory.
        return place.copy_(values)

    def replay(self, compute: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return `compute(x)`, of the same shape, which lasts one step. It runs only once for each number of rows.

        It must do nothing but call kernels, on weights, inputs and outputs, and choose them by that number alone.
        """
        x = self.input("rows", x)
        if recording := self._recordings.get(len(x)):
            native.replay(recording)
            return x
        calls: list[bytes] = []
        self._calls = calls
        try:
            result = compute(x)
            self.call(native.norm, x.data_ptr(), address(result, *x.shape), 0, 0, *x.shape, 0, 1)  # A mere copy.
        finally:
            self._calls = None
        self._recordings[len(x)] = b"".join(calls)
        return x
