/* RoPE and causal attention over pages.
 *
 * The context is cut into windows at absolute positions. A query's softmax over each window is
 * computed by itself, and the windows are merged from first to last. The result is therefore the
 * same whether one task walks all windows (prefill) or each has its own task (decode).
 *
 * A model's sliding window is called its reach here. Tokens out of reach weigh exactly 0, so it
 * changes no bit that pages and windows wholly out of reach are skipped.
 */

INLINE void rotate(const attention_args *a, idx r, const float *x, float scale, float *to) {
    const float *cos = row(&a->cos, r), *sin = row(&a->sin, r);
    const idx half = a->cos.cols;
    for (idx d = 0; d < half; d++) {
        to[d] = (x[d] * cos[d] - x[d + half] * sin[d]) * scale;
        to[d + half] = (x[d + half] * cos[d] + x[d] * sin[d]) * scale;
    }
    for (idx d = 2 * half; d < a->head_size; d++) to[d] = x[d] * scale;
}

/* Rotates one KV head's queries and keys, and writes its keys and values to their pages. */
static void append_task(const void *context, idx head, int worker) {
    const attention_plan *plan = context;
    const attention_args *a = plan->args;
    const idx size = a->head_size;
    float key[MAX_HEAD_SIZE], value[MAX_HEAD_SIZE];
    for (idx d = size; d % KV_BLOCK; d++) key[d] = value[d] = 0;
    for (const span *s = a->spans; s < a->spans + a->num_spans; s++)
        for (idx t = 0; t < s->num_rows; t++) {
            const idx r = s->first_row + t, position = s->first_position + t;
            if (a->k.data) {
                rotate(a, r, row(&a->k, r) + head * size, 1, key);
                memcpy(value, row(&a->v, r) + head * size, size * sizeof(float));
                WITH_KV(a->kv, write_token, page_head(a, s, position / PAGE_TOKENS, head), size,
                        position % PAGE_TOKENS, key, value);
            }
            for (idx g = 0; g < plan->group; g++)
                rotate(a, r, row(&a->q, r) + (head * plan->group + g) * size, a->scale,
                       plan->queries + ((head * a->q.rows + r) * plan->group + g) * size);
        }
}

static void merge_window(const attention_plan *plan, const query_block *b, idx start,
                         const float *partials, float *totals) {
    const idx top = plan->padded, sum = top + 1;
    for (idx q = 0; q < b->count; q++) {
        if (!visible(plan, b, q, start)) continue;
        const float *next = partials + q * plan->partial_floats;
        float *total = totals + q * plan->partial_floats;
        if (start <= first_window(plan, b, q)) {
            memcpy(total, next, (sum + 1) * sizeof(float));
            continue;
        }
        const float best = total[top] > next[top] ? total[top] : next[top];
        const part scales = part_exp((part){total[top] - best, next[top] - best});
        for (idx d = 0; d < plan->padded; d += LANES)
            store(total + d, mul_add(load(next + d), splat(scales[1]),
                                     mul(load(total + d), splat(scales[0]))));
        total[top] = best;
        total[sum] = total[sum] * scales[0] + next[sum] * scales[1];
    }
}

static void write_block(const attention_plan *plan, const query_block *b, const float *totals) {
    const attention_args *a = plan->args;
    for (idx q = 0; q < b->count; q++) {
        const float *total = totals + q * plan->partial_floats;
        const idx token = (b->first + q) / plan->group, g = (b->first + q) % plan->group;
        float *out = row(&a->out, b->span->first_row + token) +
                     (b->head * plan->group + g) * a->head_size;
        float sum = total[plan->padded + 1];
        if (a->sinks.data)
            sum += part_exp(part_splat(a->sinks.data[b->head * plan->group + g] - total[plan->padded]))[0];
        for (idx d = 0; d < a->head_size; d += LANES)
            store_some(out + d, divide(load(total + d), splat(sum)), a->head_size - d);
    }
}

static void block_task(const void *context, idx index, int worker) {
    const attention_plan *plan = context;
    const query_block *b = plan->blocks + index;
    float *totals = plan->partials + 2 * worker * BLOCK_QUERIES * plan->partial_floats;
    float *partials = totals + BLOCK_QUERIES * plan->partial_floats;
    const idx first = first_window(plan, b, 0);
    window windows[2];
    open_window(plan, b, first, windows);
    for (idx n = 0; windows[n % 2].end_page; n++) {
        window *next = windows + (n + 1) % 2;
        open_window(plan, b, first + (n + 1) * WINDOW, next);
        attend_window(plan, windows + n % 2, next, n ? partials : totals, worker);
        if (n) merge_window(plan, b, first + n * WINDOW, partials, totals);
    }
    write_block(plan, b, totals);
}

/* Windows count from the block's first. */
INLINE float *window_partials(const attention_plan *plan, idx block, idx window) {
    return plan->partials +
           (block * plan->num_windows + window) * plan->partials_per_block * plan->partial_floats;
}

/* A series of windows of KV heads. Each is done for every sequence in turn, so that shared pages
 * come from memory once. A window waits until the next is known. */
static void window_task(const void *context, idx index, int worker) {
    const attention_plan *plan = context;
    const idx total = plan->num_windows * plan->kv_heads;
    window windows[2], *waiting = NULL;
    float *partials = NULL;
    for (idx n = total * index / plan->num_window_tasks; n < total * (index + 1) / plan->num_window_tasks; n++)
        for (idx block = 0; block < plan->num_blocks; block++) {
            const query_block *b = plan->blocks + block;
            if (b->head != n / plan->num_windows) continue;
            window *next = windows + (waiting == windows);
            open_window(plan, b, first_window(plan, b, 0) + n % plan->num_windows * WINDOW, next);
            if (!next->end_page) continue;
            if (waiting) attend_window(plan, waiting, next, partials, worker);
            else for (page_fetcher first = fetcher_of(plan, next); first.heads < first.end;) fetch_lines(&first);
            waiting = next, partials = window_partials(plan, block, n % plan->num_windows);
        }
    if (waiting) attend_window(plan, waiting, NULL, partials, worker);
}

static void merge_task(const void *context, idx block, int worker) {
    const attention_plan *plan = context;
    const query_block *b = plan->blocks + block;
    float *totals = window_partials(plan, block, 0);
    const idx first = first_window(plan, b, 0);
    for (idx window = 1; window < plan->num_windows; window++)
        merge_window(plan, b, first + window * WINDOW, window_partials(plan, block, window), totals);
    write_block(plan, b, totals);
}

/* The longest contexts of a span come first. */
static void list_blocks(attention_plan *plan) {
    const attention_args *a = plan->args;
    for (const span *s = a->spans; s < a->spans + a->num_spans; s++) {
        const idx queries = s->num_rows * plan->group;
        const idx num_windows = ceil_div((idx)s->first_position + s->num_rows, WINDOW) -
                                first_seen(a, s->first_position) / WINDOW;
        plan->num_windows = max_idx(plan->num_windows, num_windows);
        plan->partials_per_block = max_idx(plan->partials_per_block, round_up(min_idx(queries, BLOCK_QUERIES), TILE_ROWS));
        for (idx head = 0; head < plan->kv_heads; head++)
            for (idx block = ceil_div(queries, BLOCK_QUERIES) - 1; block >= 0; block--) {
                const idx first = block * BLOCK_QUERIES;
                plan->blocks[plan->num_blocks++] =
                    (query_block){s, head, first, min_idx(BLOCK_QUERIES, queries - first)};
            }
    }
}

static bool attention(const attention_args *a, int threads) {
    attention_plan plan = {.args = a, .kv_heads = a->kv_heads,
                           .group = a->q.cols / a->head_size / a->kv_heads,
                           .padded = round_up(a->head_size, LANES)};
    plan.partial_floats = plan.padded + LANES;
    const idx most_blocks = plan.kv_heads * (a->q.rows * plan.group / BLOCK_QUERIES + a->num_spans);
    plan.scratch_floats = BLOCK_QUERIES * SCORE_STRIDE + TILE_PANELS(TILE_ROWS) * LANES * max_idx(WINDOW, a->head_size);
    plan.scratch = aligned_alloc(64, threads * plan.scratch_floats * sizeof(float));
    plan.queries = malloc((a->q.rows * a->q.cols + TILE_ROWS * a->head_size) * sizeof(float));
    plan.blocks = malloc(most_blocks * sizeof(query_block));
    if (plan.scratch && plan.queries && plan.blocks) {
        memset(plan.queries + a->q.rows * a->q.cols, 0, TILE_ROWS * a->head_size * sizeof(float));
        list_blocks(&plan);
        const idx num_blocks = plan.num_blocks, num_window_tasks = plan.num_windows * plan.kv_heads;
        const idx enough = 4 * threads; /* tasks, to share them out evenly */
        const bool by_window = (a->q.rows <= MOST_ROWS_BY_WINDOW || num_blocks < enough) &&
                               num_window_tasks >= min_idx(num_blocks, enough);
        const idx num_partials = by_window ? num_blocks * plan.num_windows * plan.partials_per_block
                                           : 2 * threads * BLOCK_QUERIES;
        plan.partials = malloc(num_partials * plan.partial_floats * sizeof(float));
        if (plan.partials) {
            parallel_for(a->q.rows > TASK_ROWS ? threads : 1, plan.kv_heads, append_task, &plan);
            if (by_window) {
                plan.num_window_tasks = min_idx(num_window_tasks, max_idx(threads, num_window_tasks / 32));
                parallel_for(threads, plan.num_window_tasks, window_task, &plan);
                parallel_for(a->q.rows > TASK_ROWS ? threads : 1, num_blocks, merge_task, &plan);
            } else {
                parallel_for(threads, num_blocks, block_task, &plan);
            }
        }
    }
    const bool allocated = plan.partials != NULL;
    free(plan.scratch);
    free(plan.queries);
    free(plan.blocks);
    free(plan.partials);
    return allocated;
}
