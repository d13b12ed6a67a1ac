/* Projections in 16-bit integers, on quantised weights that are decoded to the items of integer_matmul.h. */
#pragma once

#include "codes.h"
#include "integer_matmul.h"

/* The high byte of each FP4 code's fraction. */
static const int8_t __attribute__((vector_size(16))) FP4_ITEMS = {0, 8,  16,  24,  32,  48,  64,  96,
                                                                  0, -8, -16, -24, -32, -48, -64, -96};

/* A group's scales and offsets, for each of the panel's vectors. */
typedef struct {
    Items scales[2], offsets[2];
} Head;

INLINE Head read_head(const Projection *w, const char *group) {
    Words scales = (Words)load(group), offsets = w->has_offsets ? (Words)load(group + VECTOR) : (Words){0};
#define BOTH_HALVES(words) {(Items)(words << 16 | (words & 0xffff)), (Items)(words >> 16 | (words & 0xffff0000))}
    return (Head){BOTH_HALVES(scales), BOTH_HALVES(offsets)};
}

INLINE Ints decode_items(const char *chunk, int j, const Head *head, int levels, int bits) {
    Halves codes = operand(chunk, j, bits), fractions = codes;
    if (levels == FP4) fractions = (Halves)LOOK_UP(codes >> 4, FP4_ITEMS);
    if (levels == FP8) {
        Words first = (Words)(fraction(codes, 0, FP8) * 32768 + ROUNDER);
        fractions = (Halves)((first & 0xffff) | (Words)(fraction(codes, 1, FP8) * 32768 + ROUNDER) << 16);
    }
    return (Ints)((Halves)SCALE_ITEMS(fractions, head->scales[j % 2]) + (Halves)head->offsets[j % 2]);
}

/* As much as a chunk and a head. */
INLINE void fetch_ahead(const char *chunk, int bits) {
    for (int line = 0; line < (bits + 2) * VECTOR; line += 64) __builtin_prefetch(chunk + NEAR_BYTES + line, 0, 0);
}

INLINE void decode_pairs(Pair *out, const Projection *w, const char *at, long inputs, int levels, int bits) {
    for (long done = 0; done < inputs; done += w->group) {
        Head head = read_head(w, at);
        at += head_bytes(w);
        for (long k = 0; k < w->group; k += CHUNK, at += bits * VECTOR, out += CHUNK * LANES) {
            fetch_ahead(at, bits);
            FOR_OPERANDS(j) store((float *)out + j * LANES, (Floats)decode_items(at, j, &head, levels, bits));
        }
    }
}

/* Write [pair, PANEL]. */
KERNEL void decode_section(Pair *out, const Projection *w, const char *at, long inputs) {
    WITH_FORM(w, decode_pairs, out, w, at, inputs);
}

/* A few rows read each weight once, so none is stored. The sums are exact, and so equal those of a larger batch.
 * `sums` is [vector, height]. A lone row has two sums for each vector, so as not to wait on their latency. */
INLINE void multiply_rows(Ints *sums, const Pair *a, int height, const Projection *w, const char *at, long inputs,
                          int levels, int bits) {
    Ints partial[2][FEW_ROWS] = {{{0}}};
    for (long done = 0; done < inputs; done += w->group) {
        Head head = read_head(w, at);
        at += head_bytes(w);
        for (long k = 0; k < w->group; k += CHUNK, at += bits * VECTOR, a += CHUNK / 2) {
            fetch_ahead(at, bits);
            FOR_OPERANDS(j) {
                Ints items = decode_items(at, j, &head, levels, bits);
                UNROLLED for (int i = 0; i < height; i++) {
                    Ints pair = a[i * SECTION_PAIRS + j / 2] - (Ints){0};
                    ADD_PRODUCTS(partial[j % 2][height == 1 ? j / 2 % 2 : i], pair, items);
                }
            }
        }
    }
    UNROLLED for (int i = 0; i < 2 * height; i++)
        sums[i] = height == 1 ? partial[i][0] + partial[i][1] : partial[i / height][i % height];
}

/* Rows past the last are computed too, from whatever `run_integers` has there, and then dropped. */
INLINE void coded_rows(const IntegerPlan *plan, long index, int height) {
    const Matmul *m = &plan->m;
    Share share = take_share(&plan->shares, index);
    for (long panel = share.first_panel; panel < share.last_panel; panel++)
        for (long s = 0; s < section_count(m); s++) {
            IntegerProduct product = section_product(plan, share, s, panel, plan->pairs);
            Ints sums[2 * FEW_ROWS];
            WITH_FORM(&m->w, multiply_rows, sums, product.a, height, &m->w, group_at(&m->w, panel, s * m->w.section),
                      section_depth(m, s));
            for (long i = 0; i < m->rows; i++)
                finish_tile(&product, i, 1, product.depth, sums + i, sums + height + i, NULL);
        }
}

KERNEL void coded_row(const void *plan, long index, float *scratch) { coded_rows(plan, index, 1); }
KERNEL void coded_few_rows(const void *plan, long index, float *scratch) { coded_rows(plan, index, FEW_ROWS); }

KERNEL void coded_block(const void *job, long index, float *scratch) {
    const IntegerPlan *plan = job;
    const Matmul *m = &plan->m;
    Share share = take_share(&plan->shares, index);
    long step = ahead_step(ceil_div(2 * group_bytes(&m->w), m->w.group), share.rows);
    for (long s = 0; s < section_count(m); s++)
        for (long panel = share.first_panel; panel < share.last_panel; panel++) {
            decode_section((Pair *)scratch, &m->w, group_at(&m->w, panel, s * m->w.section), section_depth(m, s));
            IntegerProduct product = section_product(plan, share, s, panel, (Pair *)scratch);
            product.ahead = group_at(&m->w, panel + 1, s * m->w.section), product.ahead_step = step;
            multiply_section(plan, share, s, product);
        }
}

KERNEL bool coded_integer_matmul(const Matmul *m, int threads) {
    return run_integers(m, m->rows == 1 ? coded_row : m->rows <= FEW_ROWS ? coded_few_rows : coded_block,
                        SECTION_PAIRS * PANEL, threads);
}

/* Give a section of a panel its units, as `quantise_addends` would, and its groups their heads. */
KERNEL void pack_heads(const PackCodes *job, long panel, long first, float *scratch) {
    const Projection *w = job->projection;
    long stop = lesser(first + w->section, w->coded_depth);
    float *units = w->units + first / w->section * w->columns + panel * PANEL, squares[PANEL] = {0}, most[PANEL] = {0};
    for (long k = first, at; at = k / w->group * w->columns + panel * PANEL, k < stop; k += w->group) {
        decode_floats(scratch, w, group_at(w, panel, k), job->scales + at, job->offsets + at);
        for (long half = 0; half < PANEL; half += LANES) {
            Floats scale = load(job->scales + at + half), offset = load(job->offsets + at + half), sum = {0};
            /* Neither is added to an input, so each may be twice as large as a weight. */
            Floats largest = maximum(maximum(scale, -scale), maximum(offset, -offset)) / 2;
            for (float *value = scratch + half; value < scratch + w->group * PANEL; value += PANEL)
                sum += load(value) * load(value), largest = maximum(largest, maximum(load(value), -load(value)));
            store(squares + half, load(squares + half) + sum);
            store(most + half, maximum(load(most + half), largest));
        }
    }
    for (int i = 0; i < PANEL; i++) units[i] = fmaxf(sqrtf(squares[i] + LEAST_SQUARES), 2 * most[i]) / INTEGER_LENGTH;
    for (long k = first, at; at = k / w->group * w->columns + panel * PANEL, k < stop; k += w->group)
        for (int i = 0; i < PANEL; i++) {
            uint16_t *head = (uint16_t *)group_at(w, panel, k) + i % LANES * 2 + i / LANES;
            head[0] = rounded(job->scales[at + i] / units[i]);
            if (w->has_offsets) head[PANEL] = rounded(job->offsets[at + i] / units[i]);
        }
}
