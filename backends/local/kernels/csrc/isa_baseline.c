/* The kernels that every processor of the architecture runs, and the choice of better ones. */
#ifdef __aarch64__
#include <arm_neon.h>
#define ISA_NEON
#define TABLE_NAME "neon"
#else
#define TABLE_NAME "portable"
#endif
#define PART_LANES 4
#define TABLE baseline_table
#include "table.h"

extern const kernel_table avx2_table, avx512_table;

int supported_tables(const kernel_table *tables[MAX_TABLES]) {
    int count = 0;
#ifdef __x86_64__
    /* F16C came before AVX2 on every processor. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512f")) tables[count++] = &avx512_table;
        tables[count++] = &avx2_table;
    }
#endif
    tables[count++] = &baseline_table;
    return count;
}
