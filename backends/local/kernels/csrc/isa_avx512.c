#ifdef __x86_64__
#include <immintrin.h>
#define ISA_AVX512
#define TARGET "avx512f,avx2,fma,f16c"
#define PART_LANES 16
#define TABLE avx512_table
#define TABLE_NAME "avx512"
#include "table.h"
#endif
