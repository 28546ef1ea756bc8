/* The AVX-512 VNNI product on any processor. */
#include "plain_avx512.h"

#define DOT_VNNI
#define TABLE avx512_vnni_dot
#define TABLE_NAME "avx512-vnni"
#include "dot_table.h"
