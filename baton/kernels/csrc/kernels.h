/* What the Python module and the kernel variants agree on. Activations are float32, with rows in C order. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Weights, which lie in panels as `PackedLinear` describes or, if they have units, as `IntegerLinear` does.
 * If they have `bits`, they are quantised, and lie as codes.h says.
 * Every field has 64 bits, since Python writes them as an array. */
typedef struct {
    const float *bias;               /* [outputs], or null */
    int64_t outputs, columns, depth; /* `columns` is `outputs` in whole panels. */
    void *panels;
    float *units;
    int64_t bfloat16, section; /* `section` is even, and at most MOST_SECTION. */
    int64_t levels, bits, group, has_offsets, coded_depth;
    const int32_t *order; /* [coded_depth], or null. As `Quantised.order`. */
} Projection;

#define MOST_SECTION 768

/* out[rows, outputs] = x[rows, depth] times the weights, plus the bias. */
typedef struct {
    float *out;
    const float *x;
    const Projection *projection;
    long rows;
} Linear;

/* out[rows, columns] = x[rows, depth] times the weights. */
typedef struct {
    float *out;
    const float *x;
    Projection w;
    long rows;
} Matmul;

typedef struct {
    const uint8_t *codes;          /* [outputs, coded_depth] */
    const float *scales, *offsets; /* [groups, columns] */
    const Projection *projection;
} PackCodes;

/* out[rows, depth] = the quantised weights of some outputs. */
typedef struct {
    float *out;
    const int64_t *outputs;
    const Projection *projection;
    long rows;
} LookUp;

/* x = (x + delta) * factor, unless delta is null. Then out = RMSNorm(x), or x if the weight is null. */
typedef struct {
    float *out, *x;
    const float *delta, *weight;
    long rows, width;
    float eps, factor;
} Norm;

/* An RMSNorm over all of a row's queries, and one over all its keys, in two calls. With no `ranks`, it writes their
 * mean squares. Otherwise it takes those, summed over so many ranks, and norms in place. */
typedef struct {
    float *qkv, *squares; /* The second is [rows, 2]. */
    const float *weights[2];
    long rows, widths[2], ranks;
    float eps;
} WideNorm;

/* As `baton.models.Activation`. */
typedef struct {
    float slope, cubic, offset, limit;
} Activation;

/* From x[rows, 2 * width], with the gates first, to out[rows, width]. */
typedef struct {
    float *out;
    const float *x;
    long rows, width;
    Activation activation;
} Activate;

/* From x[rows, hidden] to the same, routed as `baton.models.Routing` says. */
typedef struct {
    float *out;
    const float *x;
    const Projection *router, *gate_up, *down; /* The last two have one for each of the router's outputs. */
    long rows, active;
    int renormalised;
    Activation activation;
    const float *scored; /* What the router reads, of the same shape as x. */
    const float *gains;  /* For each expert, or null. */
} Mixture;

/* out[rows, outputs] gains each row's LoRA of x[rows, inputs]. `LoraBank` describes the four arrays. */
typedef struct {
    float *out;
    const float *x;
    const int32_t *slots; /* For each row, or -1 for none. */
    const void *a, *b;
    const int32_t *ranks, *edges;
    long rows, inputs, outputs, slot_count, parts, most_rank;
    int bfloat16;
} Lora;

/* Consecutive rows that hold consecutive tokens of one sequence, whose block table starts at `blocks[table]`.
 * A span that is not in the prompt has one row. */
typedef struct {
    int64_t row, count, position, table, in_prompt;
} Span;

/* One layer's attention: normalise and rotate q and k in place, store k and v, and attend causally. */
typedef struct {
    float *out;                   /* [rows, heads, head_dim] */
    float *qkv;                   /* [rows, heads + kv_projections * kv_heads, head_dim] */
    void *pages;                  /* [key or value, kv_heads, pool_slots, row], as kv_rows.h says */
    const float *q_norm, *k_norm; /* [head_dim], or null */
    const float *cos, *sin;       /* [rows, angles], of which a head takes the first head_dim / 2 */
    const Span *spans;
    const int64_t *blocks;
    long span_count, heads, kv_heads, head_dim, block_size, pool_slots;
    int bfloat16, eight_bits; /* The model's dtype, and then 1 for a cache of int8, or 2 for one of FP8. */
    float eps;
    const float *query_scales; /* [rows], or null */
    const float *sinks;        /* [heads], or null. A sink is one more score in a head's softmax, with no value. */
    long window;               /* The tokens that a query sees, its own included, or 0 for all. */
    float scale, cap;          /* Scores are scaled, and then become cap * tanh(score / cap), unless that is 0. */
    long angles, kv_projections; /* The second and `value_norm` are as in `AttentionLayer`. */
    int value_norm;
} Attention;

/* As in `baton.engine._batch`. A source below 0 is none, and a span with no rows does nothing. */
typedef struct {
    int64_t row, count, source, target;
} StateSpan;

/* One layer's Gated DeltaNet, as `Recurrence` and `RecurrentLayer` describe it in Python. */
typedef struct {
    float *out;
    const float *x, *gates;
    float *states; /* This layer's part of slot 0. */
    const float *taps, *rates, *biases, *norm;
    const StateSpan *spans;
    long span_count, slot_floats, key_heads, group, key_dim, value_dim, tap_count;
    float eps;
} Recurrence;

/* out[rows, width] = x * sigmoid(gates). A row has a gate for each value, or one for all. */
typedef struct {
    float *out;
    const float *x, *gates;
    long rows, width, gate_width;
} Gate;

/* The kernels for one instruction set. Each returns false if it could not allocate its scratch memory. */
typedef struct {
    const char *name;
    int lanes;
    bool (*runnable)(void);
    bool (*linear)(const Linear *, int threads);
    bool (*pack_codes)(const PackCodes *, int threads);
    bool (*look_up)(const LookUp *, int threads);
    bool (*mixture)(const Mixture *, int threads);
    bool (*norm)(const Norm *, int threads);
    bool (*wide_norm)(const WideNorm *, int threads);
    bool (*activate)(const Activate *, int threads);
    bool (*add_lora)(const Lora *, int threads);
    bool (*attention)(const Attention *, int threads);
    bool (*recurrence)(const Recurrence *, int threads);
    bool (*gate)(const Gate *, int threads);
    /* Null where the instructions have no products of 16-bit pairs. */
    bool (*pack_integers)(const Matmul *, int threads);
} Variant;

#define KERNELS linear, pack_codes, look_up, mixture, norm, wide_norm, activate, add_lora, attention, recurrence, gate

extern const Variant avx512_variant, avx2_variant, portable_variant;

/* Call `task` for each index below `count`. Each thread has its own `scratch_floats`, aligned to a cache line. */
typedef void Task(const void *job, long index, float *scratch);
bool run_tasks(Task *task, const void *job, long count, long scratch_floats, int threads);

/* Take the other nodes' free cores, and return how many the calling thread has. */
int borrow_cores(void);

static inline long lesser(long a, long b) { return a < b ? a : b; }
static inline long greater(long a, long b) { return a > b ? a : b; }
static inline long ceil_div(long a, long b) { return (a + b - 1) / b; }
