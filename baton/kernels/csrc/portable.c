/* Four lanes, which every 64-bit processor has: SSE2 on x86, NEON on Arm. */
#define LANES 4
#define TILE_ROWS 5
#define TARGET

#include "attention.h"
#include "lora.h"
#include "mixture.h"
#include "recurrence.h"

static bool runnable(void) { return true; }

const Variant portable_variant = {"portable", LANES, runnable, KERNELS};
