"""Decodes the quantised formats that lie in safetensors files. `baton.models.quantisation` has checked their shapes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from baton.core import StartupError
from baton.engine.quantised._codes import Coded, Codes, runs
from baton.models import StoredTensor
from baton.models.quantisation import Scheme

_AWQ_PLACES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # Of eight outputs, among their word's codes.

_Load = Callable[[StoredTensor], Tensor]


def from_safetensors(stored: StoredTensor, scheme: Scheme, load: _Load) -> Coded:
    groups = None
    if stored.groups:
        groups, usual = load(stored.groups).long().clone(), runs(scheme.form, stored.shape[-1])
        if groups.min() < 0 or groups.max() > usual[-1]:
            raise StartupError(f"{stored.groups.key} names a group that has no scale. Download the model again.")
        groups = None if groups.equal(usual) else groups
    return Coded(scheme, partial(_read, stored, scheme, load), groups)


def _read(stored: StoredTensor, scheme: Scheme, load: _Load, stack: tuple[int, ...], rows: slice) -> Codes:
    assert stored.scales
    codes, scales = load(stored)[stack], _scales(load(stored.scales)[stack])
    zeros = load(stored.zeros)[stack] if stored.zeros else None
    if not scales.isfinite().all():
        raise StartupError(f"{stored.scales.key} holds a scale that is no number. Download the model again.")
    bits, (outputs, inputs) = scheme.form.bits, stored.shape[-2:][:: -1 if scheme.transposed else 1]
    middle = 1 << bits - 1

    def for_rows(blocks: Tensor) -> Tensor:
        columns = blocks.shape[1] if blocks.ndim == 2 else 1
        return blocks.reshape(-1, columns)[torch.arange(outputs)[rows] // scheme.block_rows]

    match scheme.format:
        case "awq":
            assert zeros is not None
            places = torch.arange(outputs).view(-1, 8)[:, _AWQ_PLACES].flatten()
            first, last = (int(word) for word in (places[rows] // 8).aminmax())
            codes = _unpacked(codes[:, first : last + 1], 4).T.contiguous()[places[rows] - 8 * first]
            scales, zeros = scales.T, _unpacked(zeros, 4).T[places].float() - middle
        case "gptq" | "gptq_v2":
            assert zeros is not None
            if scheme.format == "gptq":  # Version 1 takes 1 from each zero, in one subtraction for a whole word.
                zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
            codes, scales, zeros = _unpacked(codes.T[rows], bits), scales.T, _unpacked(zeros, bits).T.float() - middle
        case "packed":
            codes = _unpacked(codes[rows], bits)[:, :inputs]
            zeros = None if zeros is None else _unpacked(zeros.T, bits).T[:outputs].float() - middle
        case "mxfp4":
            codes = _unpacked(codes[rows].flatten(1), 4)
        case _:
            codes = codes[rows].view(torch.uint8) ^ (middle if scheme.form.levels == "int" else 0)
    scales = for_rows(scales)
    return Codes(codes, scales, None if zeros is None else -for_rows(zeros.float()) * scales)


def _scales(stored: Tensor) -> Tensor:
    return (stored.float() - 127).exp2() if stored.dtype == torch.uint8 else stored.float()


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """A byte for each code along the last side. A word's first code is in its lowest bits."""
    data = words.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)
