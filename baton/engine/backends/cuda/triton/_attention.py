"""Triton kernels for causal attention, which read the pool's pages in place.

Their work is a list of tasks in device memory, which `_layout.py` describes. A grid covers as many tasks as a bucket
could need, and a program whose task is empty ends at once. So one graph serves any mix of prefills and decodes.
"""

import math

import triton
import triton.language as tl

from baton.engine.backends.cuda.triton._kv_rows import load_rows

_LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are in powers of 2, which are cheaper.
# Below any score. From minus infinity, a query that has seen no key yet would get NaN for its weights.
_FLOOR = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["slot_count"])
def attend(
    out,
    log_totals,
    queries,
    keys,
    values,
    tasks,
    blocks,
    slot_count,
    sinks,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    KV_DTYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PAD: tl.constexpr,
):
    """Attend from a task's tokens, with the GROUP query heads that share one KV head, to the task's range of keys.

    With `log_totals`, the range is a part of one token's context, and `out` has a row for each task, for `merge`.
    Tasks are laid out for whole contexts. With a WINDOW, a tile starts later, and a token's parts divide its window
    as they would its context. Neither loads a slot before the window, nor that slot's entry in the block table.
    """
    task = tasks + tl.program_id(0) * 6
    skipped = tl.program_id(2) * (QUERIES // GROUP)  # The grid's last axis shares out a tile that is too long for one.
    length = tl.minimum(tl.load(task + 1) - skipped, QUERIES // GROUP)
    if length <= 0:
        return
    row, position, table = tl.load(task) + skipped, tl.load(task + 2) + skipped, tl.load(task + 3)
    start, stop = tl.load(task + 4), tl.minimum(tl.load(task + 5), position + length)

    kv_head = tl.program_id(1)
    token = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    if WINDOW is not None:
        if log_totals is None:
            start = tl.maximum(0, position + 1 - WINDOW)
        else:
            start, stop = _in_window(start, position + 1, WINDOW, KEYS), _in_window(stop, position + 1, WINDOW, KEYS)
            if start == stop:
                tl.store(log_totals + tl.program_id(0).to(tl.int64) * HEADS + head, float("-inf"), token < length)
                return
    last = tl.minimum(position + token, stop - 1)[:, None]  # Of the keys that each query sees.
    dims = tl.arange(0, PAD)[None, :]
    asking = (token < length)[:, None] & (dims < DIM)
    own = (row + token).to(tl.int64) * HEADS + head
    query = tl.load(queries + own[:, None] * DIM + dims, asking, 0.0)

    plane = kv_head.to(tl.int64) * slot_count
    best = tl.full([QUERIES], _FLOOR, tl.float32)
    total = tl.full([QUERIES], 0.0, tl.float32)
    if sinks is not None:
        # A sink counts once, so of a token's parts only the last has it.
        best = tl.where(stop > position, tl.load(sinks + head) * _LOG2_E, best)
        total = tl.where(stop > position, 1.0, total)
    mixed = tl.full([QUERIES, PAD], 0.0, tl.float32)
    for first in range(start, stop, KEYS):
        index = first + tl.arange(0, KEYS)
        block = tl.load(blocks + table + index // BLOCK_SIZE, index < stop, 0).to(tl.int64)
        slots = plane + block * BLOCK_SIZE + index % BLOCK_SIZE
        # Slots past the end may hold NaN, which a weight of 0 would not cancel, so they are never loaded.
        key, key_scales = load_rows(keys, slots, index < stop, dims, DIM, KV_DTYPE)
        value, value_scales = load_rows(values, slots, index < stop, dims, DIM, KV_DTYPE)
        scores = tl.dot(query, tl.trans(key.to(query.dtype)), input_precision="ieee") * key_scales
        if CAP is None:
            scores *= SCALE * _LOG2_E
        else:  # tanh(x) is 2 sigmoid(2 x) - 1.
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / CAP)) - 1) * (CAP * _LOG2_E)
        seen = index[None, :] <= last
        if WINDOW is not None:
            seen &= index[None, :] > last - WINDOW
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        fade = tl.exp2(best - higher)
        total = total * fade + tl.sum(weights, 1)
        weights = (weights * value_scales).to(query.dtype)
        mixed = tl.dot(weights, value.to(query.dtype), mixed * fade[:, None], input_precision="ieee")
        best = higher

    if log_totals is not None:
        own = tl.program_id(0).to(tl.int64) * HEADS + head
        tl.store(log_totals + own, best + tl.log2(total), token < length)
    tl.store(out + own[:, None] * DIM + dims, mixed / total[:, None], asking)


@triton.jit
def _in_window(edge, context, WINDOW: tl.constexpr, KEYS: tl.constexpr):
    """Move an edge between two parts of a context to the like place in its window, at a whole number of rounds."""
    seen = tl.minimum(context, WINDOW)
    scaled = (edge.to(tl.int64) * seen // context).to(tl.int32)
    return context - seen + tl.minimum(seen, (scaled + KEYS - 1) // KEYS * KEYS)


@triton.jit
def merge(
    out, parts, log_totals, merges, HEADS: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, PAD: tl.constexpr
):
    """Average the parts of one head of one token, each by the total weight of its keys. An empty part has no row."""
    entry = merges + tl.program_id(0) * 3
    row, start, stop = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if start == stop:
        return
    head = tl.program_id(1)
    dims = tl.arange(0, PAD)
    best = tl.full([], _FLOOR, tl.float32)
    totals = tl.full([PARTS], 0.0, tl.float32)
    mixed = tl.full([PARTS, PAD], 0.0, tl.float32)
    for first in range(start, stop, PARTS):
        index = first + tl.arange(0, PARTS)
        own = index.to(tl.int64) * HEADS + head
        logs = tl.load(log_totals + own, index < stop, float("-inf"))
        written = (logs != float("-inf"))[:, None] & (dims < DIM)[None, :]
        part = tl.load(parts + own[:, None] * DIM + dims[None, :], written, 0.0)
        higher = tl.maximum(best, tl.max(logs, 0))
        weights = tl.exp2(logs - higher)
        fade = tl.exp2(best - higher)
        totals = totals * fade + weights
        mixed = mixed * fade + part * weights[:, None]
        best = higher
    tl.store(out + (row.to(tl.int64) * HEADS + head) * DIM + dims, tl.sum(mixed, 0) / tl.sum(totals, 0), dims < DIM)
