#ifdef __x86_64__
#include <immintrin.h>
#define ISA_AVX512
#define DOT_VNNI
#define TARGET "avx512vnni,avx512bw,avx512vl,avx512f,avx2,fma,f16c"
#define PART_LANES 16
#define TABLE avx512_vnni_dot
#define TABLE_NAME "avx512-vnni"
#include "dot_table.h"
#endif
