"""Projections whose weights stay quantised, as csrc/codes.h describes."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.engine.backends._operations import Matrix
from baton.engine.backends.cpu._arena import Arena, Part
from baton.engine.backends.cpu._kernels import Kernels
from baton.engine.backends.cpu._linear import PanelLinear, Projection
from baton.engine.quantised import Quantised
from baton.kernels import native

_LEVELS = ("int", "fp8", "fp4")


class CodedLinear(PanelLinear):
    """The arithmetic is that of `IntegerLinear`, or else that of `PackedLinear`."""

    def __init__(self, weight: Matrix, bias: Tensor | None, kernels: Kernels, arena: Arena, in_integers: bool) -> None:
        self._in_integers = in_integers
        super().__init__(weight, bias, kernels, arena)

    def lookup(self, rows: Tensor) -> Tensor:
        out, rows = torch.empty(len(rows), self._inputs), rows.long().contiguous()
        self._kernels.call(native.look_up, out.data_ptr(), rows.data_ptr(), self.fields.data_ptr(), len(rows))
        return out

    def _pack(self, weight: Matrix, arena: Arena, sizes: Projection) -> Projection:
        quantised = weight.quantised
        assert quantised
        (levels, bits, group, has_offsets), order = quantised.form, quantised.order
        self._order = None if order is None else order.int()
        depth = self._inputs if order is None else len(order)
        groups, sections = depth // group, -(-depth // native.MOST_SECTION)
        sizes = sizes._replace(
            section=-(-groups // sections) * group,
            levels=_LEVELS.index(levels),
            bits=bits,
            group=group,
            has_offsets=has_offsets,
            coded_depth=depth,
            order=0 if self._order is None else self._order.data_ptr(),
        )

        def placed(panels: Tensor, units: Tensor) -> Projection:
            return sizes._replace(panels=panels.data_ptr(), units=units.data_ptr() * self._in_integers)

        group_bytes = group * bits // 8 + (1 + has_offsets) * (2 if self._in_integers else 4)
        parts = Part((self._columns, groups, group_bytes), torch.uint8), Part((sections, self._columns), torch.float32)
        self._parts = arena.pack(weight, lambda *tensors: self._fill(quantised, placed(*tensors)), *parts)
        return placed(*self._parts)

    def _fill(self, quantised: Quantised, into: Projection) -> None:
        codes, scales, offsets = quantised.read()
        if codes.shape != (self._outputs, into.coded_depth) or scales.shape[1] * into.group != into.coded_depth:
            raise ValueError(f"codes of {codes.shape} and scales of {scales.shape} do not make this matrix")
        whole = 512 if quantised.form.levels == "fp8" else 1 << into.bits - 1  # The level whose fraction would be 1.
        heads = scales * whole, torch.zeros_like(scales) if offsets is None else offsets
        operands = [each.contiguous() for each in (codes, *(self._by_group(each) for each in heads))]
        operands.append(torch.tensor(into))
        self._kernels.call(native.pack_codes, *(each.data_ptr() for each in operands))

    def _by_group(self, values: Tensor) -> Tensor:
        return functional.pad(values.T, (0, self._columns - self._outputs))
