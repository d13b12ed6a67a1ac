"""Loads and stores the pool's rows, as baton/engine/_kv_rows.py lays them out. An 8-bit pool is given as int8.

FP8 is converted by integer arithmetic, since GPUs before sm_89 have no instruction for it.
"""

import triton
import triton.language as tl

from baton.engine._kv_rows import LARGEST, LEAST_FP8, LEAST_PEAK

_LARGEST_INT8, _LARGEST_FP8 = tl.constexpr(LARGEST["int8"]), tl.constexpr(LARGEST["fp8"])
_LEAST_FP8, _LEAST_PEAK = tl.constexpr(LEAST_FP8), tl.constexpr(LEAST_PEAK)
_REBIAS = tl.constexpr(127 - 7)  # From an exponent of FP8 to one of float32.
_SIGN_AND_FP8 = tl.constexpr(0x87F00000 - 2**32)  # As an int32.
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it rounds to a whole number, and leaves that in the low bits.
_ROUNDER_BITS = tl.constexpr(0x4B400000)


@triton.jit
def load_rows(pool, slots, wanted, dims, DIM: tl.constexpr, KV_DTYPE: tl.constexpr):
    """The rows' items, which 16 bits hold exactly, and their scales side by side. Past DIM, an item is only finite."""
    inside = wanted[:, None] & (dims < DIM)
    if KV_DTYPE == "auto":
        items, scales = tl.load(pool + slots[:, None] * DIM + dims, inside, 0.0), 1.0
    else:
        rows, places = _locate(pool, slots, DIM)
        items, scales = tl.load(rows[:, None] + dims, inside, 0), tl.load(places, wanted, 0.0)[None, :]
        if KV_DTYPE == "int8":  # A GPU's own conversion of integers is several times slower.
            items = (items.to(tl.int32) + _ROUNDER_BITS).to(tl.float32, bitcast=True) - _ROUNDER
        else:
            items = (((items.to(tl.int32) << 20) & _SIGN_AND_FP8) + (_REBIAS << 23)).to(tl.float32, bitcast=True)
    return items, scales


@triton.jit
def store_rows(pool, slots, wanted, pairs, first, second, HALF: tl.constexpr, KV_DTYPE: tl.constexpr):
    """`first` and `second` are the halves of the rows in float32, with zeros past HALF."""
    if KV_DTYPE == "auto":
        rows = pool + slots * (2 * HALF)
    else:
        rows, places = _locate(pool, slots, 2 * HALF)
        largest: tl.constexpr = _LARGEST_INT8 if KV_DTYPE == "int8" else _LARGEST_FP8
        # As an integer NaN is the greatest, so it reaches the scale.
        peaks = tl.max(tl.maximum(_magnitude(first), _magnitude(second)), 1).to(tl.float32, bitcast=True)
        peaks = tl.where(peaks < _LEAST_PEAK, _LEAST_PEAK, peaks)
        tl.store(places, peaks / largest, wanted)
        factors = tl.fdiv(largest, peaks)[:, None]
        first, second = _narrow(first * factors, KV_DTYPE), _narrow(second * factors, KV_DTYPE)
    at, inside = rows[:, None] + pairs, wanted[:, None] & (pairs < HALF)
    tl.store(at, first, inside)
    tl.store(at + HALF, second, inside)


@triton.jit
def _locate(pool, slots, DIM: tl.constexpr):
    """Where 8-bit rows start, and where their scales are."""
    padded: tl.constexpr = (DIM + 3) // 4 * 4
    rows = pool + slots * (padded + 4)
    return rows, (rows + padded).to(tl.pointer_type(tl.float32))


@triton.jit
def _magnitude(x):
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _narrow(levels, KV_DTYPE: tl.constexpr):
    """Rounds to nearest, with ties to even."""
    if KV_DTYPE == "int8":
        bits = (levels + _ROUNDER).to(tl.int32, bitcast=True)
    else:
        bits = _magnitude(tl.maximum(tl.abs(levels), _LEAST_FP8))
        bits = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (_REBIAS << 3)
        bits |= (levels.to(tl.int32, bitcast=True) >> 24) & 0x80
    return bits.to(tl.int8)
