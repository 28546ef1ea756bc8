/* The kernels that every processor of the architecture runs. */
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
