/* Projections: float32 arithmetic on packed float32 or bfloat16 weights. */
#pragma once

#include "product.h"

/* A block of x stays in the L2 cache while the weights stream past it. */
#define BLOCK_FLOATS (48 * 1024)
#define LEAST_BLOCK_DEPTH 768

typedef struct {
    Matmul m;
    long block_rows, block_depth, share_panels, shares;
} MatmulPlan;

INLINE void matmul_block(const MatmulPlan *plan, long index, bool bfloat16) {
    const Matmul *m = &plan->m;
    long row = index / plan->shares * plan->block_rows, rows = lesser(plan->block_rows, m->rows - row);
    long first = index % plan->shares * plan->share_panels;
    long last = lesser(first + plan->share_panels, m->columns / PANEL);
    long line_bytes = PANEL * (bfloat16 ? 2 : 4);
    /* The next panel is fetched evenly over this one's tiles, so that reading and arithmetic overlap. */
    long ahead_step = greater(1, ceil_div(line_bytes, ceil_div(rows, TILE_ROWS)));
    for (long k = 0; k < m->depth; k += plan->block_depth)
        for (long panel = first; panel < last; panel++) {
            const char *weights = (const char *)m->panels + (panel * m->depth + k) * line_bytes;
            Product product = {
                .c = m->out + row * m->columns + panel * PANEL, .c_row_stride = m->columns,
                .a = m->x + row * m->depth + k, .a_row_stride = m->depth, .a_depth_stride = 1,
                .b = weights, .depth = lesser(plan->block_depth, m->depth - k), .accumulate = k > 0,
                .ahead = weights + m->depth * line_bytes, .ahead_step = ahead_step,
            };
            multiply(product, rows, bfloat16);
        }
}

KERNEL void matmul_bfloat16(const void *plan, long index, float *scratch) { matmul_block(plan, index, true); }
KERNEL void matmul_float32(const void *plan, long index, float *scratch) { matmul_block(plan, index, false); }

KERNEL bool matmul(const Matmul *m, int threads) {
    if (!m->rows) return true;
    MatmulPlan plan = {.m = *m};
    plan.block_depth = ceil_div(m->depth, ceil_div(m->depth, greater(LEAST_BLOCK_DEPTH, BLOCK_FLOATS / m->rows)));
    long blocks = ceil_div(m->rows, greater(1, BLOCK_FLOATS / plan.block_depth));
    plan.block_rows = ceil_div(ceil_div(m->rows, blocks), TILE_ROWS) * TILE_ROWS;
    blocks = ceil_div(m->rows, plan.block_rows);
    /* Several tasks a thread, so that one which loses its core for a while does not hold up the rest. */
    long panels = m->columns / PANEL;
    plan.share_panels = ceil_div(panels, threads == 1 ? 1 : ceil_div(4 * threads, blocks));
    plan.shares = ceil_div(panels, plan.share_panels);
    return run_tasks(m->bfloat16 ? matmul_bfloat16 : matmul_float32, &plan, blocks * plan.shares, 0, threads);
}
