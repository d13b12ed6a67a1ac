"""Quantised matrices on the device, and the projection that multiplies by one.

torch's own 4-bit kernel is made for a few rows, and keeps weights in a layout that nothing else reads, so prompts would
need a second copy. Its FP8 product rounds the inputs too. So a small step takes Triton, and a large one cuBLAS.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from baton.engine.backends._operations import Matrix
from baton.engine.backends.cuda.triton import _quantised_kernels as kernels
from baton.engine.backends.cuda.triton._launches import by_tiles
from baton.hardware import WIDENED_BYTES
from baton.models.quantisation import fused

# The rows, outputs and inputs of a tile. A step takes the first that holds its rows, or else the last.
_TILES = (16, 64, 128), (64, 64, 64), (128, 128, 64)
# Past about this many rows, the arithmetic repays widening each weight just once, into memory.
_MOST_FUSED_ROWS = 512
_PROGRAMS = 512  # A few for each processor of a large GPU. A matrix with fewer tiles has its inputs cut into parts.
_MOST_PARTS, _LEAST_SPAN = 8, 512
_WIDENED_TILE = 32, 128


class PackedWeights(NamedTuple):
    """Matrices of one shape, each below the last.

    `planes` has codes, high bits, scales and offsets. The first two are [height, bytes], with a byte's first input in
    its lowest bits. A code of 5 or 6 bits has its low four in the one and the rest in the other. The last two are
    [groups, height], in the model's dtype. A plane that the form does not need is empty.
    """

    planes: tuple[Tensor, ...]
    form: tuple[str, int, int, int, int, bool]  # Levels, bits, group, width, height, and whether it has offsets.
    orders: Tensor | None  # [matrices, width], as `Quantised.order`.

    @classmethod
    def of(cls, matrices: Sequence[Matrix], like: Tensor) -> Self | None:
        """None unless all are quantised, with a form in common. They take the dtype and the device of `like`."""
        parts = [each.quantised for each in matrices if each.quantised]
        if len(parts) < len(matrices) or not (form := fused([each.form for each in parts])):
            return None
        (outputs, inputs), (levels, bits, group, has_offsets) = matrices[0].shape, form
        orders = [torch.arange(inputs) if each.order is None else each.order for each in parts]
        height, width = len(parts) * outputs, max(map(len, orders))
        low_bits = 8 if bits == 8 else 4
        codes = like.new_zeros(height, width * low_bits // 8, dtype=torch.uint8)
        highs = codes.new_zeros(height, width * (bits - low_bits) // 8)
        scales, offsets = like.new_zeros(width // group, height), like.new_zeros(width // group * has_offsets, height)
        for start, part in zip(range(0, height, outputs), parts, strict=True):
            own, read = slice(start, start + outputs), part.read()
            code = read.codes + ((1 << bits - 1) - (1 << part.form.bits - 1))
            _pack(codes[own], code if bits == low_bits else code & 15, low_bits)
            if bits > low_bits:
                _pack(highs[own], code >> 4, bits - low_bits)
            for plane, numbers in (scales, read.scales), (offsets, read.offsets):
                if numbers is not None:
                    numbers = numbers.T.repeat_interleave(part.form.group // group, 0)
                    plane[: len(numbers), own] = numbers.to(like)
        order = None
        if any(each.order is not None for each in parts):
            padded = [functional.pad(each, (0, width - len(each)), value=inputs) for each in orders]
            order = torch.stack(padded).to(like.device, torch.int32)
        return cls((codes, highs, scales, offsets), (levels, bits, group, width, height, has_offsets), order)


def _pack(plane: Tensor, codes: Tensor, bits: int) -> None:
    while bits < 8:
        codes, bits = codes[:, 0::2] | codes[:, 1::2] << bits, 2 * bits
    plane[:, : codes.shape[1]] = codes.to(plane.device)


class QuantisedLinear:
    """Its launches follow from the number of rows alone, so a graph can hold them."""

    def __init__(self, weights: PackedWeights, inputs: int, bias: Tensor | None, like: Tensor) -> None:
        self._planes, self._form, orders = weights
        self._width, self._outputs = weights.form[3:5]
        self._inputs = inputs
        self._order = None if orders is None else orders[0]
        self._bias = None if bias is None else bias.to(like, copy=True)
        if like.is_cuda:
            # A node rehearses only its largest step, which would leave these for a request to compile.
            for rows, _, _ in _TILES:
                self(like.new_zeros(rows, inputs))

    def __call__(self, x: Tensor) -> Tensor:
        if self._order is not None:
            x = (x if self._width == self._inputs else functional.pad(x, (0, 1))).index_select(1, self._order)
        out = x.new_empty(len(x), self._outputs)
        if len(x) > _MOST_FUSED_ROWS:
            self._by_torch(out, x)
        elif len(x):
            self._by_triton(out, x.contiguous())
        return out

    def lookup(self, rows: Tensor) -> Tensor:
        found = rows.new_empty(len(rows), self._width, dtype=torch.float32)
        self._widen(found, rows, 0)
        if self._order is None:
            return found
        placed = found.new_empty(len(rows), self._inputs + 1).index_copy_(1, self._order.long(), found)
        return placed[:, :-1].contiguous()

    def _by_triton(self, out: Tensor, x: Tensor) -> None:
        count, outputs = out.shape
        rows, columns, depth = tile = next((each for each in _TILES if count <= each[0]), _TILES[-1])
        grid = -(-count // rows), -(-outputs // columns)
        wanted = 1 if tile == _TILES[-1] else min(_MOST_PARTS, _PROGRAMS // grid[1], self._width // _LEAST_SPAN)
        span = -(-self._width // (max(1, wanted) * depth)) * depth
        parts = -(-self._width // span)
        sums = out if parts == 1 else x.new_empty(parts, count, outputs, dtype=torch.float32)
        operands = (sums, x, self._bias if parts == 1 else None, self._planes, count, self._form)
        kernels.multiply[*grid, parts](*operands, span, *tile, num_warps=columns // 16)
        if parts > 1:
            by_tiles(kernels.add_parts, count, outputs, out, sums, self._bias, count, parts, outputs)

    def _by_torch(self, out: Tensor, x: Tensor) -> None:
        """Widen a slab of outputs at a time, so that the memory for it has a bound."""
        step = max(1, WIDENED_BYTES // (self._width * x.itemsize * 256)) * 256
        slab = x.new_empty(min(step, self._outputs), self._width)
        for start in range(0, self._outputs, step):
            weights = slab[: self._outputs - start]
            self._widen(weights, None, start)
            torch.mm(x, weights.T, out=out[:, start : start + step])
        if self._bias is not None:
            out += self._bias

    def _widen(self, out: Tensor, chosen: Tensor | None, start: int) -> None:
        if count := len(out):
            grid = -(-count // _WIDENED_TILE[0]), -(-self._width // _WIDENED_TILE[1])
            kernels.widen[grid](out, chosen, self._planes, start, count, self._form, *_WIDENED_TILE)
