/* Attention for one token and one KV head. Memory sets its speed, so each key and value is read once, where it lies,
 * for the whole group of query heads. Lanes run along head_dim. */
#pragma once

#include "pages.h"

#define BUNDLE 4        /* Tokens handled together, which share the loads of a query or of its sums. */
#define AHEAD_TOKENS 16 /* The processor cannot guess where the next block lies. */

/* Room for a head's scores, in whole vectors and whole bundles. */
INLINE long score_stride(const Span *span) { return ceil_div(span->position + 1, LANES) * LANES; }

INLINE long decode_scratch_floats(const Attention *a, const Span *span) {
    return a->heads / a->kv_heads * score_stride(span);
}

/* Take the next tokens of the `left` that remain. A short bundle is filled with its first, to be given no weight. */
INLINE void next_bundle(Cursor *cursor, Cursor *ahead, long left, const char *tokens[BUNDLE]) {
    for (int i = 0; i < BUNDLE; i++) {
        tokens[i] = i == 0 || i < left ? next_token(cursor) : tokens[0];
        if (i + AHEAD_TOKENS >= left) continue;
        const char *later = next_token(ahead);
        for (long byte = 0; byte < ahead->token_bytes; byte += 64) __builtin_prefetch(later + byte);
    }
}

INLINE Quad score_bundle(const float *query, const char *keys[BUNDLE], long dim, bool bfloat16) {
    Floats products[BUNDLE] = {{0}};
    long d = 0;
    for (; d + LANES <= dim; d += LANES)
        for (int i = 0; i < BUNDLE; i++) products[i] += load(query + d) * read_items(keys[i], d, bfloat16);
    Quad scores = {sum_lanes(products[0]), sum_lanes(products[1]), sum_lanes(products[2]), sum_lanes(products[3])};
    for (; d < dim; d++)
        for (int i = 0; i < BUNDLE; i++) scores[i] += query[d] * read_item(keys[i], d, bfloat16);
    return scores;
}

INLINE void blend_bundle(float *out, Quad weights, const char *values[BUNDLE], long dim, bool bfloat16) {
    long d = 0;
    for (; d + LANES <= dim; d += LANES) {
        Floats sum = load(out + d);
        for (int i = 0; i < BUNDLE; i++) sum += weights[i] * read_items(values[i], d, bfloat16);
        store(out + d, sum);
    }
    for (; d < dim; d++)
        for (int i = 0; i < BUNDLE; i++) out[d] += weights[i] * read_item(values[i], d, bfloat16);
}

INLINE void softmax(float *scores, long count, long stride) {
    for (long i = count; i < stride; i++) scores[i] = -INFINITY;
    Floats peaks = splat(-INFINITY), totals = {0};
    for (long i = 0; i < stride; i += LANES) peaks = maximum(load(scores + i), peaks);
    float peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (long i = 0; i < stride; i += LANES) {
        store(scores + i, exp_negative(load(scores + i) - peak));
        totals += load(scores + i);
    }
    float scale = 1 / sum_lanes(totals);
    for (long i = 0; i < stride; i += LANES) store(scores + i, load(scores + i) * scale);
}

INLINE void attend_decode(const Attention *a, const Span *span, long kv_head, float *scores, bool bfloat16) {
    long dim = a->head_dim, group = a->heads / a->kv_heads, count = span->position + 1, stride = score_stride(span);
    const float *queries = qkv_head(a, span->row, kv_head * group);
    float *out = a->out + (span->row * a->heads + kv_head * group) * dim;
    const char *tokens[BUNDLE];

    Cursor cursor = seek(a, span, KEYS, kv_head, 0), ahead = seek(a, span, KEYS, kv_head, AHEAD_TOKENS);
    for (long first = 0; first < count; first += BUNDLE) {
        next_bundle(&cursor, &ahead, count - first, tokens);
        for (long head = 0; head < group; head++)
            *(Quad *)(scores + head * stride + first) = score_bundle(queries + head * dim, tokens, dim, bfloat16);
    }
    for (long head = 0; head < group; head++) softmax(scores + head * stride, count, stride);

    memset(out, 0, group * dim * sizeof(float));
    cursor = seek(a, span, VALUES, kv_head, 0), ahead = seek(a, span, VALUES, kv_head, AHEAD_TOKENS);
    for (long first = 0; first < count; first += BUNDLE) {
        next_bundle(&cursor, &ahead, count - first, tokens);
        for (long head = 0; head < group; head++)
            blend_bundle(out + head * dim, *(Quad *)(scores + head * stride + first), tokens, dim, bfloat16);
    }
}
