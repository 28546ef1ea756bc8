/* Between a weight matrix as stored, [outputs][inputs], and its panels. */
#include <string.h>

#include "kernels.h"

typedef struct {
    const matrix *packed;
    const char *source;
} pack_args;

static inline void copy_items(char *to, idx to_stride, const char *from, idx from_stride, idx count,
                              idx size) {
    if (size == 2)
        for (idx i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, 2);
    else
        for (idx i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, 4);
}

static char *first_item(const matrix *m, idx output) {
    const idx item = output / LANES * m->inputs * LANES + packed_lane(m->type, output % LANES);
    return m->data + item * item_bytes(m->type);
}

static void pack_panel(const void *context, idx panel, int worker) {
    const pack_args *a = context;
    const matrix *m = a->packed;
    const idx size = item_bytes(m->type), end = min_idx((panel + 1) * LANES, m->outputs);
    if (end < (panel + 1) * LANES) memset(first_item(m, panel * LANES), 0, m->inputs * LANES * size);
    for (idx output = panel * LANES; output < end; output++)
        copy_items(first_item(m, output), LANES * size, a->source + output * m->inputs * size, size,
                   m->inputs, size);
}

void pack_matrix(const matrix *packed, const char *source, int threads) {
    const pack_args args = {packed, source};
    parallel_for(threads, round_up(packed->outputs, GROUP_PANELS * LANES) / LANES, pack_panel, &args);
}

void unpack_row(const matrix *packed, idx output, char *destination) {
    const idx size = item_bytes(packed->type);
    copy_items(destination, size, first_item(packed, output), LANES * size, packed->inputs, size);
}
