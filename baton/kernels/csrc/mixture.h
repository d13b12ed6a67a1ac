/* A mixture of experts. Rows are grouped by expert, so each expert that is chosen is read once, and no other. */
#pragma once

#include "linear.h"

typedef struct {
    long row;
    float weight;
} Choice;

/* One expert's rows. */
typedef struct {
    const Mixture *m;
    const Choice *choices;
    long count;
    float *rows; /* [count, hidden] */
} Group;

/* Add the row to the lists of its experts. */
INLINE void route(const Mixture *m, long row, const float *scores, Choice *lists, long *counts) {
    long experts = m->router->outputs, chosen[m->active];
    float best[m->active], total = 0;
    for (long k = 0; k < m->active; k++) {
        long top = -1;
        for (long e = 0; e < experts; e++) {
            bool is_taken = counts[e] && lists[e * m->rows + counts[e] - 1].row == row;
            if (!is_taken && (top < 0 || scores[e] > scores[top])) top = e;
        }
        lists[top * m->rows + counts[top]++].row = row;
        chosen[k] = top, best[k] = scores[top];
    }
    for (long i = 0; i < (m->renormalised ? m->active : experts); i++)
        total += expf((m->renormalised ? best : scores)[i] - best[0]);
    for (long k = 0; k < m->active; k++)
        lists[chosen[k] * m->rows + counts[chosen[k]] - 1].weight =
            expf(best[k] - best[0]) / total * (m->gains ? m->gains[chosen[k]] : 1);
}

KERNEL void gather_rows(const void *job, long index, float *scratch) {
    const Group *g = job;
    long hidden = g->m->router->depth;
    FOR_TASK_ROWS(i, index, g->count)
        memcpy(g->rows + i * hidden, g->m->x + g->choices[i].row * hidden, hidden * sizeof(float));
}

KERNEL void add_rows(const void *job, long index, float *scratch) {
    const Group *g = job;
    long hidden = g->m->router->depth;
    FOR_TASK_ROWS(i, index, g->count) {
        float *restrict out = g->m->out + g->choices[i].row * hidden, weight = g->choices[i].weight;
        for (long d = 0; d < hidden; d++) out[d] += weight * g->rows[i * hidden + d];
    }
}

/* A row's experts are added in the order of their numbers, so its result does not depend on the other rows. */
KERNEL bool mixture(const Mixture *m, int threads) {
    if (!m->rows) return true;
    long experts = m->router->outputs, hidden = m->router->depth, width = m->down->depth, counts[experts];
    Choice *lists = malloc(experts * m->rows * sizeof(Choice));
    float *rows = malloc(m->rows * (hidden + 3 * width + experts) * sizeof(float));
    float *wide = rows + m->rows * hidden, *active = wide + m->rows * 2 * width, *scores = active + m->rows * width;
    bool done = lists && rows && linear(&(Linear){scores, m->scored, m->router, m->rows}, threads);
    memset(counts, 0, sizeof counts);
    memset(m->out, 0, m->rows * hidden * sizeof(float));
    for (long row = 0; done && row < m->rows; row++) route(m, row, scores + row * experts, lists, counts);
    for (long e = 0; done && e < experts; e++) {
        Group group = {m, lists + e * m->rows, counts[e], rows};
        done = !group.count ||
               (run_rows(gather_rows, &group, group.count, threads) &&
                linear(&(Linear){wide, rows, m->gate_up + e, group.count}, threads) &&
                activate(&(Activate){active, wide, group.count, width, m->activation}, threads) &&
                linear(&(Linear){rows, active, m->down + e, group.count}, threads) &&
                run_rows(add_rows, &group, group.count, threads));
    }
    free(lists);
    free(rows);
    return done;
}
