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

/* tanh(z) is 2 * sigmoid(2 * z) - 1. */
INLINE vec gated(const gate_args *a, vec x, vec g) {
    switch (a->kind) {
    case SILU: return mul(x, silu(g));
    case SIGMOID: return mul(x, sigmoid(g));
    case GELU_TANH: {
        const vec slope = mul_add(mul(g, g), splat(1.59576912f * 0.044715f), splat(1.59576912f));
        return mul(x, mul(g, sigmoid(mul(g, slope))));
    }
    case CLAMPED_SILU:
        g = at_most(g, a->limit);
        x = add(at_least(at_most(x, a->limit), -a->limit), splat(1));
        return mul(x, mul(g, sigmoid(mul(g, splat(a->alpha)))));
    default:
        return mul(sub(sigmoid(mul(x, splat(2 / a->limit))), splat(0.5f)), splat(2 * a->limit));
    }
}

static void gate_task(const void *context, idx index, int worker) {
    const gate_args *a = context;
    EACH_TASK_ROW(a->x) for (idx c = 0; c < a->x.cols; c += LANES) {
        const idx left = a->x.cols - c;
        const vec x = load_some(row(&a->x, r) + c, left), g = load_some(row(&a->gate, r) + c, left);
        store_some(row(&a->out, r) + c, gated(a, x, g), left);
    }
}

static bool gate(const gate_args *a, int threads) {
    parallel_for(threads, ceil_div(a->x.rows, TASK_ROWS), gate_task, a);
    return true;
}
