#ifdef __x86_64__

#include <immintrin.h>

#define LANES 16
#define TILE_ROWS 8

/* Tests define this macro, to run the 16-lane code on processors that lack AVX-512. */
#ifdef BATON_AVX512_ON_AVX2
#define FEATURE "avx2"
#define ADD_PRODUCTS(sums, a, b) (sums += ((a) >> 16) * ((b) >> 16) + LOW_HALF(a) * LOW_HALF(b))
#define BY_HALVES(operation, a, b) ({                                    \
    union { Halves whole; __m256i half[2]; } x = {(Halves)(a)}, y = {(Halves)(b)}; \
    for (int i = 0; i < 2; i++) x.half[i] = operation(x.half[i], y.half[i]);       \
    x.whole; })
#define SCALE_ITEMS(a, b) BY_HALVES(_mm256_mulhrs_epi16, a, b)
#define LOOK_UP_HALF(bytes, table) _mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)FP4_ITEMS), bytes)
#define LOOK_UP(bytes, table) BY_HALVES(LOOK_UP_HALF, bytes, bytes)
#define SPARE_ADDERS true
#define LOW_HALF(pairs) ((Ints)((Words)(pairs) << 16) >> 16)
#define TARGET __attribute__((target("avx2,fma")))
#else
#define FEATURE "avx512vnni"
#define ADD_PRODUCTS(sums, a, b) (sums = (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)(a), (__m512i)(b)))
#define SCALE_ITEMS(a, b) _mm512_mulhrs_epi16((__m512i)(a), (__m512i)(b))
#define LOOK_UP(bytes, table) _mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)(bytes))
#define maximum _mm512_max_ps
#define SPARE_ADDERS __builtin_cpu_is("amd")
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vnni,fma")))
#endif

#include "attention.h"
#include "lora.h"
#include "mixture.h"
#include "recurrence.h"

/* Every processor with VNNI has the rest of the target. */
static bool runnable(void) { return __builtin_cpu_supports(FEATURE) && __builtin_cpu_supports("fma"); }

const Variant avx512_variant = {"avx512", LANES, runnable, KERNELS, pack_integers};

#endif
