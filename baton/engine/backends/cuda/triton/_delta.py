"""Triton kernels for Gated DeltaNet, and the sigmoid gates of its families. They compute in float32.

They read a step's `StateSpan`s on the device and update states in their slots, so a graph can capture them, and a
decode moves its state through memory only once each way. A span of length 0 is padding.
"""

import triton
import triton.language as tl


@triton.jit
def convolve(
    queries,
    keys,
    values,
    x,
    taps,
    states,
    spans,
    SLOT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    AGES: tl.constexpr,
    TOKENS: tl.constexpr,
    PAD: tl.constexpr,
):
    """A program takes one part of one key head of a span: its query, its key, or one of its group's values."""
    span, head, part = spans + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, length = tl.load(span).to(tl.int64), tl.load(span + 1)
    if length == 0:
        return
    source, target = tl.load(span + 2).to(tl.int64), tl.load(span + 3).to(tl.int64)
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    MATRICES: tl.constexpr = GROUP * KEY_DIM * VALUE_DIM
    WIDTH: tl.constexpr = KEY_HEADS * (CHANNELS + GROUP * VALUE_DIM)
    lanes, is_value = tl.arange(0, PAD)[None, :], part >= 2
    inside = lanes < tl.where(is_value, VALUE_DIM, KEY_DIM)
    own = tl.where(is_value, (head * GROUP + part - 2) * VALUE_DIM, head * KEY_DIM) + lanes
    columns = tl.minimum(part, 2) * (KEY_HEADS * KEY_DIM) + own
    channels = tl.minimum(part, 2) * KEY_DIM + tl.maximum(part - 2, 0) * VALUE_DIM + lanes
    history = states + head * (MATRICES + (TAPS - 1) * CHANNELS) + MATRICES + channels
    inputs, past = x + row * WIDTH + columns, history + source * SLOT + (TAPS - 1) * CHANNELS
    earliest = tl.where(source < 0, 0, 1 - TAPS)
    for first in range(0, length, TOKENS):
        tokens = (first + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        wanted = inside & (tokens < length)
        mixed = tl.zeros([TOKENS, PAD], tl.float32)
        for tap in tl.static_range(TAPS):
            seen = _inputs_at(tokens + (tap + 1 - TAPS), inputs, past, wanted, earliest, WIDTH, CHANNELS)
            mixed += seen * tl.load(taps + tap * KEY_HEADS * CHANNELS + columns, inside, 0.0)
        mixed *= tl.sigmoid(mixed)
        if is_value:
            tl.store(values + (row + tokens) * (KEY_HEADS * GROUP * VALUE_DIM) + own, mixed, wanted)
        else:
            unit = mixed * tl.rsqrt(tl.sum(mixed * mixed, 1) + 1e-6)[:, None]
            at = (row + tokens) * (KEY_HEADS * KEY_DIM) + own
            if part == 0:
                tl.store(queries + at, unit, wanted)
            else:
                tl.store(keys + at, unit, wanted)
    ages = tl.arange(0, AGES).to(tl.int64)[:, None]
    is_kept = inside & (ages < TAPS - 1)
    kept = _inputs_at(length + 1 - TAPS + ages, inputs, past, is_kept, earliest, WIDTH, CHANNELS)
    tl.debug_barrier()  # The history may move up in place, and one thread writes what another reads.
    tl.store(history + target * SLOT + ages * CHANNELS, kept, is_kept)


@triton.jit
def _inputs_at(tokens, inputs, past, wanted, earliest, WIDTH: tl.constexpr, CHANNELS: tl.constexpr):
    """Tokens count from the span's first, and those before it are in the history, which ends at `past`."""
    fresh = tl.load(inputs + tokens * WIDTH, wanted & (tokens >= 0), 0.0).to(tl.float32)
    return fresh + tl.load(past + tokens * CHANNELS, wanted & (tokens < 0) & (tokens >= earliest), 0.0)


@triton.jit(do_not_specialize=["longest"])
def recur(
    answers,
    queries,
    keys,
    values,
    gates,
    rates,
    biases,
    states,
    spans,
    longest,
    SLOT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    PAD: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program holds some columns of one value head's state in registers, for a span of at most `longest` tokens."""
    span, head = spans + 4 * tl.program_id(0), tl.program_id(1)
    row, length = tl.load(span).to(tl.int64), tl.load(span + 1)
    if (length == 0) | (length > longest):
        return
    source, target = tl.load(span + 2).to(tl.int64), tl.load(span + 3).to(tl.int64)
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    FLOATS: tl.constexpr = GROUP * KEY_DIM * VALUE_DIM + (TAPS - 1) * (2 * KEY_DIM + GROUP * VALUE_DIM)
    dims, columns = tl.arange(0, PAD), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :]
    matrix = states + head // GROUP * FLOATS + (head % GROUP * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    state = tl.load(matrix + source * SLOT, inside & (dims[:, None] < tl.where(source < 0, 0, KEY_DIM)), 0.0)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    for token in range(length):
        key_at = ((row + token) * KEY_HEADS + head // GROUP) * KEY_DIM + dims
        value_at = ((row + token) * HEADS + head) * VALUE_DIM + columns
        query = tl.load(queries + key_at, dims < KEY_DIM, 0.0).to(tl.float32)[:, None]
        key = tl.load(keys + key_at, dims < KEY_DIM, 0.0).to(tl.float32)[:, None]
        value = tl.load(values + value_at, columns < VALUE_DIM, 0.0).to(tl.float32)
        own = gates + (row + token) * (2 * HEADS) + head
        time = tl.load(own + HEADS).to(tl.float32) + bias
        state *= tl.exp(-rate * (tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))))
        state += key * ((value - tl.sum(state * key, 0)) * tl.sigmoid(tl.load(own).to(tl.float32)))[None, :]
        tl.store(answers + value_at, tl.sum(state * query, 0) * KEY_DIM**-0.5, columns < VALUE_DIM)
    tl.store(matrix + target * SLOT, state, inside)


@triton.jit(do_not_specialize=["head_count"])
def norm_and_gate(
    out,
    answers,
    x,
    weight,
    head_count,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PAD: tl.constexpr,
):
    """A tile's rows are value heads, of any tokens. Their gates end each row of `x`, which is WIDTH long."""
    heads = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, PAD)[None, :]
    inside = (heads < head_count) & (columns < DIM)
    answer = tl.load(answers + heads * DIM + columns, inside, 0.0).to(tl.float32)
    z = tl.load(x + (heads // HEADS + 1) * WIDTH + (heads % HEADS - HEADS) * DIM + columns, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(answer * answer, 1) / DIM + EPS)[:, None] * tl.load(weight + columns, columns < DIM, 0.0)
    tl.store(out + heads * DIM + columns, answer * scale * z * tl.sigmoid(z), inside)


@triton.jit(do_not_specialize=["row_count"])
def gate(out, x, gates, row_count, WIDTH: tl.constexpr, GATES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A row has a gate for each value, or one for all."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < row_count) & (columns < WIDTH)
    share = tl.sigmoid(tl.load(gates + rows * GATES + columns % GATES, inside, 0.0).to(tl.float32))
    tl.store(out + rows * WIDTH + columns, tl.load(x + rows * WIDTH + columns, inside, 0.0) * share, inside)
