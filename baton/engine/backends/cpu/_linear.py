"""Projections on a CPU, each with its weights packed in the order that its kernel reads them."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from baton.engine.backends._operations import Matrix
from baton.engine.backends.cpu._arena import Arena, Part
from baton.engine.backends.cpu._kernels import Kernels, address
from baton.kernels import native

_WIDENED_FLOATS = 1 << 18  # How many weights are held in float32 at once, on their way to integers.


class Projection(NamedTuple):
    """That of csrc/kernels.h."""

    bias: int
    outputs: int
    columns: int
    depth: int
    panels: int = 0
    units: int = 0
    bfloat16: int = 0
    section: int = 0
    levels: int = 0
    bits: int = 0
    group: int = 0
    has_offsets: int = 0
    coded_depth: int = 0
    order: int = 0


class PanelLinear(ABC):
    """The outputs are cut into panels two vectors wide, and each panel is stored input by input."""

    def __init__(self, weight: Matrix, bias: Tensor | None, kernels: Kernels, arena: Arena) -> None:
        self._kernels = kernels
        self._outputs, self._inputs = weight.shape
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)
        self._panel = 2 * native.lanes(kernels.variant)
        self._columns = self._outputs + -self._outputs % self._panel
        sizes = Projection(address(self._bias, self._outputs), self._outputs, self._columns, self._inputs)
        self.fields = torch.tensor(self._pack(weight, arena, sizes))  # Valid as long as this object.

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        out = self._kernels.output(rows, self._outputs)
        self._kernels.call(native.linear, out.data_ptr(), address(x, rows, self._inputs), self.fields.data_ptr(), rows)
        return out

    @abstractmethod
    def lookup(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def _pack(self, weight: Matrix, arena: Arena, sizes: Projection) -> Projection:
        """Fill in the fields that say how the weights lie."""


class PackedLinear(PanelLinear):
    """float32 arithmetic on weights in float32 or bfloat16. Widening is exact, so bfloat16 only halves the reading.

    In bfloat16 a panel's two vectors are interleaved, so that a shift and a mask widen them.
    """

    def lookup(self, rows: Tensor) -> Tensor:
        lanes = self._panel // 2
        return self._packed[rows // self._panel, rows // lanes % 2, rows % lanes].float().contiguous()

    def _pack(self, weight: Matrix, arena: Arena, sizes: Projection) -> Projection:
        bfloat16 = weight.dtype == torch.bfloat16
        panels, lanes = self._columns // self._panel, self._panel // 2
        vectors, order = ((lanes, 2), (0, 3, 2, 1)) if bfloat16 else ((2, lanes), (0, 2, 3, 1))

        def fill(packed: Tensor) -> None:
            values = weight.read()
            if self._columns != self._outputs:
                values = torch.nn.functional.pad(values, (0, 0, 0, self._columns - self._outputs))
            packed.permute(order).copy_(values.view(panels, 2, lanes, self._inputs))

        (packed,) = arena.pack(weight, fill, Part((panels, self._inputs, *vectors), weight.dtype))
        self._packed = packed.permute(order)  # Indexed as [panel, vector, lane, input].
        return sizes._replace(panels=packed.data_ptr(), bfloat16=bfloat16)


class IntegerLinear(PanelLinear):
    """Arithmetic in 16-bit integers, as csrc/integer.h describes. Each output has a unit for each section of inputs."""

    def lookup(self, rows: Tensor) -> Tensor:
        # In numpy, since a step has pushed torch's far longer code out of the processor's caches.
        panels, lanes = divmod(ids := rows.numpy(), self._panel)
        values = self._packed[:, panels, :, lanes] * self._units.T[ids, :, None, None]  # [rows, section, pair, 2]
        return torch.from_numpy(values.reshape(len(ids), -1)[:, : self._inputs].copy())

    def _pack(self, weight: Matrix, arena: Arena, sizes: Projection) -> Projection:
        sections = -(-self._inputs // native.MOST_SECTION)
        pairs, panel = -(-self._inputs // (2 * sections)), self._panel
        self._sizes = (self._columns, self._inputs, 2 * pairs)
        items = Part((sections, self._columns // panel, pairs, panel, 2), torch.int16)
        units = Part((sections, self._columns), torch.float32)
        parts = arena.pack(weight, lambda *tensors: self._fill(weight.read(), *tensors), items, units)
        self._packed, self._units = (part.numpy() for part in parts)
        return sizes._replace(panels=self._packed.ctypes.data, units=self._units.ctypes.data, section=2 * pairs)

    def _fill(self, values: Tensor, packed: Tensor, units: Tensor) -> None:
        panel = self._panel
        step = panel * max(self._kernels.threads, _WIDENED_FLOATS // (panel * self._inputs))
        for first in range(0, self._outputs, step):
            part = values[first : first + step].float().contiguous()
            into = packed[0, first // panel].data_ptr(), units[0, first].data_ptr()
            self._kernels.call(native.pack_integers, part.data_ptr(), *into, len(part), *self._sizes)


class OneDnnLinear:
    """oneDNN on prepacked weights, in their dtype, for processors with AMX's matrix units."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._dtype = weight.dtype
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        self._bias = None if bias is None else bias.to(weight.dtype, copy=True)
        self._outputs = weight.shape[0]

    def __call__(self, x: Tensor) -> Tensor:
        if not x.shape[0]:
            return x.new_empty(0, self._outputs)
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x.to(self._dtype), self._packed, self._bias, "none", [], "")
        return out.float()
