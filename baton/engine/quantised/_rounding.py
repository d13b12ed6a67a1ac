"""Quantises an ordinary matrix while it loads, for --quantization."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from baton.engine.quantised._codes import Coded, Codes
from baton.models.quantisation import Form, Scheme

_AT_ONCE = 1 << 20  # Weights that are held in float32.


def rounded(read: Callable[[tuple[int, ...], slice], Tensor], form: Form, *, transposed: bool) -> Coded:
    """`read` is as `Coded.read`, but gives values.

    Groups count from the whole matrix's first input, and no sum is taken. So every rank and processor agrees.
    """
    form = form._replace(levels="int")

    def read_codes(stack: tuple[int, ...], rows: slice) -> Codes:
        values = read(stack, rows)
        parts = [_nearest(part.float(), form) for part in values.split(max(1, _AT_ONCE // values.shape[1]))]
        codes, scales, offsets = map(torch.cat, zip(*parts, strict=True))
        return Codes(codes, scales, offsets if form.has_offsets else None)

    return Coded(Scheme("rounded", form, transposed=transposed), read_codes)


def _nearest(values: Tensor, form: Form) -> tuple[Tensor, Tensor, Tensor]:
    inputs, middle = values.shape[1], 1 << form.bits - 1
    group = form.group or inputs
    groups = functional.pad(values, (0, -inputs % group)).unflatten(1, (-1, group))
    least, most = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    if form.has_offsets:
        scales = (most - least) / (2 * middle - 1)
        offsets = least + middle * scales
    else:
        scales, offsets = most.maximum(-least) / (middle - 1), torch.zeros_like(least)
    levels = (groups - offsets).div_(scales.clamp(min=1e-30)).round_().clamp_(-middle, middle - 1)
    return levels.add_(middle).to(torch.uint8).flatten(1)[:, :inputs], scales[..., 0], offsets[..., 0]
