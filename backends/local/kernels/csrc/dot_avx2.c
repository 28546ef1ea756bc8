#ifdef __x86_64__
#include <immintrin.h>
#define ISA_AVX2
#define DOT_MADDUBS
#define TARGET "avx2,fma,f16c"
#define PART_LANES 8
#define TABLE avx2_dot
#define TABLE_NAME "avx2"
#include "dot_table.h"
#endif
