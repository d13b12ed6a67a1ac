/* Attention for an output token and one KV head. Memory sets its speed, so each key and value is read once, where it
 * lies, for the whole group of query heads. Lanes run along head_dim. */
#pragma once

#include "pages.h"

#define BUNDLE 4        /* Tokens handled together, which share the loads of a query or of its sums. */
#define TILE_HEADS 3    /* Query heads handled together, which share the loads of a key or a value. */
#define AHEAD_TOKENS 16 /* The processor cannot guess where the next block lies. */

/* A long context is cut into parts, so that one stream can use many cores. The cuts depend only on the position. */
#define PART_TOKENS 512
#define MOST_PARTS 8

typedef struct {
    long first, stop, tokens, count;
} Parts;

INLINE Parts parts_of(const Attention *a, const Span *span) {
    long first = window_start(a, span->position), seen = span->position + 1 - first;
    /* Whole vectors and whole bundles. */
    long tokens = ceil_div(ceil_div(seen, lesser(MOST_PARTS, ceil_div(seen, PART_TOKENS))), LANES) * LANES;
    return (Parts){first, first + seen, tokens, ceil_div(seen, tokens)};
}

/* A part's result is each head's weighted values, then each one's peak score, then each one's total weight. */
INLINE long part_floats(const Attention *a) { return ceil_div(a->heads / a->kv_heads * (a->head_dim + 2), 16) * 16; }

/* The results of the parts, and then one part's scores. */
INLINE long decode_scratch_floats(const Attention *a, const Span *span) {
    return MOST_PARTS * part_floats(a) + a->heads / a->kv_heads * parts_of(a, span).tokens;
}

/* Take the next tokens of the `left` that remain. A short bundle is filled with its first, to be given no weight. */
INLINE void next_bundle(Cursor *cursor, Cursor *ahead, long left, long token_bytes, const char *tokens[BUNDLE]) {
    UNROLLED for (int i = 0; i < BUNDLE; i++) {
        tokens[i] = i == 0 || i < left ? next_token(cursor) : tokens[0];
        if (i + AHEAD_TOKENS >= left) continue;
        const char *later = next_token(ahead);
        for (long byte = 0; byte < token_bytes; byte += 64) __builtin_prefetch(later + byte);
    }
}

/* The sums of the lanes of each of four vectors. */
INLINE Quad sum_each(const Floats vectors[BUNDLE]) {
    Quad a = fold(vectors[0]), b = fold(vectors[1]), c = fold(vectors[2]), d = fold(vectors[3]);
    Quad ab = (Quad){a[0], b[0], a[1], b[1]} + (Quad){a[2], b[2], a[3], b[3]};
    Quad cd = (Quad){c[0], d[0], c[1], d[1]} + (Quad){c[2], d[2], c[3], d[3]};
    return (Quad){ab[0], ab[1], cd[0], cd[1]} + (Quad){ab[2], ab[3], cd[2], cd[3]};
}

INLINE void score_bundle(float *scores, long stride, const float *queries, int heads, const char *keys[BUNDLE],
                         long dim, KVFormat format) {
    Floats products[TILE_HEADS][BUNDLE];
    UNROLLED for (int head = 0; head < heads; head++)
        UNROLLED for (int i = 0; i < BUNDLE; i++) products[head][i] = splat(0);
    long d = 0;
    for (; d + LANES <= dim; d += LANES)
        UNROLLED for (int i = 0; i < BUNDLE; i++) {
            Floats key = row_items(keys[i], d, format);
            UNROLLED for (int head = 0; head < heads; head++) products[head][i] += load(queries + head * dim + d) * key;
        }
    Quad units;
    UNROLLED for (int i = 0; i < BUNDLE; i++) units[i] = row_unit(keys[i], dim, format);
    UNROLLED for (int head = 0; head < heads; head++) {
        Quad sums = sum_each(products[head]) * units;
        memcpy(scores + head * stride, &sums, sizeof sums);
    }
    for (; d < dim; d++)
        for (int head = 0; head < heads; head++)
            for (int i = 0; i < BUNDLE; i++)
                scores[head * stride + i] += queries[head * dim + d] * (row_item(keys[i], d, format) * units[i]);
}

INLINE void blend_bundle(const float *weights, long stride, float *out, int heads, const char *values[BUNDLE],
                         long dim, KVFormat format) {
    Floats spread[TILE_HEADS][BUNDLE];
    UNROLLED for (int head = 0; head < heads; head++)
        UNROLLED for (int i = 0; i < BUNDLE; i++)
            spread[head][i] = splat(weights[head * stride + i]) * row_unit(values[i], dim, format);
    long d = 0;
    for (; d + LANES <= dim; d += LANES) {
        Floats sums[TILE_HEADS];
        for (int head = 0; head < heads; head++) sums[head] = load(out + head * dim + d);
        UNROLLED for (int i = 0; i < BUNDLE; i++) {
            Floats value = row_items(values[i], d, format);
            for (int head = 0; head < heads; head++) sums[head] += spread[head][i] * value;
        }
        for (int head = 0; head < heads; head++) store(out + head * dim + d, sums[head]);
    }
    for (; d < dim; d++)
        for (int head = 0; head < heads; head++)
            for (int i = 0; i < BUNDLE; i++)
                out[head * dim + d] += spread[head][i][0] * row_item(values[i], d, format);
}

/* Turn scores into weights, of which the largest is 1. */
INLINE void weigh_scores(float *scores, long count, long stride, float cap, float *peak, float *total) {
    for (long i = 0; cap && i < stride; i += LANES) store(scores + i, soft_cap(load(scores + i), cap));
    for (long i = count; i < stride; i++) scores[i] = -INFINITY;
    Floats peaks = splat(-INFINITY), totals = {0};
    for (long i = 0; i < stride; i += LANES) peaks = maximum(load(scores + i), peaks);
    float most = peaks[0];
    for (int lane = 1; lane < LANES; lane++) most = peaks[lane] > most ? peaks[lane] : most;
    for (long i = 0; i < stride; i += LANES) {
        store(scores + i, exp_negative(load(scores + i) - most));
        totals += load(scores + i);
    }
    *peak = most, *total = sum_lanes(totals);
}

/* Pass over a part's keys, from `heads` (the queries) to `scores`, or over its values, from `scores` to `heads`. */
INLINE void sweep(const Attention *a, const Span *span, int side, long kv_head, Parts part, float *heads,
                  float *scores, long dim, KVFormat format) {
    long group = a->heads / a->kv_heads, count = part.stop - part.first, stride = part.tokens;
    Cursor cursor = seek(a, span, side, kv_head, part.first);
    Cursor ahead = seek(a, span, side, kv_head, part.first + AHEAD_TOKENS);
    for (long first = 0; first < count; first += BUNDLE) {
        const char *tokens[BUNDLE];
        next_bundle(&cursor, &ahead, count - first, row_bytes(dim, format), tokens);
        for (long head = 0; head < group; head += TILE_HEADS) {
#define OPERANDS(n) scores + head * stride + first, stride, heads + head * dim, n, tokens, dim, format
#define TILE(n) case n: side == KEYS ? score_bundle(OPERANDS(n)) : blend_bundle(OPERANDS(n)); break;
            switch (lesser(TILE_HEADS, group - head)) { TILE(1) TILE(2) TILE(3) }
#undef TILE
#undef OPERANDS
        }
    }
}

INLINE void decode(const Attention *a, const Span *span, long kv_head, Parts part, float *result, float *scores,
                   long dim, KVFormat format) {
    long group = a->heads / a->kv_heads;
    float *peaks = result + group * dim, *totals = peaks + group;
    sweep(a, span, KEYS, kv_head, part, qkv_head(a, span->row, kv_head * group), scores, dim, format);
    for (long head = 0; head < group; head++)
        weigh_scores(scores + head * part.tokens, part.stop - part.first, part.tokens, a->cap, peaks + head,
                     totals + head);
    memset(result, 0, group * dim * sizeof(float));
    sweep(a, span, VALUES, kv_head, part, result, scores, dim, format);
}

/* This and the next are never inlined, so that all their callers get the same bits. */
KERNEL __attribute__((noinline)) void attend_part(const Attention *a, const Span *span, long kv_head, long index,
                                                  float *results, float *scores) {
    Parts part = parts_of(a, span);
    if (index >= part.count) return;
    part.first += index * part.tokens;
    part.stop = lesser(part.stop, part.first + part.tokens);
    float *result = results + index * part_floats(a);
    /* Nearly every model has heads of 64 or 128, and loops this short gain much from a length that is known. */
#define DECODE(dim) BY_FORMAT(a, decode, a, span, kv_head, part, result, scores, dim)
    if (a->head_dim == 64) DECODE(64);
    else if (a->head_dim == 128) DECODE(128);
    else DECODE(a->head_dim);
#undef DECODE
}

KERNEL __attribute__((noinline)) void join_parts(const Attention *a, const Span *span, long kv_head,
                                                 const float *results) {
    long group = a->heads / a->kv_heads, dim = a->head_dim, count = parts_of(a, span).count, step = part_floats(a);
    for (long head = 0; head < group; head++) {
        const float *peaks = results + group * dim + head, *totals = peaks + group;
        float sink = a->sinks ? a->sinks[kv_head * group + head] : -INFINITY, peak = sink, shares[MOST_PARTS];
        for (long i = 0; i < count; i++) peak = peaks[i * step] > peak ? peaks[i * step] : peak;
        float total = exp_negative(splat(sink - peak))[0];
        for (long i = 0; i < count; i++) {
            shares[i] = exp_negative(splat(peaks[i * step] - peak))[0];
            total += shares[i] * totals[i * step];
        }
        float *restrict out = a->out + (span->row * a->heads + kv_head * group + head) * dim;
        memset(out, 0, dim * sizeof(float));
        for (long i = 0; i < count; i++)
            for (long d = 0; d < dim; d++) out[d] += shares[i] / total * results[i * step + head * dim + d];
    }
}

KERNEL void attend_decode(const Attention *a, const Span *span, long kv_head, float *scratch) {
    for (long i = 0; i < MOST_PARTS; i++)
        attend_part(a, span, kv_head, i, scratch, scratch + MOST_PARTS * part_floats(a));
    join_parts(a, span, kv_head, scratch);
}
