#ifdef __x86_64__

#define LANES 16
#define TILE_ROWS 8

/* Tests define this macro, to run the 16-lane code on processors that lack AVX-512. */
#ifdef BATON_AVX512_ON_AVX2
#define FEATURE "avx2"
#else
#define FEATURE "avx512f"
#endif
#define TARGET __attribute__((target(FEATURE ",fma")))

#include "attention.h"
#include "matmul.h"

static bool runnable(void) { return __builtin_cpu_supports(FEATURE) && __builtin_cpu_supports("fma"); }

const Variant avx512_variant = {"avx512", LANES, runnable, matmul, norm, swiglu, attention};

#endif
