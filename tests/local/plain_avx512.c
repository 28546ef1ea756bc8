/* The AVX-512 kernels with their few intrinsics in plain C, so that any processor can run them. */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float floats __attribute__((vector_size(64)));
typedef struct {
    uint16_t halves[16];
} __m256i;

#define LANEWISE_FUNCTION(name, parameters, expression)   \
    static __attribute__((noinline)) floats name parameters { \
        floats r;                                         \
        for (int j = 0; j < 16; j++) r[j] = expression;   \
        return r;                                         \
    }

LANEWISE_FUNCTION(_mm512_fmadd_ps, (floats a, floats b, floats c), fmaf(a[j], b[j], c[j]))
LANEWISE_FUNCTION(_mm512_max_ps, (floats a, floats b), a[j] > b[j] ? a[j] : b[j])
LANEWISE_FUNCTION(_mm512_cvtph_ps, (__m256i h), __builtin_ia32_vcvtph2ps((short __attribute__((vector_size(16)))){h.halves[j]})[0])

static __m256i _mm256_loadu_si256(const __m256i *from) { return *from; }

static floats _mm512_broadcast_i64x4(__m256i half) {
    floats r;
    memcpy(memcpy(&r, &half, 32) + 32, &half, 32);
    return r;
}

#define ISA_AVX512
#define PART_LANES 16
#define TABLE baseline_table
#define TABLE_NAME "avx512"
#include "table.h"

int supported_tables(const kernel_table *tables[MAX_TABLES]) {
    tables[0] = &baseline_table;
    return 1;
}
