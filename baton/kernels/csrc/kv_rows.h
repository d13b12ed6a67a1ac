/* One head's key or value in the cache, as baton/engine/_kv_rows.py lays it out. */
#pragma once

#include "vector.h"

typedef enum { KV_FLOAT32, KV_BFLOAT16, KV_INT8, KV_FP8 } KVFormat;

#define LEAST_PEAK 1e-20f
#define LEAST_FP8 0x1p-6f
/* No FP8 item is subnormal or 0. So its bits, moved into those of a 2, make a float32 this many times as large. */
#define FP8_GAIN 256

typedef union {
    float value;
    int32_t bits;
} FloatBits;

INLINE KVFormat format_of(const Attention *a) { return a->eight_bits ? KV_BFLOAT16 + a->eight_bits : a->bfloat16; }

/* Call a function with the cache's format, as a constant, for its last argument. */
#define BY_FORMAT(a, function, ...)                                        \
    (format_of(a) == KV_FP8        ? function(__VA_ARGS__, KV_FP8)         \
     : format_of(a) == KV_INT8     ? function(__VA_ARGS__, KV_INT8)        \
     : format_of(a) == KV_BFLOAT16 ? function(__VA_ARGS__, KV_BFLOAT16)    \
                                   : function(__VA_ARGS__, KV_FLOAT32))

INLINE long row_bytes(long dim, KVFormat format) {
    return format >= KV_INT8 ? ceil_div(dim, 4) * 4 + 4 : dim * (format == KV_BFLOAT16 ? 2 : 4);
}

/* What multiplies the results of the next two functions. */
INLINE float row_unit(const char *row, long dim, KVFormat format) {
    if (format < KV_INT8) return 1;
    float scale = *(const float *)(row + row_bytes(dim, format) - 4);
    return format == KV_FP8 ? scale / FP8_GAIN : scale;
}

#define WIDEN_FP8(extended) (((extended) << 20 & 0x87f00000) | 0x40000000)

INLINE float row_item(const char *row, long d, KVFormat format) {
    if (format < KV_INT8) return read_item(row, d, format == KV_BFLOAT16);
    int32_t item = ((const int8_t *)row)[d];
    return format == KV_INT8 ? item : (FloatBits){.bits = WIDEN_FP8((uint32_t)item)}.value;
}

INLINE Floats row_items(const char *row, long d, KVFormat format) {
    if (format < KV_INT8) return read_items(row, d, format == KV_BFLOAT16);
    /* GCC does not find the one instruction that x86 has for this. */
#if LANES == 16 && !defined(BATON_AVX512_ON_AVX2)
    Ints items = (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(row + d)));
#elif LANES == 8
    Ints items = (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(row + d)));
#else
    Ints items;
    for (int lane = 0; lane < LANES; lane++) items[lane] = ((const int8_t *)row)[d + lane];
#endif
    return format == KV_INT8 ? __builtin_convertvector(items, Floats) : (Floats)WIDEN_FP8((Words)items);
}

INLINE void widen_row(float *restrict head, const char *row, long dim, KVFormat format) {
    float unit = row_unit(row, dim, format);
    long d = 0;
    for (; d + LANES <= dim; d += LANES) store(head + d, row_items(row, d, format) * unit);
    for (; d < dim; d++) head[d] = row_item(row, d, format) * unit;
}

/* Rounds to nearest, ties to even. */
INLINE uint8_t to_fp8(float level) {
    uint32_t bits = (FloatBits){level}.bits, least = (FloatBits){LEAST_FP8}.bits, size = bits & INT32_MAX;
    size = size < least ? least : size;
    return (((size + 0x7ffff + (size >> 20 & 1)) >> 20) - ((127 - 7) << 3)) | (bits >> 24 & 0x80);
}

INLINE void write_row(char *restrict row, const float *head, long dim, KVFormat format) {
    if (format == KV_FLOAT32) memcpy(row, head, dim * sizeof(float));
    if (format == KV_BFLOAT16)
        for (long d = 0; d < dim; d++) ((uint16_t *)row)[d] = to_bfloat16(head[d]);
    if (format < KV_INT8) return;
    /* As an integer NaN is the greatest, so it reaches the scale. */
    int32_t most = (FloatBits){LEAST_PEAK}.bits;
    for (long d = 0; d < dim; d++) {
        int32_t size = (FloatBits){head[d]}.bits & INT32_MAX;
        most = size > most ? size : most;
    }
    float peak = (FloatBits){.bits = most}.value, largest = format == KV_INT8 ? 127 : 448, factor = largest / peak;
    for (long d = 0; d < dim; d++)
        row[d] = format == KV_INT8 ? (FloatBits){head[d] * factor + ROUNDER}.bits : to_fp8(head[d] * factor);
    *(float *)(row + row_bytes(dim, format) - 4) = peak / largest;
}
