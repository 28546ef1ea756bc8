#include "kernels.h"
#if BUILDS_SDOT
#include <arm_neon.h>
#define ISA_NEON
#define DOT_SDOT
#if defined(__ARM_FEATURE_DOTPROD)
#elif defined(__clang__)
#define TARGET "dotprod"
#else
#define TARGET "arch=armv8.2-a+dotprod"
#endif
#define PART_LANES 4
#define TABLE sdot_dot
#define TABLE_NAME "sdot"
#include "dot_table.h"
#endif
