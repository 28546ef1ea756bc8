/* The two stateful halves of a Gated DeltaNet layer. Prefill and decode run the same recurrence. */
enum { CONV_CHANNELS = 1024, STRIP_VECS = STRIP / LANES };

/* Row t of the state followed by x. */
INLINE const float *conv_input(const conv_args *a, idx t) {
    return t < a->state.rows ? row(&a->state, t) : row(&a->x, t - a->state.rows);
}

/* Channels first..end of one row, `count` at a time: a constant for whole vectors. */
INLINE void conv_vectors(const conv_args *a, idx t, idx first, idx end, const idx count) {
    float *out = row(&a->out, t);
    for (idx tap = 0; tap < a->weight.rows; tap++) {
        const float *x = conv_input(a, t + tap), *weight = row(&a->weight, tap);
        for (idx c = first; c < end; c += LANES) {
            const vec sum = tap ? load_some(out + c, count) : splat(0);
            store_some(out + c, mul_add(load_some(x + c, count), load_some(weight + c, count), sum),
                       count);
        }
    }
    for (idx c = first; c < end; c += LANES)
        store_some(out + c, silu(load_some(out + c, count)), count);
}

static void conv_task(const void *context, idx index, int worker) {
    const conv_args *a = context;
    const idx first = index * CONV_CHANNELS, end = min_idx(first + CONV_CHANNELS, a->x.cols);
    const idx whole = end - end % LANES;
    for (idx t = 0; t < a->x.rows; t++) {
        conv_vectors(a, t, first, whole, LANES);
        if (whole < end) conv_vectors(a, t, whole, end, end - whole);
    }
    for (idx t = 0; t < a->state.rows; t++)
        memmove(row(&a->state, t) + first, conv_input(a, a->x.rows + t) + first,
                (end - first) * sizeof(float));
}

static bool causal_conv(const conv_args *a, int threads) {
    parallel_for(threads, ceil_div(a->x.cols, CONV_CHANNELS), conv_task, a);
    return true;
}

/* Each worker has a row of scratch for each token: its unit query and key, decay and beta. */
typedef struct {
    const gdn_args *args;
    float *scratch;
    idx token_floats;
} gdn_plan;

INLINE void normalise(const float *x, idx size, float gain, float *to) {
    const float scale = gain / sqrtf(sum_of_squares(x, size) + 1e-6f);
    for (idx d = 0; d < size; d++) to[d] = x[d] * scale;
}

/* S = decay * S; S += k (beta * (v - k S)); out = q S, for STRIP columns of S. */
INLINE void gdn_step(float *state, idx key_size, const float *token, const float *v, float *out,
                     idx columns) {
    const float *q = token, *k = token + key_size;
    const vec decay = splat(token[2 * key_size]), beta = splat(token[2 * key_size + 1]);
    vec recalled[STRIP_VECS], delta[STRIP_VECS], result[STRIP_VECS];
#define EACH_VEC UNROLL for (int j = 0; j < STRIP_VECS; j++)
    EACH_VEC recalled[j] = result[j] = splat(0);
    for (idx d = 0; d < key_size; d++)
        EACH_VEC recalled[j] = mul_add(load(state + d * STRIP + j * LANES), splat(k[d]), recalled[j]);
    EACH_VEC {
        vec value = j * LANES < columns ? load_some(v + j * LANES, columns - j * LANES) : splat(0);
        delta[j] = mul(sub(value, mul(recalled[j], decay)), beta);
    }
    for (idx d = 0; d < key_size; d++) EACH_VEC {
        float *cell = state + d * STRIP + j * LANES;
        vec updated = mul_add(splat(k[d]), delta[j], mul(load(cell), decay));
        store(cell, updated);
        result[j] = mul_add(updated, splat(q[d]), result[j]);
    }
    EACH_VEC if (j * LANES < columns) store_some(out + j * LANES, result[j], columns - j * LANES);
}

static void gdn_task(const void *context, idx head, int worker) {
    const gdn_plan *plan = context;
    const gdn_args *a = plan->args;
    const idx size = a->key_size, key_width = a->key_heads * size;
    const idx key_offset = head / (a->state.rows / a->key_heads) * size;
    const double rate = exp(a->a_log.data[head]);
    float *tokens = plan->scratch + worker * a->qkv.rows * plan->token_floats;
    for (idx t = 0; t < a->qkv.rows; t++) {
        float *token = tokens + t * plan->token_floats;
        const float *q = row(&a->qkv, t) + key_offset;
        const double dt = row(&a->a, t)[head] + a->dt_bias.data[head];
        normalise(q, size, 1.0f / sqrtf((float)size), token);
        normalise(q + key_width, size, 1.0f, token + size);
        token[2 * size] = (float)exp(-rate * (dt > 20 ? dt : log1p(exp(dt))));
        token[2 * size + 1] = (float)(1 / (1 + exp(-row(&a->b, t)[head])));
    }
    for (idx c = 0; c < a->value_size; c += STRIP) {
        const idx column = head * a->value_size + c;
        for (idx t = 0; t < a->qkv.rows; t++)
            gdn_step(row(&a->state, head) + c * size, size, tokens + t * plan->token_floats,
                     row(&a->qkv, t) + 2 * key_width + column, row(&a->out, t) + column,
                     a->value_size - c);
    }
}

static bool gdn(const gdn_args *a, int threads) {
    const idx token_floats = 2 * a->key_size + 2;
    const gdn_plan plan = {a, malloc(threads * a->qkv.rows * token_floats * sizeof(float)),
                           token_floats};
    if (!plan.scratch) return false;
    parallel_for(threads, a->state.rows, gdn_task, &plan);
    free(plan.scratch);
    return true;
}
