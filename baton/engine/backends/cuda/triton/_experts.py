"""Triton kernels for a mixture of experts. Their grids follow from the number of rows alone, so a graph can hold them.

A *pair* is a row with one of the experts that it chose, and its number is row * ACTIVE + the rank of that choice.
`members` is [experts, rows], and lists each expert's pairs, of which `counts` has the number.
"""

import triton
import triton.language as tl

from baton.engine.backends.cuda.triton._pointwise import gated
from baton.engine.backends.cuda.triton._quantised_kernels import load_weights


@triton.jit(do_not_specialize=["row_count", "table_count"])
def route(
    shares,
    members,
    counts,
    scores,
    gains,
    tables,
    row_count,
    table_count,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    RENORMALISED: tl.constexpr,
    ROWS: tl.constexpr,
    PAD: tl.constexpr,
):
    """Choose each row's experts, and join their lists. `shares` gets each pair's weight, and `counts` starts at 0.

    A row whose table is negative is padding. It joins no list, and its shares are 0.
    """
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    experts = tl.broadcast_to(tl.arange(0, PAD)[None, :], ROWS, PAD)
    exists = experts < EXPERTS
    score = tl.load(scores + rows.to(tl.int64) * EXPERTS + experts, (rows < row_count) & exists, 0.0)
    score = tl.where(exists, score, float("-inf"))
    # A row of NaN must still choose ACTIVE different experts, or a list could overflow.
    ordered = tl.where(score == score, score, float("-inf"))
    rank = tl.full([ROWS, PAD], ACTIVE, tl.int32)
    for choice in range(ACTIVE):
        free = exists & (rank == ACTIVE)
        best = tl.max(tl.where(free, ordered, float("-inf")), 1)[:, None]
        rank = tl.where(experts == tl.min(tl.where(free & (ordered == best), experts, PAD), 1)[:, None], choice, rank)
    chosen = (rank < ACTIVE) & (rows < row_count)

    weights = tl.exp(score - tl.max(ordered, 1)[:, None])
    if RENORMALISED:
        weights = tl.where(rank < ACTIVE, weights, 0.0)
    real = tl.load(tables + rows, rows < table_count, 0) >= 0
    pairs = rows * ACTIVE + rank
    weights /= tl.sum(weights, 1)[:, None]
    if gains is not None:
        weights *= tl.load(gains + experts, exists, 0.0)
    tl.store(shares + pairs, tl.where(real, weights, 0.0), chosen)
    # The order within a list varies from run to run, but no pair's result depends on it.
    place = tl.atomic_add(counts + experts, 1, chosen & real, sem="relaxed")
    tl.store(members + experts.to(tl.int64) * row_count + place, pairs, chosen & real)


@triton.jit(do_not_specialize=["row_count"])
def project(
    out,
    x,
    weights,
    biases,
    orders,
    FORM: tl.constexpr,
    members,
    counts,
    row_count,
    EXPERTS: tl.constexpr,
    PAD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARING: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOPE: tl.constexpr = None,
    CUBIC: tl.constexpr = None,
    OFFSET: tl.constexpr = None,
    LIMIT: tl.constexpr = None,
):
    """Multiply a tile of one expert's pairs by some of its weights. A program past the last tile ends at once.

    `out` has a row for each pair, and SHARING pairs have one row of `x`. With an activation, an expert has weights for
    OUTPUTS gates and then for as many values. Programs start in the grid's order, so its first axis is a few tiles,
    which then share their weights and their rows in the L2 cache.

    With a FORM, `weights` are the planes of `PackedWeights`, and `orders` are its orders.
    """
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    experts = tl.arange(0, PAD)
    tiles = (tl.load(counts + experts, experts < EXPERTS, 0) + PAIRS - 1) // PAIRS
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32), 0).to(tl.int64)
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * PAIRS + tl.arange(0, PAIRS)
    listed = places < tl.load(counts + expert)
    pairs = tl.load(members + expert * row_count + places, listed, 0).to(tl.int64)[:, None]

    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wanted, depth = columns < OUTPUTS, INPUTS if FORM is None else FORM[3]
    outputs = expert * (OUTPUTS if SLOPE is None else 2 * OUTPUTS) + columns
    result = tl.full([PAIRS, COLUMNS], 0.0, tl.float32)
    if FORM is not None:
        result = tl.trans(result)
    up = result
    for first in range(0, depth, DEPTH):
        inputs = first + tl.arange(0, DEPTH)
        if orders is not None:
            inputs = tl.load(orders + expert * depth + inputs, inputs < depth, INPUTS)
        rows = tl.load(
            x + pairs // SHARING * INPUTS + inputs[None, :], listed[:, None] & (inputs < INPUTS)[None, :], 0.0
        )
        result = _add_products(result, rows, weights, FORM, outputs, wanted, first, INPUTS)
        if SLOPE is not None:
            up = _add_products(up, rows, weights, FORM, outputs + OUTPUTS, wanted, first, INPUTS)
    if FORM is not None:
        result, up = tl.trans(result), tl.trans(up)

    if biases is not None:
        result += tl.load(biases + outputs, wanted, 0.0)[None, :]
        if SLOPE is not None:
            up += tl.load(biases + outputs + OUTPUTS, wanted, 0.0)[None, :]
    if SLOPE is not None:
        result = gated(result, up, SLOPE, CUBIC, OFFSET, LIMIT)
    tl.store(out + pairs * OUTPUTS + columns[None, :], result, listed[:, None] & wanted[None, :])


@triton.jit
def _add_products(total, rows, weights, FORM: tl.constexpr, outputs, wanted, first, INPUTS: tl.constexpr):
    """Quantised weights are the left operand, so `total` is transposed. Else several warps would widen each."""
    if FORM is None:
        inputs = (first + tl.arange(0, rows.shape[1]))[:, None]
        tile = tl.load(weights + outputs[None, :] * INPUTS + inputs, (inputs < INPUTS) & wanted[None, :], 0.0)
        total = tl.dot(rows, tile, total, input_precision="ieee")
    else:
        tile = load_weights(weights, FORM, outputs, wanted, first, outputs.shape[0], rows.shape[1])
        total = tl.dot(tile.to(rows.dtype), tl.trans(rows), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["row_count"])
def combine(
    out,
    results,
    shares,
    row_count,
    ACTIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Sum each row's pairs, by their shares. Nothing wrote the results of padding, so they are not loaded."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for rank in tl.static_range(ACTIVE):
        pairs = rows * ACTIVE + rank
        share = tl.load(shares + pairs, rows < row_count, 0.0)
        result = tl.load(results + pairs * WIDTH + columns, (share != 0) & (columns < WIDTH), 0.0)
        total += share * result.to(tl.float32)
    tl.store(out + rows * WIDTH + columns, total, (rows < row_count) & (columns < WIDTH))
