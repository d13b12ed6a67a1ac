/* Quantised weights: how they lie in memory, and how they are decoded.
 *
 * A panel lies group after group. A group is its scales, any offsets, and a chunk for each CHUNK inputs.
 * A chunk is `bits` vectors, which hold CHUNK operands. Operand j has a 16-bit item for inputs j / 2 * 2 and the next,
 * for each output of the panel's vector j % 2. Its codes' top 8 or 4 bits come first, and any further ones after those.
 *
 * A code decodes to a fraction between -1 and 1, and a scale is what 1 is worth. With `units`, scales and offsets are
 * 16-bit multiples of the section's unit, with the panel's two vectors in the halves of one. Otherwise they are floats.
 */
#pragma once

#include "product.h"

#define CHUNK 16
#define VECTOR (4 * LANES)
#define FOR_OPERANDS(j) _Pragma("GCC unroll 16") for (int j = 0; j < CHUNK; j++)

/* Call `action(..., levels, bits)` with those two as constants. */
#define WITH_FORM(w, action, ...)                    \
    ((w)->levels == FP8   ? action(__VA_ARGS__, FP8, 8)  \
     : (w)->levels == FP4 ? action(__VA_ARGS__, FP4, 4)  \
     : (w)->bits == 8     ? action(__VA_ARGS__, WHOLE, 8) \
     : (w)->bits == 6     ? action(__VA_ARGS__, WHOLE, 6) \
     : (w)->bits == 5     ? action(__VA_ARGS__, WHOLE, 5) \
                          : action(__VA_ARGS__, WHOLE, 4))

enum { WHOLE, FP8, FP4 };

typedef uint16_t Halves __attribute__((vector_size(VECTOR)));

INLINE long head_bytes(const Projection *w) { return VECTOR * (w->units ? 1 : 2) * (1 + w->has_offsets); }
INLINE long group_bytes(const Projection *w) { return head_bytes(w) + w->group / CHUNK * w->bits * VECTOR; }

INLINE char *group_at(const Projection *w, long panel, long input) {
    return (char *)w->panels + (panel * w->coded_depth + input) / w->group * group_bytes(w);
}

/* The codes, each in the top bits of its item. Whole ones are in two's complement. */
INLINE Halves operand(const char *chunk, int j, int bits) {
    int most = bits == 8 ? 8 : 4, rest = bits - most, shift = j * rest % 16 - 4;
    Halves top = (Halves)load(chunk + j * most / 16 * VECTOR) << j * most % 16 & (uint16_t)(0xffff << (16 - most));
    if (!rest) return top;
    Halves low = (Halves)load(chunk + (4 + j * rest / 16) * VECTOR);
    return top | ((shift < 0 ? low >> -shift : low << shift) & (uint16_t)(((1 << rest) - 1) << (16 - bits)));
}

/* The inverse, into a chunk of zeros. */
INLINE void put_operand(char *chunk, int j, int bits, Halves codes) {
    int most = bits == 8 ? 8 : 4, rest = bits - most;
    ((Halves *)chunk)[j * most / 16] |= (codes & (uint16_t)(0xffff << (16 - most))) >> j * most % 16;
    if (rest) ((Halves *)chunk)[4 + j * rest / 16] |= codes << 4 >> j * rest % 16;
}

/* Of an operand's first inputs, or its second. */
INLINE Floats fraction(Halves codes, int second, int levels) {
    Words top = second ? (Words)codes & 0xffff0000 : (Words)codes << 16;
    if (levels == WHOLE) return __builtin_convertvector((Ints)top, Floats) * 0x1p-31f;
    int exponent_bits = levels == FP8 ? 4 : 2, exponents = 1 << exponent_bits;
    Floats normal = (Floats)(((top & 0x7fffffff) >> (8 - exponent_bits)) + ((127 - exponents) << 23));
    /* The second is the value of a subnormal code, and is the lesser for those alone. */
    Floats negated = maximum(-normal, 2.0f / (1 << exponents) - 2 * normal);
    return (Floats)((Words)negated ^ (~top & 0x80000000));
}

/* Write [input, PANEL] for one group's chunks. The scales and the offsets, which may be null, are [PANEL]. */
INLINE void decode_group(float *out, const char *chunk, long inputs, const float *scales, const float *offsets,
                         int levels, int bits) {
    for (long k = 0; k < inputs; k += CHUNK, chunk += bits * VECTOR)
        FOR_OPERANDS(j) {
            Halves codes = operand(chunk, j, bits);
            Floats scale = load(scales + j % 2 * LANES), offset = offsets ? load(offsets + j % 2 * LANES) : splat(0);
            for (int second = 0; second < 2; second++)
                store(out + (k + j / 2 * 2 + second) * PANEL + j % 2 * LANES,
                      fraction(codes, second, levels) * scale + offset);
        }
}

KERNEL void decode_floats(float *out, const Projection *w, const char *group, const float *scales,
                          const float *offsets) {
    WITH_FORM(w, decode_group, out, group + head_bytes(w), w->group, scales, offsets);
}

/* For weights without units. */
INLINE void decode_run(float *out, const Projection *w, const char *group, long inputs) {
    for (long k = 0; k < inputs; k += w->group, group += group_bytes(w))
        decode_floats(out + k * PANEL, w, group, (float *)group, w->has_offsets ? (float *)group + PANEL : NULL);
}
