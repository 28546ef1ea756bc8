/* Compiles the product with quantised weights for one instruction set. The including file defines
 * what table.h asks for, and one of DOT_MADDUBS, DOT_VNNI and DOT_SDOT. */
#include <stdlib.h>

#include "formats.h"
#include "target.h"

BEGIN_TARGET
#include "vector.h"

#include "activations.h"
#include "integers.h"

#include "dot.h"
#include "results.h"

#ifdef DOT_MADDUBS
#include "wide_dot.h"
#endif

#include "quantised_linear.h"
END_TARGET

const dot_table TABLE = {TABLE_NAME, quantised_linear};
