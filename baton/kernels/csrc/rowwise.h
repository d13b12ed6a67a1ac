/* Norms and activations. */
#pragma once

#include "vector.h"

#define TASK_ROWS 16
#define FOR_TASK_ROWS(row, index, rows) \
    for (long row = (index) * TASK_ROWS; row < lesser(((index) + 1) * TASK_ROWS, rows); row++)

INLINE bool run_rows(Task *task, const void *job, long rows, int threads) {
    return run_tasks(task, job, ceil_div(rows, TASK_ROWS), 0, threads);
}

INLINE void rescale(float *out, const float *x, const float *weight, long width, float mean_square, float eps) {
    float scale = 1 / sqrtf(mean_square + eps);
    for (long i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

INLINE void normalise(float *out, const float *x, const float *weight, long width, float eps) {
    rescale(out, x, weight, width, sum_squares(x, width) / width, eps);
}

KERNEL void norm_rows(const void *job, long index, float *scratch) {
    const Norm *n = job;
    FOR_TASK_ROWS(row, index, n->rows) {
        float *x = n->x + row * n->width, *out = n->out + row * n->width;
        if (n->delta)
            for (long i = 0; i < n->width; i++) x[i] = (x[i] + n->delta[row * n->width + i]) * n->factor;
        if (n->weight) normalise(out, x, n->weight, n->width, n->eps);
        else memcpy(out, x, n->width * sizeof(float));
    }
}

KERNEL bool norm(const Norm *n, int threads) { return run_rows(norm_rows, n, n->rows, threads); }

KERNEL void wide_norm_rows(const void *job, long index, float *scratch) {
    const WideNorm *n = job;
    FOR_TASK_ROWS(row, index, n->rows) {
        float *x = n->qkv + row * (n->widths[0] + 2 * n->widths[1]), *squares = n->squares + 2 * row;
        for (int side = 0; side < 2; x += n->widths[side++])
            if (n->ranks) rescale(x, x, n->weights[side], n->widths[side], squares[side] / n->ranks, n->eps);
            else squares[side] = sum_squares(x, n->widths[side]) / n->widths[side];
    }
}

KERNEL bool wide_norm(const WideNorm *n, int threads) { return run_rows(wide_norm_rows, n, n->rows, threads); }

INLINE Floats gated(Activation a, Floats gate, Floats up) {
    gate = choose(gate > a.limit, splat(a.limit), gate);
    up = choose(up > a.limit, splat(a.limit), choose(up < -a.limit, splat(-a.limit), up));
    return gate * sigmoid(gate * (a.slope + a.cubic * gate * gate)) * (up + a.offset);
}

KERNEL void activate_rows(const void *job, long index, float *scratch) {
    Activate a = *(const Activate *)job;
    FOR_TASK_ROWS(row, index, a.rows) {
        const float *gate = a.x + 2 * row * a.width, *up = gate + a.width;
        float *out = a.out + row * a.width;
        long i = 0;
        for (; i + LANES <= a.width; i += LANES) store(out + i, gated(a.activation, load(gate + i), load(up + i)));
        for (; i < a.width; i++) out[i] = gated(a.activation, splat(gate[i]), splat(up[i]))[0];
    }
}

KERNEL bool activate(const Activate *a, int threads) { return run_rows(activate_rows, a, a->rows, threads); }
