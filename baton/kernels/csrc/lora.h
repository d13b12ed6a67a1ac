/* LoRA. Rows are grouped by adapter, and a task takes one group through one part of a projection.
 *
 * Every tile is whole, with a group's last row repeated as needed. So each row's sums run in one order, by the same
 * instructions, whichever rows are beside it.
 */
#pragma once

#include <stdlib.h>

#include "vector.h"

#define LORA_ROWS 4
#define LORA_RANKS (LANES == 16 ? 4 : 2) /* As many sums as the registers hold. It divides every rank. */
#define LORA_GROUP_ROWS 32

typedef struct {
    long slot, count;
    const long *rows;
} LoraGroup;

typedef struct {
    const Lora *lora;
    const LoraGroup *groups;
} LoraPlan;

INLINE Floats lora_items(const char *items, long index, bool bfloat16) {
    if (!bfloat16) return load((const float *)items + index);
    Words words;
    for (int lane = 0; lane < LANES; lane++) words[lane] = ((const uint16_t *)items)[index + lane];
    return (Floats)(words << 16);
}

INLINE float lora_item(const char *items, long index, bool bfloat16) {
    if (!bfloat16) return ((const float *)items)[index];
    union { uint32_t bits; float value; } item = {(uint32_t)((const uint16_t *)items)[index] << 16};
    return item.value;
}

/* low[rank, LORA_ROWS] = a[rank, inputs] times the rows. */
INLINE void lora_shrink(float *low, const float *const *x, const char *a, long rank, long inputs, bool bfloat16) {
    for (long first = 0; first < rank; first += LORA_RANKS) {
        Floats sums[LORA_RANKS][LORA_ROWS] = {0};
        long k = 0;
        for (; k + LANES <= inputs; k += LANES)
            UNROLLED for (int r = 0; r < LORA_RANKS; r++) {
                long at = (first + r) * inputs + k;
                __builtin_prefetch(a + (at + LORA_RANKS * inputs) * (bfloat16 ? 2 : 4));
                Floats weights = lora_items(a, at, bfloat16);
                UNROLLED for (int i = 0; i < LORA_ROWS; i++) sums[r][i] += weights * load(x[i] + k);
            }
        UNROLLED for (int r = 0; r < LORA_RANKS; r++)
            UNROLLED for (int i = 0; i < LORA_ROWS; i++) low[(first + r) * LORA_ROWS + i] = sum_lanes(sums[r][i]);
        for (; k < inputs; k++)
            for (long r = first; r < first + LORA_RANKS; r++) {
                Quad values = {x[0][k], x[1][k], x[2][k], x[3][k]};
                *(Quad *)(low + r * LORA_ROWS) += values * lora_item(a, r * inputs + k, bfloat16);
            }
    }
}

/* The first `count` rows gain `low` times b[rank, outputs], from column `j` up to `stop`. */
INLINE void lora_expand(float *const *out, long count, const float *low, const char *b, long rank, long outputs, long j,
                        long stop, bool bfloat16) {
    for (; j + 2 * LANES <= stop; j += 2 * LANES) {
        Floats sums[2][LORA_ROWS] = {0};
        for (long r = 0; r < rank; r++) {
            __builtin_prefetch(b + (r * outputs + j + 8 * LANES) * (bfloat16 ? 2 : 4));
            UNROLLED for (int half = 0; half < 2; half++) {
                Floats weights = lora_items(b, r * outputs + j + half * LANES, bfloat16);
                UNROLLED for (int i = 0; i < LORA_ROWS; i++) sums[half][i] += low[r * LORA_ROWS + i] * weights;
            }
        }
        UNROLLED for (int i = 0; i < LORA_ROWS; i++)
            UNROLLED for (int half = 0; half < 2; half++)
                if (i < count) store(out[i] + j + half * LANES, load(out[i] + j + half * LANES) + sums[half][i]);
    }
    for (; j < stop; j++) {
        Quad sums = {0};
        for (long r = 0; r < rank; r++) sums += *(const Quad *)(low + r * LORA_ROWS) * lora_item(b, r * outputs + j, bfloat16);
        for (long i = 0; i < count; i++) out[i][j] += sums[i];
    }
}

INLINE void lora_task(const LoraPlan *plan, long index, float *low, bool bfloat16) {
    const Lora *l = plan->lora;
    LoraGroup group = plan->groups[index / l->parts];
    long part = index % l->parts, place = group.slot * l->parts + part, rank = l->ranks[place];
    long rank_bytes = l->most_rank * (bfloat16 ? 2 : 4);
    const char *a = (const char *)l->a + place * rank_bytes * l->inputs;
    const char *b = (const char *)l->b + group.slot * rank_bytes * l->outputs;
    for (long first = 0; rank && first < group.count; first += LORA_ROWS) {
        const float *x[LORA_ROWS];
        float *out[LORA_ROWS];
        long count = lesser(LORA_ROWS, group.count - first);
        for (long i = 0; i < LORA_ROWS; i++) {
            long row = group.rows[first + lesser(i, count - 1)];
            x[i] = l->x + row * l->inputs, out[i] = l->out + row * l->outputs;
        }
        lora_shrink(low, x, a, rank, l->inputs, bfloat16);
        lora_expand(out, count, low, b, rank, l->outputs, l->edges[part], l->edges[part + 1], bfloat16);
    }
}

KERNEL void lora_bfloat16(const void *plan, long index, float *scratch) { lora_task(plan, index, scratch, true); }
KERNEL void lora_float32(const void *plan, long index, float *scratch) { lora_task(plan, index, scratch, false); }

KERNEL bool add_lora(const Lora *l, int threads) {
    long next[l->slot_count], adapted = 0, groups = 0;
    memset(next, 0, sizeof next);
    for (long row = 0; row < l->rows; row++)
        if (l->slots[row] >= 0) next[l->slots[row]]++, adapted++;
    if (!adapted) return true;
    LoraGroup *list = malloc(adapted * (sizeof(LoraGroup) + sizeof(long)));
    if (!list) return false;
    long *rows = (long *)(list + adapted);
    /* From each slot's count to the place of its first row. */
    for (long slot = 0, first = 0; slot < l->slot_count; slot++) {
        long count = next[slot];
        for (long done = 0; done < count; done += LORA_GROUP_ROWS)
            list[groups++] = (LoraGroup){slot, lesser(LORA_GROUP_ROWS, count - done), rows + first + done};
        next[slot] = first, first += count;
    }
    for (long row = 0; row < l->rows; row++)
        if (l->slots[row] >= 0) rows[next[l->slots[row]]++] = row;
    Task *task = l->bfloat16 ? lora_bfloat16 : lora_float32;
    bool done = run_tasks(task, &(LoraPlan){l, list}, groups * l->parts, l->most_rank * LORA_ROWS, threads);
    free(list);
    return done;
}
