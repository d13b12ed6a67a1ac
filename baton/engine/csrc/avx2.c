#ifdef __x86_64__

#define LANES 8
#define TILE_ROWS 6 /* Twelve sums and their operands fill the 16 registers. */
#define TARGET __attribute__((target("avx2,fma")))

#include "attention.h"
#include "matmul.h"

static bool runnable(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

const Variant avx2_variant = {"avx2", LANES, runnable, matmul, norm, swiglu, attention};

#endif
