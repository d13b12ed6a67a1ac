"""LoRA in two launches, whose grids depend only on the number of rows, so that a graph serves any mix of adapters.

A program takes a tile of rows, and goes through the adapters that they use. A prompt's rows share one, which is read
once. Each row gains exact zeros from the others, and no sum is atomic, so its result depends on no other row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.backends._operations import LoraBank
from baton.hardware import LORA_SPLITS

_ROWS, _RANKS, _DEPTH, _COLUMNS = 32, 16, 128, 128


def add_lora(out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> Tensor:
    (count, outputs), (slot_count, parts, most_rank, inputs) = out.shape, bank.a.shape
    if not count:
        return out
    # A few decodes are one tile, so the inputs are split to give the device several programs.
    span = _DEPTH * triton.cdiv(inputs, _DEPTH * LORA_SPLITS)
    splits, tiles = triton.cdiv(inputs, span), triton.cdiv(count, _ROWS)
    low = x.new_empty(splits, parts, count, most_rank, dtype=torch.float32)
    sizes = slot_count, parts, most_rank, _ROWS, _RANKS
    shrink[tiles, parts * splits, triton.cdiv(most_rank, _RANKS)](
        low, x, bank.a, bank.ranks, slots, count, inputs, span, _DEPTH, *sizes
    )
    expand[tiles, triton.cdiv(outputs, _COLUMNS) + parts - 1](
        out, low, bank.b, bank.ranks, bank.edges, slots, count, outputs, splits, _COLUMNS, *sizes
    )
    return out


@triton.jit
def _next_slot(own, last, SLOTS: tl.constexpr):
    return tl.min(tl.where(own > last, own, SLOTS), 0)


@triton.jit(do_not_specialize=["row_count"])
def shrink(
    low,
    x,
    a,
    ranks,
    slots,
    row_count,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
    PARTS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
):
    """low[split, part, row, rank] = A times one span of the row's inputs. Only what `expand` reads is written."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    split, part, first = tl.program_id(1) // PARTS, tl.program_id(1) % PARTS, tl.program_id(2) * RANKS
    some = first + tl.arange(0, RANKS)[None, :]
    own = tl.load(slots + rows, rows < row_count, -1)
    slot = _next_slot(own, -1, SLOTS)
    while slot < SLOTS:
        rank, mine = tl.load(ranks + slot * PARTS + part), (own == slot)[:, None]
        if first < rank:
            weights = a + ((slot * PARTS + part).to(tl.int64) * MOST_RANK + some) * INPUTS
            total = tl.zeros([ROWS, RANKS], tl.float32)
            for done in range(0, SPAN, DEPTH):
                at = split * SPAN + done + tl.arange(0, DEPTH)
                values = tl.load(
                    x + rows.to(tl.int64)[:, None] * INPUTS + at[None, :], mine & (at < INPUTS)[None, :], 0.0
                )
                tile = tl.load(weights + at[:, None], (some < rank) & (at < INPUTS)[:, None], 0.0)
                total = tl.dot(values, tile, total, input_precision="ieee")
            places = (tl.program_id(1).to(tl.int64) * row_count + rows[:, None]) * MOST_RANK + some
            tl.store(low + places, total, mine & (some < rank))
        slot = _next_slot(own, slot, SLOTS)


@triton.jit(do_not_specialize=["row_count"])
def expand(
    out,
    low,
    b,
    ranks,
    edges,
    slots,
    row_count,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
    PARTS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
):
    """Add B times `low` to one tile of columns. Each part starts a new tile, and a spare program has no column."""
    tile, part = tl.program_id(1), tl.zeros([], tl.int32)
    for index in range(PARTS - 1):
        tiles = tl.cdiv(tl.load(edges + index + 1) - tl.load(edges + index), COLUMNS)
        is_later = (part == index) & (tile >= tiles)
        tile, part = tl.where(is_later, tile - tiles, tile), tl.where(is_later, part + 1, part)
    columns = tl.load(edges + part) + tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists = columns < tl.load(edges + part + 1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own = tl.load(slots + rows, rows < row_count, -1)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    slot = _next_slot(own, -1, SLOTS)
    while slot < SLOTS:
        rank, mine, first = tl.load(ranks + slot * PARTS + part), (own == slot)[:, None], tl.zeros([], tl.int32)
        while first < rank:
            some = first + tl.arange(0, RANKS)
            values = tl.zeros([ROWS, RANKS], tl.float32)
            for split in range(SPLITS):
                places = ((split * PARTS + part).to(tl.int64) * row_count + rows[:, None]) * MOST_RANK + some[None, :]
                values += tl.load(low + places, mine & (some < rank)[None, :], 0.0)
            places = (slot.to(tl.int64) * MOST_RANK + some[:, None]) * OUTPUTS + columns
            weights = tl.load(b + places, (some < rank)[:, None] & exists, 0.0)
            total = tl.dot(values.to(weights.dtype), weights, total, input_precision="ieee")
            first += RANKS
        slot = _next_slot(own, slot, SLOTS)
    adapted, results = (own >= 0)[:, None] & exists, out + rows.to(tl.int64)[:, None] * OUTPUTS + columns
    tl.store(results, tl.load(results, adapted, 0.0) + total, adapted)
