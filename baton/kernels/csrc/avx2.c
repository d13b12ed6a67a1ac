#ifdef __x86_64__

#include <immintrin.h>

#define LANES 8
#define TILE_ROWS 6 /* Twelve sums and their operands fill the 16 registers. */
#define TARGET __attribute__((target("avx2,fma")))
#define ADD_PRODUCTS(sums, a, b) (sums += (Ints)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)))
#define SCALE_ITEMS(a, b) _mm256_mulhrs_epi16((__m256i)(a), (__m256i)(b))
#define LOOK_UP(bytes, table) _mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)(bytes))
#define maximum _mm256_max_ps
#define SPARE_ADDERS false /* They add up the products. */

#include "attention.h"
#include "lora.h"
#include "mixture.h"
#include "recurrence.h"

static bool runnable(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

const Variant avx2_variant = {"avx2", LANES, runnable, KERNELS, pack_integers};

#endif
