/* Which kernels this processor can run. */
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const kernel_table baseline_table, avx2_table, avx512_table;
extern const dot_table portable_dot, avx2_dot, avx_vnni_dot, avx512_vnni_dot, sdot_dot;

#ifdef __x86_64__
/* F16C came before AVX2 on every processor. */
static bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
#endif

int supported_tables(const kernel_table *tables[MAX_TABLES]) {
    int count = 0;
#ifdef __x86_64__
    if (has_avx2() && __builtin_cpu_supports("avx512f")) tables[count++] = &avx512_table;
    if (has_avx2()) tables[count++] = &avx2_table;
#endif
    tables[count++] = &baseline_table;
    return count;
}

int supported_dots(const dot_table *tables[MAX_TABLES]) {
    int count = 0;
#ifdef __x86_64__
    if (has_avx2() && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        tables[count++] = &avx512_vnni_dot;
#if BUILDS_AVX_VNNI
    unsigned eax, unused; /* clang has no name for it before version 18 */
    if (has_avx2() && __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) && eax & 1 << 4)
        tables[count++] = &avx_vnni_dot;
#endif
    if (has_avx2()) tables[count++] = &avx2_dot;
#elif BUILDS_SDOT && defined(__ARM_FEATURE_DOTPROD)
    tables[count++] = &sdot_dot;
#elif BUILDS_SDOT && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) tables[count++] = &sdot_dot;
#endif
    tables[count++] = &portable_dot;
    return count;
}
