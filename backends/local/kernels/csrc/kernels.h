/* The CPU kernels' arguments, and the table of kernels that each instruction set fills in.
 *
 * Every kernel keeps one rule: an output element is one chain of fp32 operations whose order
 * depends on that element alone, never on the rows beside it or on the number of threads.
 * Kernels trust their arguments; module.c checks every shape and index before it calls them.
 */
#ifndef CONTINUUM_KERNELS_H
#define CONTINUUM_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef ptrdiff_t idx;

enum {
    LANES = 16,       /* floats in a logical vector, on every instruction set */
    PAGE_TOKENS = 16, /* one vector holds one dimension of a page's keys */
    GROUP_PANELS = 4, /* a matrix is padded to whole groups of LANES-wide panels */
    GROUP_COLUMNS = GROUP_PANELS * LANES,
    MAX_HEAD_SIZE = 2048,
    KV_BLOCK = 32,    /* dimensions of a Q8_0 key or value that share a step */
    STRIP = 32,       /* columns of recurrent state that stay in L1 together */
};

#ifndef INLINE /* a build for tests is far quicker with plain functions */
#define INLINE static inline __attribute__((always_inline))
#endif

/* formats.h describes the quantised ones. */
typedef enum { FP32, BF16, FP16, Q8_0, Q4_0, Q5_0, MXFP4, Q4_K, Q5_K, Q6_K } dtype;
typedef enum { SILU, SIGMOID, GELU_TANH, CLAMPED_SILU, SOFT_CAP } activation;

static inline idx ceil_div(idx a, idx b) { return (a + b - 1) / b; }
static inline idx round_up(idx a, idx b) { return ceil_div(a, b) * b; }
static inline idx min_idx(idx a, idx b) { return a < b ? a : b; }
static inline idx max_idx(idx a, idx b) { return a > b ? a : b; }
static inline idx item_bytes(dtype type) { return type == FP32 ? 4 : type == Q8_0 ? 1 : 2; }
static inline bool is_quantised(dtype type) { return type >= Q8_0; }

/* Calls function(type, ...) with a quantised type as a constant, so that it is compiled for each. */
#define WITH_TYPE(type, function, ...)               \
    switch (type) {                                  \
    case Q8_0: function(Q8_0, __VA_ARGS__); break;   \
    case Q4_0: function(Q4_0, __VA_ARGS__); break;   \
    case Q5_0: function(Q5_0, __VA_ARGS__); break;   \
    case MXFP4: function(MXFP4, __VA_ARGS__); break; \
    case Q4_K: function(Q4_K, __VA_ARGS__); break;   \
    case Q5_K: function(Q5_K, __VA_ARGS__); break;   \
    default: function(Q6_K, __VA_ARGS__);            \
    }

/* Rows of floats; `stride` floats lie between the starts of two rows. */
typedef struct {
    float *data;
    idx rows, cols, stride;
} rows;

static inline float *row(const rows *m, idx r) { return m->data + r * m->stride; }

/* A weight matrix [outputs][inputs], packed as [panel][input][LANES outputs], or if it is
 * quantised as [panel][run]. */
typedef struct {
    char *data;
    idx outputs, inputs;
    dtype type;
} matrix;

/* bf16 lanes j and j + 8 share a 32-bit word, so that a shift and a mask widen both. */
static inline idx packed_lane(dtype type, idx lane) {
    return type == BF16 ? lane % 8 * 2 + lane / 8 : lane;
}

typedef struct {
    rows x, out;
    rows bias, residual; /* data is NULL where there is none */
    matrix weight;
} linear_args;

typedef struct {
    rows x, weight, out; /* each run of weight.cols columns is normalised by itself */
    float eps;
} norm_args;

/* x * activation(gate), but for two kinds. CLAMPED_SILU is (x + 1) * gate * sigmoid(alpha * gate),
 * with |x| and gate at most `limit`. SOFT_CAP is limit * tanh(x / limit). */
typedef struct {
    rows x, gate, out;
    activation kind;
    float alpha, limit;
} gate_args;

/* One sequence's rows in a batch. Its pages are table[first_page...]. */
typedef struct {
    int32_t first_row, num_rows, first_position, first_page;
} span;

/* A row of `cache` is one layer of a page. For each KV head it holds the keys as
 * [head_size][PAGE_TOKENS], then the values as [PAGE_TOKENS][head_size rounded up to LANES].
 * `kv` is FP32, FP16 or Q8_0, whose fp16 steps follow as [keys, values][block][PAGE_TOKENS]. */
typedef struct {
    rows q, k, v, cos, sin, cache, out; /* k.data is NULL where the pages hold these rows already */
    rows sinks; /* unless data is NULL, a score for each head that takes weight and has no value */
    const span *spans;
    const int32_t *table;
    idx num_spans, head_size, kv_heads;
    idx reach; /* a sliding window: the tokens that a query sees, with its own; 0 for all */
    float scale;
    dtype kv;
} attention_args;

static inline idx head_bytes(dtype kv, idx head_size) {
    const idx steps_bytes = kv == Q8_0 ? 4 * ceil_div(head_size, KV_BLOCK) : 0;
    return PAGE_TOKENS * ((head_size + round_up(head_size, LANES)) * item_bytes(kv) + steps_bytes);
}

typedef struct {
    rows x, out;
    rows weight; /* [taps][channels], the oldest tap first */
    rows state;  /* [taps - 1][channels]: the inputs before x; updated in place */
} conv_args;

typedef struct {
    rows qkv, a, b, a_log, dt_bias, out;
    rows state; /* a row for each value head, [strip][key_size][STRIP]; updated in place */
    idx key_heads, key_size, value_size;
} gdn_args;

/* Each returns false if it could not allocate its scratch memory. */
typedef struct {
    const char *name;
    bool (*linear)(const linear_args *, int threads);
    bool (*rms_norm)(const norm_args *, int threads);
    bool (*gate)(const gate_args *, int threads);
    bool (*attention)(const attention_args *, int threads);
    bool (*causal_conv)(const conv_args *, int threads);
    bool (*gdn)(const gdn_args *, int threads);
} kernel_table;

/* The product with quantised weights. All give the same bits, so they are chosen apart. */
typedef struct {
    const char *name;
    bool (*linear)(const linear_args *, int threads);
} dot_table;

/* Older compilers do not know these instructions. */
#if defined(__x86_64__) && (__clang_major__ >= 13 || __GNUC__ >= 11)
#define BUILDS_AVX_VNNI 1
#endif
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || __clang_major__ >= 16 || __GNUC__ >= 9)
#define BUILDS_SDOT 1
#endif

/* Each fills `tables` with those that this processor can run, the fastest first; returns how many. */
enum { MAX_TABLES = 4 };
int supported_tables(const kernel_table *tables[MAX_TABLES]);
int supported_dots(const dot_table *tables[MAX_TABLES]);

void pack_matrix(const matrix *packed, const char *source, int threads);
/* Gives a quantised row as fp32, and any other in its own type. */
void unpack_row(const matrix *packed, idx output, char *destination);

/* Runs task(context, 0..count-1, worker) on up to `threads` threads; worker < threads. */
enum { MAX_THREADS = 256 };
typedef void (*task_fn)(const void *context, idx index, int worker);
void parallel_for(int threads, idx count, task_fn task, const void *context);

#endif
