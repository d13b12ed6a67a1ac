/* What is done with quantised weights: packing them, multiplying by them, and reading their rows. */
#pragma once

#include <stdlib.h>

#include "codes.h"
#include "rowwise.h"
#include "shares.h"
#ifdef ADD_PRODUCTS
#include "coded_integers.h"
#else
#define coded_integer_matmul(job, threads) false
#define pack_heads(job, panel, first, scratch) (void)0
#define decode_section(out, w, at, inputs) (void)0
#endif

#define RUN 128 /* Inputs that are decoded at once, and stay in the L1 cache. No group is larger. */

KERNEL void pack_coded_panel(const void *job, long panel, float *scratch) {
    const PackCodes *p = job;
    const Projection *w = p->projection;
    int flip = w->levels == WHOLE ? 0x8000 : 0;
    for (long k = 0; k < w->coded_depth; k += CHUNK) {
        char *chunk = group_at(w, panel, k) + head_bytes(w) + k % w->group / CHUNK * w->bits * VECTOR;
        union { Halves whole; uint16_t items[PANEL]; } operands[CHUNK] = {0};
        for (long i = 0; i < lesser(PANEL, w->outputs - panel * PANEL); i++) {
            const uint8_t *codes = p->codes + (panel * PANEL + i) * w->coded_depth + k;
            for (int n = 0; n < CHUNK; n++) operands[n / 2 * 2 + i / LANES].items[i % LANES * 2 + n % 2] = codes[n];
        }
        memset(chunk, 0, w->bits * VECTOR);
        for (int j = 0; j < CHUNK; j++)
            put_operand(chunk, j, w->bits, operands[j].whole << (int)(16 - w->bits) ^ (uint16_t)flip);
    }
    for (long k = 0; w->units && k < w->coded_depth; k += w->section) pack_heads(p, panel, k, scratch);
    for (long k = 0; !w->units && k < w->coded_depth; k += w->group) {
        float *head = (float *)group_at(w, panel, k);
        long at = k / w->group * w->columns + panel * PANEL;
        memcpy(head, p->scales + at, PANEL * sizeof(float));
        if (w->has_offsets) memcpy(head + PANEL, p->offsets + at, PANEL * sizeof(float));
    }
}

KERNEL bool pack_codes(const PackCodes *p, int threads) {
    return run_tasks(pack_coded_panel, p, p->projection->columns / PANEL, RUN * PANEL, threads);
}

typedef struct {
    const Matmul *m;
    Shares shares;
} CodedPlan;

KERNEL void coded_float_block(const void *job, long index, float *scratch) {
    const Matmul *m = ((const CodedPlan *)job)->m;
    Share share = take_share(&((const CodedPlan *)job)->shares, index);
    long step = ahead_step(ceil_div(group_bytes(&m->w), m->w.group), share.rows);
    for (long panel = share.first_panel; panel < share.last_panel; panel++)
        for (long k = 0; k < m->w.depth; k += RUN) {
            Product product = {
                .c = m->out + share.row * m->w.columns + panel * PANEL, .c_row_stride = m->w.columns,
                .a = m->x + share.row * m->w.depth + k, .a_row_stride = m->w.depth, .a_depth_stride = 1,
                .b = scratch, .depth = lesser(RUN, m->w.depth - k), .accumulate = k > 0,
                .ahead = group_at(&m->w, panel, k + RUN), .ahead_step = step,
            };
            decode_run(scratch, &m->w, group_at(&m->w, panel, k), product.depth);
            multiply(product, share.rows, false);
        }
}

KERNEL bool coded_matmul(Matmul m, int threads) {
    long inputs = m.w.depth, depth = m.w.depth = m.w.coded_depth;
    float *ordered = m.w.order ? malloc(m.rows * depth * sizeof(float)) : NULL;
    if (m.w.order && !ordered) return false;
    for (long row = 0; ordered && row < m.rows; row++)
        for (long k = 0; k < depth; k++)
            ordered[row * depth + k] = m.w.order[k] < inputs ? m.x[row * inputs + m.w.order[k]] : 0;
    if (ordered) m.x = ordered;
    bool done;
    if (m.w.units) {
        done = coded_integer_matmul(&m, threads);
    } else {
        CodedPlan plan = {&m, divide(m.rows, 8 * TILE_ROWS, m.w.columns / PANEL, depth * PANEL, threads)};
        done = run_tasks(coded_float_block, &plan, plan.shares.count, RUN * PANEL, threads);
    }
    free(ordered);
    return done;
}

KERNEL void look_up_row(const void *job, long row, float *scratch) {
    const LookUp *l = job;
    const Projection *w = l->projection;
    long output = l->outputs[row], panel = output / PANEL, lane = output % PANEL;
    for (long first = 0; first < w->coded_depth; first += w->group) {
        const char *group = group_at(w, panel, first);
        w->units ? decode_section((int32_t *)scratch, w, group, w->group) : decode_run(scratch, w, group, w->group);
        float unit = w->units ? w->units[first / w->section * w->columns + output] : 0;
        for (long k = 0; k < w->group; k++) {
            long input = w->order ? w->order[first + k] : first + k;
            if (input >= w->depth) continue;
            const int16_t *pair = (int16_t *)(scratch + k / 2 * PANEL + lane);
            l->out[row * w->depth + input] = w->units ? unit * pair[k % 2] : scratch[k * PANEL + lane];
        }
    }
}

KERNEL bool look_up(const LookUp *l, int threads) { return run_tasks(look_up_row, l, l->rows, RUN * PANEL, threads); }
