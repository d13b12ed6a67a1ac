"""Decodes GGUF's blocks. Each has a fixed number of a row's inputs, with their scales. The layouts are ggml's."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from baton.core import StartupError
from baton.engine.quantised._codes import Coded, Codes
from baton.models import StoredTensor
from baton.models.quantisation import Scheme

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_IQ4_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_AT_ONCE = 1 << 19  # Bytes of blocks, so that what is made of them stays in the processor's cache.

# Of [blocks, bytes]: the codes, the scales, and if the type has them, what a code of 0 stands for.
_Decoded = tuple[Tensor, Tensor, Tensor | None]


def from_gguf(stored: StoredTensor, scheme: Scheme) -> Coded:
    return Coded(scheme, partial(_read, stored, scheme))


def gguf_floats(stored: StoredTensor, part: tuple[slice, ...]) -> Tensor:
    rows, *columns = part or [slice(None)]
    values = _rows(stored, rows).view(_FLOATS[stored.dtype]).view(-1, *stored.shape[1:])
    if stored.key.endswith(".ssm_a"):  # It holds -exp(A_log).
        values = values.float().neg().log()
    return (values[:, list(stored.column_order)] if stored.column_order else values)[:, *columns]


def _rows(stored: StoredTensor, rows: slice) -> Tensor:
    """[rows, bytes], in transformers' order. Not a mapping, which kills the process if the file shrinks."""
    order = (torch.tensor(stored.row_order) if stored.row_order else torch.arange(stored.shape[0]))[rows]
    width = stored.size // stored.shape[0]
    first, last = int(order.min()), int(order.max())
    data = torch.empty(last + 1 - first, width, dtype=torch.uint8)
    try:
        with stored.path.open("rb") as file:
            file.seek(stored.start + first * width)
            if file.readinto(data.numpy().data) != data.numel():
                raise OSError(f"it ends within {stored.key}")
    except OSError as error:
        raise StartupError(f"{stored.path} is missing, truncated or damaged: {error}. Download it again.") from error
    return data[order - first] if stored.row_order or len(order) < len(data) else data


def _read(stored: StoredTensor, scheme: Scheme, _: tuple[int, ...], rows: slice) -> Codes:
    data, inputs, form = _rows(stored, rows), stored.shape[1], scheme.form
    sizes, decode = _LAYOUTS[stored.dtype]
    codes, scales = torch.empty(len(data), inputs, dtype=torch.uint8), torch.empty(len(data), inputs // form.group)
    offsets = torch.empty_like(scales) if form.has_offsets else None
    step = math.ceil(_AT_ONCE / data.shape[1])
    for first in range(0, len(data), step):
        some = slice(first, first + step)
        own = decode(*data[some].view(-1, sum(sizes)).split(sizes, dim=1))
        for whole, part in zip((codes, scales, offsets), own, strict=True):
            if whole is not None and part is not None:
                whole[some] = part.reshape(-1, whole.shape[1])
    if offsets is not None:
        offsets.add_(scales, alpha=1 << form.bits - 1)
    if not (scales if offsets is None else offsets).isfinite().all():
        raise StartupError(f"{stored.key} of {stored.path} holds a scale that is no number. Download it again.")
    if stored.column_order:
        groups = [column // form.group for column in stored.column_order[:: form.group]]
        codes, scales = codes[:, list(stored.column_order)], scales[:, groups]
        offsets = None if offsets is None else offsets[:, groups]
    return Codes(codes, scales, offsets)


def _half(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes gives the lowest `bits` of all its bytes, then the next, and so on."""
    runs = data.reshape(-1, run)
    return torch.cat([runs >> shift for shift in range(0, 8, bits)], dim=1).view(len(data), -1) & (1 << bits) - 1


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _fields(low, 4, 16).add_(_fields(high, 1, 1), alpha=16)


def _q2_k(factors: Tensor, codes: Tensor, scale: Tensor, least: Tensor) -> _Decoded:
    return _fields(codes, 2, 32), _half(scale) * (factors & 15), -_half(least) * (factors >> 4)


def _q3_k(high: Tensor, low: Tensor, factors: Tensor, scale: Tensor) -> _Decoded:
    factors = _fields(factors[:, :8], 4, 8).add_(_fields(factors[:, 8:], 2, 4), alpha=16)
    return _fields(low, 2, 32).add_(_fields(high, 1, 32), alpha=4).add_(4), _half(scale) * (factors.float() - 32), None


def _q4_k(scale: Tensor, least: Tensor, factors: Tensor, codes: Tensor) -> _Decoded:
    """Of the eight 6-bit factors of each kind, the last four have their top bits above the first four."""
    of_scales, of_leasts, low = factors.split(4, dim=1)
    scales, leasts = (
        torch.cat([first & 63, rest | first >> 6 << 4], dim=1)
        for first, rest in ((of_scales, low & 15), (of_leasts, low >> 4))
    )
    return _fields(codes, 4, 32), _half(scale) * scales, -_half(least) * leasts


def _q5_k(scale: Tensor, least: Tensor, factors: Tensor, high: Tensor, low: Tensor) -> _Decoded:
    codes, scales, leasts = _q4_k(scale, least, factors, low)
    return codes.add_(_fields(high, 1, 32), alpha=16), scales, leasts


def _q6_k(low: Tensor, high: Tensor, factors: Tensor, scale: Tensor) -> _Decoded:
    return _fields(low, 4, 64).add_(_fields(high, 2, 32), alpha=16), _half(scale) * factors.view(torch.int8), None


def _iq4(codes: Tensor) -> Tensor:
    return (torch.tensor(_IQ4_LEVELS) + 128).byte().index_select(0, _fields(codes, 4, 16).int().flatten())


def _iq4_xs(scale: Tensor, high: Tensor, low: Tensor, codes: Tensor) -> _Decoded:
    factors = _fields(low, 4, 1).add_(_fields(high, 2, 1), alpha=16)
    return _iq4(codes), _half(scale) * (factors.float() - 32), None


# The bytes of each field of a block, and what decodes them.
_LAYOUTS: dict[str, tuple[list[int], Callable[..., _Decoded]]] = {
    "Q8_0": ([2, 32], lambda scale, codes: (codes ^ 128, _half(scale), None)),
    "Q4_0": ([2, 16], lambda scale, codes: (_fields(codes, 4, 16), _half(scale), None)),
    "Q4_1": ([2, 2, 16], lambda scale, least, codes: (_fields(codes, 4, 16), _half(scale), _half(least))),
    "Q5_0": ([2, 4, 16], lambda scale, *codes: (_five_bits(*codes), _half(scale), None)),
    "Q5_1": ([2, 2, 4, 16], lambda scale, least, *codes: (_five_bits(*codes), _half(scale), _half(least))),
    "Q2_K": ([16, 64, 2, 2], _q2_k),
    "Q3_K": ([32, 64, 12, 2], _q3_k),
    "Q4_K": ([2, 2, 12, 128], _q4_k),
    "Q5_K": ([2, 2, 12, 32, 128], _q5_k),
    "Q6_K": ([128, 64, 16, 2], _q6_k),
    "IQ4_NL": ([2, 16], lambda scale, codes: (_iq4(codes), _half(scale), None)),
    "IQ4_XS": ([2, 2, 4, 128], _iq4_xs),
    "MXFP4": ([1, 16], lambda exponent, codes: (_fields(codes, 4, 16), (exponent.float() - 127).exp2(), None)),
}
