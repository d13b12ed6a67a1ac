/* A projection, in whichever form its weights lie. */
#pragma once

#include <stdlib.h>

#include "coded.h"
#include "matmul.h"
#include "rowwise.h"
#ifdef ADD_PRODUCTS
#include "integer_matmul.h"
#else
#define integer_matmul(job, threads) false
#endif

typedef struct {
    const Linear *linear;
    const float *padded;
} Trim;

KERNEL void trim_rows(const void *job, long index, float *scratch) {
    const Linear *l = ((const Trim *)job)->linear;
    const Projection *p = l->projection;
    FOR_TASK_ROWS(row, index, l->rows) {
        float *out = l->out + row * p->outputs;
        memmove(out, ((const Trim *)job)->padded + row * p->columns, p->outputs * sizeof(float));
        for (long i = 0; p->bias && i < p->outputs; i++) out[i] += p->bias[i];
    }
}

KERNEL bool linear(const Linear *l, int threads) {
    if (!l->rows) return true;
    const Projection *p = l->projection;
    float *padded = p->columns == p->outputs ? l->out : malloc(l->rows * p->columns * sizeof(float));
    if (!padded) return false;
    Matmul m = {padded, l->x, *p, l->rows};
    bool done = p->bits ? coded_matmul(m, threads) : p->units ? integer_matmul(&m, threads) : matmul(&m, threads);
    if (done && (p->bias || padded != l->out)) done = run_rows(trim_rows, &(Trim){l, padded}, l->rows, threads);
    if (padded != l->out) free(padded);
    return done;
}
