/* The queries of a span of a prompt and one KV head, while a running softmax passes over tiles of keys.
 *
 * Lanes hold queries, so nothing is summed across lanes, and any head_dim, group or block size fills the vectors.
 * Query i of a span is head `i % group` of its token `i / group`.
 */
#pragma once

#include <float.h>

#include "pages.h"
#include "product.h"

#define TILE_KEYS 96 /* Even, so that keys pair up. */

/* The state of PANEL queries. Two matrices of [head_dim, PANEL] follow it: the queries, and the weighted values. */
typedef struct {
    float peak[PANEL], total[PANEL], unit[PANEL];
    int32_t position[PANEL];
    float matrices[];
} Queries;

INLINE long queries_floats(const Attention *a) { return sizeof(Queries) / sizeof(float) + 2 * a->head_dim * PANEL; }
INLINE long query_count(const Attention *a, const Span *span) { return span->count * (a->heads / a->kv_heads); }
INLINE Queries *query_panel(const Attention *a, float *states, long i) {
    return (Queries *)(states + i / PANEL * queries_floats(a));
}

/* A tile's scores, keys and values, and then the panels. */
INLINE long prefill_scratch_floats(const Attention *a, const Span *span) {
    return TILE_KEYS * (PANEL + 2 * a->head_dim) + ceil_div(query_count(a, span), PANEL) * queries_floats(a);
}

/* `rough` scores are logarithms to base 2. */
INLINE float log_unit(bool rough) { return rough ? M_LOG2E : 1; }
INLINE Floats weigh(Floats score, bool rough) { return rough ? rough_exp2(score) : exp_negative(score); }

/* Start the state of query i, and return its head. Spare lanes repeat the last query. */
INLINE const float *begin_query(const Attention *a, const Span *span, long kv_head, Queries *q, long i, bool rough) {
    long group = a->heads / a->kv_heads, source = lesser(i, query_count(a, span) - 1);
    long head = kv_head * group + source % group;
    if (i % PANEL == 0) memset(q, 0, queries_floats(a) * sizeof(float));
    q->position[i % PANEL] = span->position + source / group;
    /* Finite, since the first tiles may lie wholly before a query's window. */
    q->peak[i % PANEL] = a->sinks ? a->sinks[head] * log_unit(rough) : -FLT_MAX;
    q->total[i % PANEL] = a->sinks != NULL;
    return qkv_head(a, span->row + source / group, head);
}

/* Tiles start at fixed places, so that a result does not depend on how a prompt is cut into spans. */
INLINE long first_tile(const Attention *a, const Span *span) {
    return window_start(a, span->position) / TILE_KEYS * TILE_KEYS;
}

/* The keys or values of `count` tokens from `first`, with zeros for those that the span does not see. */
INLINE void widen_tile(const Attention *a, const Span *span, int side, long kv_head, long first, long count,
                       float *restrict tile) {
    long dim = a->head_dim, unseen = greater(0, window_start(a, span->position) - first);
    Cursor cursor = seek(a, span, side, kv_head, first + unseen);
    memset(tile, 0, unseen * dim * sizeof(float));
    for (tile += unseen * dim; unseen < count--; tile += dim) {
        const char *token = next_token(&cursor);
        BY_FORMAT(a, widen_row, tile, token, dim);
    }
}

/* Turn the scores of keys `first` onward into weights, and rescale what earlier tiles left to the new peak. */
INLINE void soften_tile(const Attention *a, Queries *q, float *scores, long first, long count, bool rough) {
    long head_dim = a->head_dim;
    for (long i = 0; a->cap && i < count * PANEL; i += LANES)
        store(scores + i, soft_cap(load(scores + i), a->cap * log_unit(rough)));
    for (int half = 0; half < PANEL; half += LANES) {
        float *column = scores + half, *sums = q->matrices + head_dim * PANEL + half;
        Ints positions = (Ints)load(q->position + half);
        for (long key = greater(0, positions[0] + 1 - first); key < count; key++) {
            Ints hidden = positions < (int32_t)(first + key);
            store(column + key * PANEL, choose(hidden, splat(-INFINITY), load(column + key * PANEL)));
        }
        for (long key = 0; key < lesser(count, window_start(a, positions[LANES - 1]) - first); key++) {
            Ints hidden = positions >= (int32_t)(first + key + a->window);
            store(column + key * PANEL, choose(hidden, splat(-INFINITY), load(column + key * PANEL)));
        }
        Floats before = load(q->peak + half), peak = maximum(load(column + (count - 1) * PANEL), before);
        for (long key = 0; key + 1 < count; key += 2)
            peak = maximum(maximum(load(column + key * PANEL), load(column + (key + 1) * PANEL)), peak);
        Floats fade = weigh(before - peak, rough), total = load(q->total + half) * fade;
        for (long key = 0; key < count; key++) {
            Floats weight = weigh(load(column + key * PANEL) - peak, rough);
            store(column + key * PANEL, weight);
            total += weight;
        }
        for (long d = 0; d < head_dim; d++) store(sums + d * PANEL, load(sums + d * PANEL) * fade);
        store(q->peak + half, peak);
        store(q->total + half, total);
    }
}

INLINE void finish_queries(const Attention *a, const Span *span, long kv_head, float *states) {
    long dim = a->head_dim, group = a->heads / a->kv_heads;
    for (long i = 0; i < query_count(a, span); i++) {
        const Queries *q = query_panel(a, states, i);
        float *out = a->out + ((span->row + i / group) * a->heads + kv_head * group + i % group) * dim;
        float scale = 1 / q->total[i % PANEL];
        for (long d = 0; d < dim; d++) out[d] = q->matrices[(dim + d) * PANEL + i % PANEL] * scale;
    }
}
