#include "kernels.h"
#if BUILDS_AVX_VNNI
#include <immintrin.h>
#define ISA_AVX2
#define DOT_VNNI
#define TARGET "avxvnni,avx2,fma,f16c"
#define PART_LANES 8
#define TABLE avx_vnni_dot
#define TABLE_NAME "avx-vnni"
#include "dot_table.h"
#endif
