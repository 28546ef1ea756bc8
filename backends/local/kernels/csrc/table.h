/* Compiles every kernel for one instruction set. The including file defines TABLE (the symbol),
 * TABLE_NAME, PART_LANES and, beyond the compiler's baseline, TARGET. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define PRAGMA(text) _Pragma(#text)
#define EXPANDED_PRAGMA(text) PRAGMA(text)
#if defined(TARGET) && defined(__clang__)
EXPANDED_PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#elif defined(TARGET)
EXPANDED_PRAGMA(GCC target(TARGET))
#endif

#include "vector.h"

#include "tile.h"

#include "linear.h"
#include "pointwise.h"

#include "attention.h"
#include "gdn.h"

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

const kernel_table TABLE = {TABLE_NAME, linear, rms_norm, gate, attention, causal_conv, gdn};
