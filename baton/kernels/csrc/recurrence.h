/* Gated DeltaNet, and the sigmoid gates of its families.
 *
 * Prompts and outputs alike go token by token, over a panel of the state that stays in the L1 cache. That takes four
 * operations for each value of the state, where the chunked form takes three and then its triangular system. And no
 * result depends on where a step begins or ends.
 */
#pragma once

#include "product.h"
#include "rowwise.h"

#define RUN_TOKENS 64 /* Their convolved inputs stay in the L2 cache while each panel goes over them. */

/* One key head of one span. Its channels are a query, a key, and the values of its group of value heads. */
typedef struct {
    const Recurrence *r;
    StateSpan span;
    long head, channels, padded; /* The last is `value_dim` in whole panels. */
    float *matrices, *history;   /* In the slot that the span writes. */
} KeyHead;

/* Some channels that are neighbours in a row of the input. */
typedef struct {
    long column, channel, width;
} Channels;

INLINE long convolved_width(const Recurrence *r) { return r->key_heads * (2 * r->key_dim + r->group * r->value_dim); }
INLINE long input_width(const Recurrence *r) { return convolved_width(r) + r->key_heads * r->group * r->value_dim; }

/* Parts 0, 1 and 2 are the query, the key and the values. */
INLINE Channels channels_of(const KeyHead *h, int part) {
    long dim = h->r->key_dim, width = part < 2 ? dim : h->r->group * h->r->value_dim;
    return (Channels){part * h->r->key_heads * dim + h->head * width, part * dim, width};
}

/* Tokens count from the span's first, and those before it are in the history. */
INLINE const float *input_at(const KeyHead *h, Channels c, long token) {
    if (token < 0) return h->history + (h->r->tap_count - 1 + token) * h->channels + c.channel;
    return h->r->x + (h->span.row + token) * input_width(h->r) + c.column;
}

/* A head's part of a row lies far from its part of the next, where the processor does not look ahead. */
INLINE void prefetch(const float *from, long count) {
    for (long i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}

KERNEL void convolve(const KeyHead *h, long token, float *mixed) {
    long count = h->r->tap_count, stride = convolved_width(h->r);
    for (int part = 0; part < 3; part++) {
        Channels c = channels_of(h, part);
        const float *inputs[count], *taps = h->r->taps + c.column;
        float *out = mixed + c.channel;
        for (long tap = 0; tap < count; tap++) inputs[tap] = input_at(h, c, token + 1 - count + tap);
        if (token + 4 < h->span.count) prefetch(input_at(h, c, token + 4), c.width);
        long i = 0;
        for (; i + LANES <= c.width; i += LANES) {
            Floats sum = {0};
            for (long tap = 0; tap < count; tap++) sum += load(inputs[tap] + i) * load(taps + tap * stride + i);
            store(out + i, sum * sigmoid(sum));
        }
        for (; i < c.width; i++) {
            float sum = 0;
            for (long tap = 0; tap < count; tap++) sum += inputs[tap][i] * taps[tap * stride + i];
            out[i] = sum * sigmoid(splat(sum))[0];
        }
        if (part == 2) return;
        float scale = 1 / sqrtf((sum_squares(out, c.width) + 1e-6f) * (part ? 1 : c.width));
        for (i = 0; i < c.width; i++) out[i] *= scale;
    }
}

/* What the state recalls for a key. It goes row by row, since a decode's state comes from memory. */
KERNEL void recall(float *restrict recalled, const float *restrict matrix, const float *key, long rows, long width) {
    memset(recalled, 0, width * sizeof(float));
    for (long i = 0; i < rows; i++, matrix += width) {
        long j = 0;
        for (; j + LANES <= width; j += LANES) store(recalled + j, load(recalled + j) + key[i] * load(matrix + j));
        for (; j < width; j++) recalled[j] += key[i] * matrix[j];
    }
}

/* A run of tokens, for one value head. */
typedef struct {
    long count;
    const float *mixed, *values; /* A row of the first is `channels` long, and holds a row of the second. */
    float decays[RUN_TOKENS], strengths[RUN_TOKENS];
} Run;

/* A token's one pass updates a panel, answers the query, and recalls for the next key, in the order of `recall`. */
KERNEL __attribute__((noinline)) void update_panel(const KeyHead *h, const Run *run, long column, float *panel,
                                                   long stride, const float *recalled, float *answers) {
    long dim = h->r->key_dim, channels = h->channels;
    Floats low = load(recalled + column), high = load(recalled + column + LANES);
    for (long t = 0; t < run->count; t++) {
        const float *query = run->mixed + t * channels, *key = query + dim;
        const float *next = t + 1 < run->count ? key + channels : key, *value = run->values + t * channels + column;
        float decay = run->decays[t], *row = panel;
        Floats change_low = (load(value) - low * decay) * run->strengths[t];
        Floats change_high = (load(value + LANES) - high * decay) * run->strengths[t];
        Floats answer_low = {0}, answer_high = {0};
        low = high = splat(0);
        for (long i = 0; i < dim; i++, row += stride) {
            Floats new_low = load(row) * decay + key[i] * change_low;
            Floats new_high = load(row + LANES) * decay + key[i] * change_high;
            answer_low += query[i] * new_low, answer_high += query[i] * new_high;
            low += next[i] * new_low, high += next[i] * new_high;
            store(row, new_low), store(row + LANES, new_high);
        }
        store(answers + t * h->padded + column, answer_low);
        store(answers + t * h->padded + column + LANES, answer_high);
    }
}

/* out = x * sigmoid(gates), and times the gates too if `is_silu`. */
INLINE void gate_row(float *out, const float *x, const float *gates, long width, bool is_silu) {
    long i = 0;
    for (; i + LANES <= width; i += LANES)
        store(out + i, load(x + i) * sigmoid(load(gates + i)) * (is_silu ? load(gates + i) : splat(1)));
    for (; i < width; i++) out[i] = x[i] * sigmoid(splat(gates[i]))[0] * (is_silu ? gates[i] : 1);
}

KERNEL void run_value_head(const KeyHead *h, long member, long row, long count, const float *mixed, float *scratch) {
    const Recurrence *r = h->r;
    long rows = r->key_dim, width = r->value_dim, heads = r->key_heads * r->group, head = h->head * r->group + member;
    float *matrix = h->matrices + member * rows * width;
    float *panel = scratch, *recalled = panel + rows * PANEL, *answers = recalled + h->padded;
    Run run = {count, mixed, mixed + 2 * rows + member * width};
    for (long t = 0; t < count; t++) {
        const float *gates = r->gates + (row + t) * 2 * heads + head;
        float time = gates[heads] + r->biases[head];
        run.decays[t] = exp_negative(splat(-r->rates[head] * (time > 20 ? time : log1pf(expf(time)))))[0];
        run.strengths[t] = sigmoid(splat(gates[0]))[0];
        prefetch(r->x + (row + t) * input_width(r) + convolved_width(r) + head * width, width);
        prefetch(r->out + ((row + t) * heads + head) * width, width);
    }
    recall(recalled, matrix, mixed + rows, rows, width);
    for (long column = 0; column < width; column += PANEL) {
        long bytes = lesser(PANEL, width - column) * sizeof(float);
        if (count == 1 && column + PANEL <= width) {
            update_panel(h, &run, column, matrix + column, width, recalled, answers);
            continue;
        }
        /* In place, a panel's rows would crowd into a few of the cache's sets. Lanes past the width are never used. */
        for (long i = 0; i < rows; i++) memcpy(panel + i * PANEL, matrix + i * width + column, bytes);
        update_panel(h, &run, column, panel, PANEL, recalled, answers);
        for (long i = 0; i < rows; i++) memcpy(matrix + i * width + column, panel + i * PANEL, bytes);
    }
    for (long t = 0; t < count; t++) {
        float *out = r->out + ((row + t) * heads + head) * width;
        normalise(out, answers + t * h->padded, r->norm, width, r->eps);
        gate_row(out, out, r->x + (row + t) * input_width(r) + convolved_width(r) + head * width, width, true);
    }
}

INLINE long padded_width(const Recurrence *r) { return ceil_div(r->value_dim, PANEL) * PANEL; }
INLINE long value_head_scratch(const Recurrence *r) { return r->key_dim * PANEL + (1 + RUN_TOKENS) * padded_width(r); }

KERNEL void run_key_head(const void *job, long index, float *scratch) {
    const Recurrence *r = job;
    long channels = convolved_width(r) / r->key_heads;
    KeyHead h = {r, r->spans[index / r->key_heads], index % r->key_heads, channels, padded_width(r)};
    if (!h.span.count) return;
    long kept = r->tap_count - 1, matrices = r->group * r->key_dim * r->value_dim, floats = matrices + kept * channels;
    float *first_slot = r->states + h.head * floats, *mixed = scratch + value_head_scratch(r);
    h.matrices = first_slot + h.span.target * r->slot_floats;
    h.history = h.matrices + matrices;
    if (h.span.source < 0) memset(h.matrices, 0, floats * sizeof(float));
    else if (h.span.source != h.span.target)
        memcpy(h.matrices, first_slot + h.span.source * r->slot_floats, floats * sizeof(float));
    for (long done = 0; done < h.span.count; done += RUN_TOKENS) {
        long count = lesser(RUN_TOKENS, h.span.count - done);
        for (long t = 0; t < count; t++) convolve(&h, done + t, mixed + t * h.channels);
        for (long member = 0; member < r->group; member++)
            run_value_head(&h, member, h.span.row + done, count, mixed, scratch);
    }
    /* Oldest first, so that no row of the history is overwritten before it has moved up. */
    for (long age = 0; age < kept; age++)
        for (int part = 0; part < 3; part++) {
            Channels c = channels_of(&h, part);
            const float *input = input_at(&h, c, h.span.count - kept + age);
            memcpy(h.history + age * h.channels + c.channel, input, c.width * sizeof(float));
        }
}

KERNEL bool recurrence(const Recurrence *r, int threads) {
    long scratch = value_head_scratch(r) + RUN_TOKENS * convolved_width(r) / r->key_heads + PANEL;
    return run_tasks(run_key_head, r, r->span_count * r->key_heads, scratch, threads);
}

KERNEL void gate_rows(const void *job, long index, float *scratch) {
    Gate g = *(const Gate *)job;
    FOR_TASK_ROWS(row, index, g.rows) {
        float *out = g.out + row * g.width;
        const float *x = g.x + row * g.width;
        if (g.gate_width == g.width) gate_row(out, x, g.gates + row * g.width, g.width, false);
        else {
            float share = sigmoid(splat(g.gates[row]))[0];
            for (long i = 0; i < g.width; i++) out[i] = x[i] * share;
        }
    }
}

KERNEL bool gate(const Gate *g, int threads) { return run_rows(gate_rows, g, g->rows, threads); }
