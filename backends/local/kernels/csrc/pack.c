/* Between a weight matrix as stored, [outputs][inputs], and its panels. */
#include "formats.h"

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

static void pack_quantised_panel(const void *context, idx panel, int worker) {
    const pack_args *a = context;
    const matrix *m = a->packed;
    const idx size = panel_bytes(m->type, m->inputs), each = run_bytes(format_of(m->type));
    const idx lanes = min_idx(LANES, m->outputs - panel * LANES);
    if (lanes < LANES) memset(m->data + panel * size, 0, size);
    for (idx at = 0; at < size; at += each)
        for (idx lane = 0; lane < lanes; lane++)
            pack_run(m->type, (const uint8_t *)a->source + panel * size + (lane * size + at) / LANES,
                     m->data + panel * size + at, lane);
}

void pack_matrix(const matrix *packed, const char *source, int threads) {
    const pack_args args = {packed, source};
    parallel_for(threads, round_up(packed->outputs, GROUP_COLUMNS) / LANES,
                 is_quantised(packed->type) ? pack_quantised_panel : pack_panel, &args);
}

static void dequantise_row(const matrix *m, idx output, float *to) {
    const format f = format_of(m->type);
    const char *packed = m->data + output / LANES * panel_bytes(m->type, m->inputs);
    for (idx first = 0; first < m->inputs; first += f.run, packed += run_bytes(f)) {
        plain_run w;
        read_run(m->type, packed, output % LANES, &w);
        for (idx k = 0; k < f.run; k++)
            to[first + k] = w.step * w.scales[k / f.scale_inputs] * w.values[k] - w.min_step * w.mins[k / BLOCK];
    }
}

void unpack_row(const matrix *packed, idx output, char *destination) {
    const idx size = item_bytes(packed->type);
    if (is_quantised(packed->type)) dequantise_row(packed, output, (float *)destination);
    else copy_items(destination, size, first_item(packed, output), LANES * size, packed->inputs, size);
}
