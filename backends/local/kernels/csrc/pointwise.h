/* Norms and activations: a task is a few rows. */
enum { TASK_ROWS = 8 };

#define EACH_TASK_ROW(m) \
    for (idx r = index * TASK_ROWS; r < min_idx((index + 1) * TASK_ROWS, (m).rows); r++)

static void norm_task(const void *context, idx index, int worker) {
    const norm_args *a = context;
    const idx size = a->weight.cols;
    EACH_TASK_ROW(a->x) for (idx first = 0; first < a->x.cols; first += size) {
        const float *x = row(&a->x, r) + first;
        vec scale = splat(1.0f / sqrtf(sum_of_squares(x, size) / (float)size + a->eps));
        for (idx c = 0; c < size; c += LANES) {
            vec y = mul(mul(load_some(x + c, size - c), scale),
                        load_some(a->weight.data + c, size - c));
            store_some(row(&a->out, r) + first + c, y, size - c);
        }
    }
}

static bool rms_norm(const norm_args *a, int threads) {
    parallel_for(threads, ceil_div(a->x.rows, TASK_ROWS), norm_task, a);
    return true;
}

static void gate_task(const void *context, idx index, int worker) {
    const gate_args *a = context;
    EACH_TASK_ROW(a->x) for (idx c = 0; c < a->x.cols; c += LANES) {
        const idx left = a->x.cols - c;
        vec g = load_some(row(&a->gate, r) + c, left);
        g = a->kind == SILU ? silu(g) : sigmoid(g);
        store_some(row(&a->out, r) + c, mul(load_some(row(&a->x, r) + c, left), g), left);
    }
}

static bool gate(const gate_args *a, int threads) {
    parallel_for(threads, ceil_div(a->x.rows, TASK_ROWS), gate_task, a);
    return true;
}
