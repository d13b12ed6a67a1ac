"""Triton kernels that treat each row alone. They compute in float32, whatever they load and store.

A program takes a tile of ROWS rows. The number of rows is not specialised on, so no step meets an uncompiled variant.
"""

import triton
import triton.language as tl

from baton.engine.backends.cuda.triton._kv_rows import store_rows


@triton.jit(do_not_specialize=["row_count"])
def add_norm(
    out,
    stream,
    delta,
    weight,
    row_count,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PAD: tl.constexpr,
    factor=1.0,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, PAD)
    at = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    inside = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    x = tl.load(stream + at, inside, 0.0).to(tl.float32)
    if delta is not None:
        x = (x + tl.load(delta + at, inside, 0.0).to(tl.float32)) * factor
        tl.store(stream + at, x, inside)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)
        x = x * scale[:, None] * tl.load(weight + columns, columns < WIDTH, 0.0)[None, :]
    tl.store(out + at, x, inside)


@triton.jit(do_not_specialize=["row_count"])
def activate(
    out,
    gate_up,
    row_count,
    WIDTH: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < row_count) & (columns < WIDTH)
    gates = gate_up + rows * (2 * WIDTH) + columns
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, gated(gate, up, SLOPE, CUBIC, OFFSET, LIMIT), inside)


@triton.jit
def gated(gate, up, SLOPE: tl.constexpr, CUBIC: tl.constexpr, OFFSET: tl.constexpr, LIMIT: tl.constexpr):
    """What `Activation` describes. Unlike a minimum, `where` keeps NaN."""
    gate = tl.where(gate > LIMIT, LIMIT, gate)
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return gate * tl.sigmoid(gate * (SLOPE + CUBIC * gate * gate)) * (up + OFFSET)


@triton.jit(do_not_specialize=["row_count"])
def mean_squares(out, qkv, row_count, QUERIES: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, PAD: tl.constexpr):
    """A row of `qkv` has QUERIES values of queries, and then KEYS of keys and as many of values."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = tl.arange(0, PAD)[None, :]
    inside = (rows < row_count)[:, None] & (columns < QUERIES + KEYS)
    x = tl.load(qkv + rows[:, None] * (QUERIES + 2 * KEYS) + columns, inside, 0.0).to(tl.float32)
    tl.store(out + 2 * rows, tl.sum(tl.where(columns < QUERIES, x * x, 0.0), 1) / QUERIES, rows < row_count)
    tl.store(out + 2 * rows + 1, tl.sum(tl.where(columns < QUERIES, 0.0, x * x), 1) / KEYS, rows < row_count)


@triton.jit(do_not_specialize=["row_count"])
def norm_across_heads(
    qkv,
    squares,
    query_norm,
    key_norm,
    row_count,
    RANKS: tl.constexpr,
    EPS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    PAD: tl.constexpr,
):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, PAD)[None, :]
    is_query, is_key = columns < QUERIES, (columns >= QUERIES) & (columns < QUERIES + KEYS)
    weight = tl.load(query_norm + columns, is_query, 0.0) + tl.load(key_norm + (columns - QUERIES), is_key, 0.0)
    square = _either(is_query, squares + 2 * rows, squares + 2 * rows + 1, rows < row_count)
    at, inside = qkv + rows * (QUERIES + 2 * KEYS) + columns, (rows < row_count) & (columns < QUERIES + KEYS)
    tl.store(at, tl.load(at, inside, 0.0).to(tl.float32) * tl.rsqrt(square / RANKS + EPS) * weight, inside)


@triton.jit(do_not_specialize=["row_count", "slot_count"])
def rotate_and_store(
    queries,
    keys,
    values,
    qkv,
    query_norm,
    key_norm,
    cos,
    sin,
    query_scales,
    positions,
    tables,
    blocks,
    row_count,
    slot_count,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    KV_DTYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    PAD: tl.constexpr,
    KV_PROJECTIONS: tl.constexpr = 2,
    VALUE_NORM: tl.constexpr = False,
):
    """Norm and rotate one head. A query head goes to `queries`, and a key head to the pool, along with its value.

    A row whose table is negative is padding, and nothing is stored for it.
    """
    head = tl.program_id(1)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    table = tl.load(tables + rows, rows < row_count, -1)
    pairs = tl.arange(0, PAD)[None, :]
    inside = (table >= 0)[:, None] & (pairs < HALF)
    source = qkv + (rows[:, None] * (HEADS + KV_PROJECTIONS * KV_HEADS) + head) * (2 * HALF) + pairs
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + EPS)[:, None]
        first *= scale * _either(head < HEADS, query_norm + pairs, key_norm + pairs, pairs < HALF)
        second *= scale * _either(head < HEADS, query_norm + HALF + pairs, key_norm + HALF + pairs, pairs < HALF)
    cosine = tl.load(cos + rows[:, None] * HALF + pairs, inside, 0.0)
    sine = tl.load(sin + rows[:, None] * HALF + pairs, inside, 0.0)
    first, second = first * cosine - second * sine, second * cosine + first * sine
    if head < HEADS:
        if query_scales is not None:
            query_scale = tl.load(query_scales + rows, table >= 0, 0.0)[:, None]
            first, second = first * query_scale, second * query_scale
        at = (rows[:, None] * HEADS + head) * (2 * HALF) + pairs
        tl.store(queries + at, first, inside)
        tl.store(queries + at + HALF, second, inside)
    else:
        position = tl.load(positions + rows, table >= 0, 0)
        block = tl.load(blocks + table + position // BLOCK_SIZE, table >= 0, 0).to(tl.int64)
        slot = (head - HEADS).to(tl.int64) * slot_count + block * BLOCK_SIZE + position % BLOCK_SIZE
        store_rows(keys, slot, table >= 0, pairs, first, second, HALF, KV_DTYPE)
        value = source + (KV_PROJECTIONS - 1) * KV_HEADS * 2 * HALF
        low, high = tl.load(value, inside, 0.0).to(tl.float32), tl.load(value + HALF, inside, 0.0).to(tl.float32)
        if VALUE_NORM:
            factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + EPS)[:, None]
            low, high = low * factor, high * factor
        store_rows(values, slot, table >= 0, pairs, low, high, HALF, KV_DTYPE)


@triton.jit
def _either(condition, one, other, inside):
    return tl.where(condition, tl.load(one, inside, 0.0), tl.load(other, inside, 0.0))
