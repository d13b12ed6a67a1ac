/* One layer's attention, as a task for each span and KV head. */
#pragma once

#include <stdlib.h>

#include "decode.h"
#include "prefill.h"
#include "rowwise.h"

#ifdef ADD_PRODUCTS
#include "integer_prefill.h"
#else
#define attend_prefill_in_integers attend_prefill
#endif

INLINE void rotate(const Attention *a, long row, float *head, const float *norm_weight, float scale) {
    if (norm_weight) normalise(head, head, norm_weight, a->head_dim, a->eps);
    long half = a->head_dim / 2;
    const float *restrict cos = a->cos + row * a->angles, *restrict sin = a->sin + row * a->angles;
    for (long d = 0; d < half; d++) {
        float x = head[d], y = head[half + d];
        head[d] = (x * cos[d] - y * sin[d]) * scale;
        head[half + d] = (y * cos[d] + x * sin[d]) * scale;
    }
}

INLINE void store_token(const Attention *a, Cursor *cursor, const float *head) {
    void *slot = next_token(cursor);
    BY_FORMAT(a, write_row, slot, head, a->head_dim);
}

/* The value may also be the key, so it is left as it is. */
INLINE void store_normed(const Attention *a, Cursor *cursor, const float *value) {
    float normed[a->head_dim], scale = 1 / sqrtf(sum_squares(value, a->head_dim) / a->head_dim + a->eps);
    for (long d = 0; d < a->head_dim; d++) normed[d] = value[d] * scale;
    store_token(a, cursor, normed);
}

/* The queries also take the softmax's scale here. */
KERNEL __attribute__((noinline)) void rotate_and_store(const void *job, long index, float *scratch) {
    const Attention *a = job;
    const Span *span = a->spans + index / a->kv_heads;
    long kv_head = index % a->kv_heads, group = a->heads / a->kv_heads;
    Cursor keys = seek(a, span, KEYS, kv_head, span->position), values = seek(a, span, VALUES, kv_head, span->position);
    for (long row = span->row; row < span->row + span->count; row++) {
        float scale = a->query_scales ? a->scale * a->query_scales[row] : a->scale;
        for (long head = kv_head * group; head < (kv_head + 1) * group; head++)
            rotate(a, row, qkv_head(a, row, head), a->q_norm, scale);
        if (!a->kv_projections) continue;
        float *key = qkv_head(a, row, a->heads + kv_head);
        const float *value = key + (a->kv_projections - 1) * a->kv_heads * a->head_dim;
        if (a->value_norm) store_normed(a, &values, value);
        else store_token(a, &values, value);
        rotate(a, row, key, a->k_norm, 1);
        store_token(a, &keys, key);
    }
}

KERNEL void attend(const void *job, long index, float *scratch) {
    const Attention *a = job;
    /* Last span first: a prompt's later spans take longest, and threads finish together if the short ones end. */
    const Span *span = a->spans + a->span_count - 1 - index % a->span_count;
    long kv_head = index / a->span_count;
    if (!span->in_prompt) attend_decode(a, span, kv_head, scratch);
    else if (a->bfloat16) attend_prefill_in_integers(a, span, kv_head, scratch);
    else attend_prefill(a, span, kv_head, scratch);
}

typedef struct {
    const Attention *a;
    float *results; /* [span, KV head, part, ...] */
} PartsPlan;

KERNEL void attend_one_part(const void *job, long index, float *scratch) {
    const PartsPlan *plan = job;
    const Attention *a = plan->a;
    /* Spans first, since the rows that verify a draft read the same keys. */
    long span = index % a->span_count, kv_head = index / a->span_count % a->kv_heads;
    float *results = plan->results + (span * a->kv_heads + kv_head) * MOST_PARTS * part_floats(a);
    attend_part(a, a->spans + span, kv_head, index / a->span_count / a->kv_heads, results, scratch);
}

/* For output tokens that are too few to keep the threads busy. */
KERNEL bool attend_in_parts(const Attention *a, long most_parts, long scratch_floats, int threads) {
    long pairs = a->span_count * a->kv_heads, floats = MOST_PARTS * part_floats(a);
    PartsPlan plan = {a, aligned_alloc(64, pairs * floats * sizeof(float))};
    if (!plan.results) return false;
    for (long i = 0; i < pairs; i++) rotate_and_store(a, i, NULL);
    bool done = run_tasks(attend_one_part, &plan, pairs * most_parts, scratch_floats, threads);
    for (long i = 0; done && i < pairs; i++)
        join_parts(a, a->spans + i / a->kv_heads, i % a->kv_heads, plan.results + i * floats);
    free(plan.results);
    return done;
}

KERNEL bool attention(const Attention *a, int threads) {
    long tasks = a->span_count * a->kv_heads, floats = 0, most_parts = 0;
    bool has_prompt = false;
    for (const Span *span = a->spans; span < a->spans + a->span_count; span++) {
        floats = greater(floats, span->in_prompt ? prefill_scratch_floats(a, span) : decode_scratch_floats(a, span));
        most_parts = greater(most_parts, parts_of(a, span).count);
        has_prompt |= span->in_prompt;
    }
    if (!has_prompt && tasks < 4 * (threads + borrow_cores())) return attend_in_parts(a, most_parts, floats, threads);
    /* A span reads what the spans before it store, so all of them store first. */
    return run_tasks(rotate_and_store, a, tasks, 0, threads) && run_tasks(attend, a, tasks, floats, threads);
}
