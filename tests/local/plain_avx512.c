/* The AVX-512 kernels on any processor. */
#include "plain_avx512.h"

#define TABLE baseline_table
#define TABLE_NAME "avx512"
#include "table.h"

int supported_tables(const kernel_table *tables[MAX_TABLES]) {
    tables[0] = &baseline_table;
    return 1;
}
