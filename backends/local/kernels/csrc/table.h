/* Compiles every kernel for one instruction set. The including file defines TABLE (the symbol),
 * TABLE_NAME, PART_LANES and, beyond the compiler's baseline, TARGET. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "formats.h"
#include "target.h"

BEGIN_TARGET
#include "vector.h"

#include "tile.h"

#include "activations.h"
#include "results.h"

#include "linear.h"
#include "pages.h"
#include "pointwise.h"

#include "window.h"

#include "attention.h"
#include "gdn.h"
END_TARGET

const kernel_table TABLE = {TABLE_NAME, linear, rms_norm, gate, attention, causal_conv, gdn};
