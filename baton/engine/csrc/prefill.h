/* Attention for a span of several tokens and one KV head, with a running softmax over tiles of keys.
 *
 * Lanes hold queries, so nothing is summed across lanes, and any head_dim, group or block size fills the vectors.
 * Query i of a span is head `i % group` of its token `i / group`.
 */
#pragma once

#include "pages.h"
#include "product.h"

#define TILE_KEYS 96

/* The state of PANEL queries. Two matrices of [head_dim, PANEL] follow it: the queries, and the weighted values. */
typedef struct {
    float peak[PANEL], total[PANEL];
    int32_t position[PANEL];
    float matrices[];
} Queries;

INLINE long queries_floats(const Attention *a) { return sizeof(Queries) / sizeof(float) + 2 * a->head_dim * PANEL; }

INLINE long prefill_scratch_floats(const Attention *a, const Span *span) {
    long panels = ceil_div(span->count * (a->heads / a->kv_heads), PANEL);
    return TILE_KEYS * PANEL + 2 * TILE_KEYS * a->head_dim + panels * queries_floats(a);
}

INLINE void widen_tile(const Attention *a, Cursor *cursor, long count, float *tile) {
    for (long key = 0; key < count; key++, tile += a->head_dim) {
        const char *token = next_token(cursor);
        if (a->bfloat16)
            for (long d = 0; d < a->head_dim; d++) tile[d] = read_item(token, d, true);
        else
            memcpy(tile, token, a->head_dim * sizeof(float));
    }
}

/* Turn the scores of keys `first` onward into weights, and rescale what earlier tiles left to the new peak. */
INLINE void soften_tile(Queries *q, float *scores, long first, long count, long head_dim) {
    for (int half = 0; half < PANEL; half += LANES) {
        float *column = scores + half, *sums = q->matrices + head_dim * PANEL + half;
        Ints positions = (Ints)load(q->position + half);
        for (long key = greater(0, positions[0] + 1 - first); key < count; key++) {
            Ints hidden = positions < (int32_t)(first + key);
            store(column + key * PANEL, choose(hidden, splat(-INFINITY), load(column + key * PANEL)));
        }
        Floats before = load(q->peak + half), peak = before;
        for (long key = 0; key < count; key++) peak = maximum(load(column + key * PANEL), peak);
        Floats fade = exp_negative(before - peak), total = load(q->total + half) * fade;
        for (long key = 0; key < count; key++) {
            Floats weight = exp_negative(load(column + key * PANEL) - peak);
            store(column + key * PANEL, weight);
            total += weight;
        }
        for (long d = 0; d < head_dim; d++) store(sums + d * PANEL, load(sums + d * PANEL) * fade);
        store(q->peak + half, peak);
        store(q->total + half, total);
    }
}

KERNEL void attend_prefill(const Attention *a, const Span *span, long kv_head, float *scratch) {
    long dim = a->head_dim, group = a->heads / a->kv_heads, stop = span->position + span->count;
    long count = span->count * group, panels = ceil_div(count, PANEL), stride = queries_floats(a);
    float *scores = scratch, *keys = scores + TILE_KEYS * PANEL, *values = keys + TILE_KEYS * dim;
    float *states = values + TILE_KEYS * dim;

    memset(states, 0, panels * stride * sizeof(float));
    for (long i = 0; i < panels * PANEL; i++) {
        Queries *q = (Queries *)(states + i / PANEL * stride);
        long source = lesser(i, count - 1), lane = i % PANEL; /* Spare lanes repeat the last query. */
        const float *query = qkv_head(a, span->row + source / group, kv_head * group + source % group);
        for (long d = 0; d < dim; d++) q->matrices[d * PANEL + lane] = query[d];
        q->position[lane] = span->position + source / group;
        q->peak[lane] = -INFINITY;
    }

    Cursor key_cursor = seek(a, span, KEYS, kv_head, 0), value_cursor = seek(a, span, VALUES, kv_head, 0);
    for (long first = 0; first < stop; first += TILE_KEYS) {
        widen_tile(a, &key_cursor, lesser(TILE_KEYS, stop - first), keys);
        widen_tile(a, &value_cursor, lesser(TILE_KEYS, stop - first), values);
        for (long panel = 0; panel < panels; panel++) {
            Queries *q = (Queries *)(states + panel * stride);
            long visible = lesser(TILE_KEYS, q->position[PANEL - 1] + 1 - first);
            if (visible <= 0) continue;
            Product score = {
                .c = scores, .c_row_stride = PANEL, .b = q->matrices, .depth = dim,
                .a = keys, .a_row_stride = dim, .a_depth_stride = 1,
            };
            multiply(score, visible, false);
            soften_tile(q, scores, first, visible, dim);
            Product blend = {
                .c = q->matrices + dim * PANEL, .c_row_stride = PANEL, .b = scores, .depth = visible,
                .a = values, .a_row_stride = 1, .a_depth_stride = dim, .accumulate = true,
            };
            multiply(blend, dim, false);
        }
    }

    for (long i = 0; i < count; i++) {
        const Queries *q = (const Queries *)(states + i / PANEL * stride);
        float *out = a->out + ((span->row + i / group) * a->heads + kv_head * group + i % group) * dim;
        float scale = 1 / q->total[i % PANEL];
        for (long d = 0; d < dim; d++) out[d] = q->matrices[(dim + d) * PANEL + i % PANEL] * scale;
    }
}
