/* The AVX-VNNI product on any processor with AVX2. */
#include <immintrin.h>

static __attribute__((noinline)) __m256i plain_dpbusd(__m256i sums, __m256i a, __m256i b) {
    __v8si r = (__v8si)sums;
    for (int j = 0; j < 32; j++) r[j / 4] += ((__v32qu)a)[j] * ((__v32qs)b)[j];
    return (__m256i)r;
}

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 plain_dpbusd
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpwssd_avx_epi32(sums, a, b) _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))
#define ISA_AVX2
#define DOT_VNNI
#define PART_LANES 8
#define TABLE avx_vnni_dot
#define TABLE_NAME "avx-vnni"
#include "dot_table.h"

extern const dot_table avx512_vnni_dot, portable_dot;

int supported_dots(const dot_table *tables[MAX_TABLES]) {
    tables[0] = &avx512_vnni_dot, tables[1] = &avx_vnni_dot, tables[2] = &portable_dot;
    return 3;
}
