/* Projections in 16-bit integers. The inputs are cut into sections, each with a unit of its own. */
#pragma once

#include <stdlib.h>

#include "rowwise.h"
#include "shares.h"
#include "winograd.h"

#define BLOCK_ROWS 144 /* A section of this many rows stays in the L2 cache while the weights stream past it. */
#define FEW_ROWS (LANES == 16 ? 5 : 2) /* Their products take no longer than reading the weights. */
#define NEAR_BYTES 4096 /* Weights that only one tile reads are fetched this far ahead, into the L1 cache. */

INLINE long section_count(const Matmul *m) { return ceil_div(m->w.depth, m->w.section); }
INLINE long section_depth(const Matmul *m, long s) { return lesser(m->w.section, m->w.depth - s * m->w.section); }
INLINE long section_pairs(const Matmul *m, long s) { return ceil_div(section_depth(m, s), 2); }

INLINE Pair *weight_panel(const Matmul *m, long section, long panel) {
    return (Pair *)m->w.panels + (section * m->w.columns + panel * PANEL) * (m->w.section / 2);
}

/* Here a row of x holds the weights of one output. */
KERNEL void pack_panel(const void *job, long panel, float *scratch) {
    const Matmul *m = job;
    Pair pairs[SECTION_PAIRS];
    for (long s = 0; s < section_count(m); s++)
        for (long lane = 0; lane < lesser(PANEL, m->rows - panel * PANEL); lane++) {
            long output = panel * PANEL + lane, depth = section_depth(m, s);
            const float *x = m->x + output * m->w.depth + s * m->w.section;
            m->w.units[s * m->w.columns + output] = quantise_addends(pairs, x, depth);
            for (long k = 0; k < ceil_div(depth, 2); k++) weight_panel(m, s, panel)[k * PANEL + lane] = pairs[k];
        }
}

KERNEL bool pack_integers(const Matmul *m, int threads) {
    return run_tasks(pack_panel, m, ceil_div(m->rows, PANEL), 0, threads);
}

typedef struct {
    Matmul m;
    Pair *pairs;  /* [section, row, SECTION_PAIRS]. A constant stride spares the inner loop its registers. */
    float *units; /* [section, row] */
    Pair *terms;  /* [section, row], for Winograd's product, or null for the plain one. */
    Shares shares;
} IntegerPlan;

KERNEL void quantise_rows(const void *job, long index, float *scratch) {
    const IntegerPlan *plan = job;
    const Matmul *m = &plan->m;
    FOR_TASK_ROWS(row, index, m->rows)
        for (long s = 0, at = row; s < section_count(m); s++, at += m->rows) {
            const float *x = m->x + row * m->w.depth + s * m->w.section;
            plan->units[at] = quantise_addends(plan->pairs + at * SECTION_PAIRS, x, section_depth(m, s));
            if (plan->terms) plan->terms[at] = row_term(plan->pairs + at * SECTION_PAIRS, section_pairs(m, s));
        }
}

INLINE IntegerProduct section_product(const IntegerPlan *plan, Share share, long s, long panel, const Pair *weights) {
    const Matmul *m = &plan->m;
    long at = s * m->rows + share.row;
    return (IntegerProduct){
        .c = m->out + share.row * m->w.columns + panel * PANEL, .c_row_stride = m->w.columns,
        .a = plan->pairs + at * SECTION_PAIRS, .a_row_stride = SECTION_PAIRS, .a_depth_stride = 1,
        .a_units = plan->units + at, .b_units = m->w.units + s * m->w.columns + panel * PANEL,
        .b = weights, .depth = section_pairs(m, s), .accumulate = s > 0,
    };
}

INLINE void multiply_section(const IntegerPlan *plan, Share share, long s, IntegerProduct product) {
    bool has_terms = SPARE_ADDERS && plan->terms;
    long done = has_terms ? multiply_whole_tiles(product, plan->terms + s * plan->m.rows + share.row, share.rows) : 0;
    product.ahead += done / TILE_ROWS * product.depth * product.ahead_step;
    multiply_integers(product, done, share.rows);
}

KERNEL void integer_block(const void *job, long index, float *scratch) {
    const IntegerPlan *plan = job;
    const Matmul *m = &plan->m;
    Share share = take_share(&plan->shares, index);
    for (long s = 0; s < section_count(m); s++)
        for (long panel = share.first_panel; panel < share.last_panel; panel++) {
            IntegerProduct product = section_product(plan, share, s, panel, weight_panel(m, s, panel));
            product.ahead = (const char *)weight_panel(m, s, panel + 1);
            product.ahead_step = ahead_step(PANEL * 4, share.rows);
            if (m->rows > TILE_ROWS) {
                multiply_section(plan, share, s, product);
                continue;
            }
            product.ahead = (const char *)product.b + NEAR_BYTES, product.is_read_once = true;
            multiply_integers(product, 0, share.rows);
        }
}

KERNEL bool run_integers(const Matmul *m, Task *block, long scratch_floats, int threads) {
    long sections = section_count(m) * m->rows;
    IntegerPlan plan = {.m = *m, .pairs = malloc((sections + FEW_ROWS) * (SECTION_PAIRS + 2) * sizeof(Pair))};
    if (!plan.pairs) return false;
    plan.units = (float *)(plan.pairs + sections * SECTION_PAIRS);
    /* A few rows wait for memory, and would not repay the columns' terms. */
    if (SPARE_ADDERS && m->rows > TILE_ROWS) plan.terms = plan.pairs + sections * (SECTION_PAIRS + 1);
    plan.shares = divide(m->rows, BLOCK_ROWS, m->w.columns / PANEL, m->w.depth * PANEL, threads);
    bool done = run_rows(quantise_rows, &plan, m->rows, threads) &&
                run_tasks(block, &plan, plan.shares.count, scratch_floats, threads);
    free(plan.pairs);
    return done;
}

KERNEL bool integer_matmul(const Matmul *m, int threads) { return run_integers(m, integer_block, 0, threads); }
