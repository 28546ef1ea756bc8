/* RoPE and causal attention over pages.
 *
 * The context is cut into windows at absolute positions. A query's softmax over each window is
 * computed by itself, and the windows are merged from first to last. The result is therefore the
 * same whether one task walks all windows (prefill) or each has its own task (decode).
 *
 * A model's sliding window is called its reach here. Tokens out of reach weigh exactly 0, so it
 * changes no bit that pages and windows wholly out of reach are skipped.
 */
enum {
    WINDOW = 256,
    BLOCK_QUERIES = 48, /* queries of one KV head that share a pass over its pages */
    MOST_ROWS_BY_WINDOW = 64,
};

/* Queries first..first+count-1 of one span and KV head, numbered token * group + head in group. */
typedef struct {
    const span *span;
    idx head, first, count;
} query_block;

/* A partial result is a row of `padded` weighted values, then the top score and the weights' sum. */
typedef struct {
    const attention_args *args;
    idx kv_heads, group, padded, partial_floats;
    float *queries; /* rotated and scaled: [KV head][row][group][head_size] */
    query_block *blocks;
    float *partials;
    idx num_blocks;
    idx partials_per_block, num_windows; /* both in use only when windows are tasks */
} attention_plan;

INLINE void rotate(const attention_args *a, idx r, const float *x, float scale, float *to) {
    const float *cos = row(&a->cos, r), *sin = row(&a->sin, r);
    const idx half = a->cos.cols;
    for (idx d = 0; d < half; d++) {
        to[d] = (x[d] * cos[d] - x[d + half] * sin[d]) * scale;
        to[d + half] = (x[d + half] * cos[d] + x[d] * sin[d]) * scale;
    }
    for (idx d = 2 * half; d < a->head_size; d++) to[d] = x[d] * scale;
}

/* Calls function(kv, ...) with the pages' type as a constant. */
#define WITH_KV(kv, function, ...)                 \
    switch (kv) {                                  \
    case FP16: function(FP16, __VA_ARGS__); break; \
    case Q8_0: function(Q8_0, __VA_ARGS__); break; \
    default: function(FP32, __VA_ARGS__);          \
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

INLINE idx first_seen(const attention_args *a, idx position) {
    return a->reach ? max_idx(0, position + 1 - a->reach) : 0;
}

/* How many tokens of the window that starts at `start` are out of a query's reach. */
INLINE idx passed(const attention_plan *plan, const query_block *b, idx query, idx start) {
    const idx position = b->span->first_position + (b->first + query) / plan->group;
    return max_idx(0, min_idx(first_seen(plan->args, position) - start, WINDOW));
}

/* The start of the first window in which a query sees anything. */
INLINE idx first_window(const attention_plan *plan, const query_block *b, idx query) {
    return first_seen(plan->args, b->span->first_position + (b->first + query) / plan->group) / WINDOW * WINDOW;
}

/* How many tokens of the window that starts at `start` are not after a query of the block. */
INLINE idx visible(const attention_plan *plan, const query_block *b, idx query, idx start) {
    const idx seen = b->span->first_position + (b->first + query) / plan->group + 1 - start;
    return max_idx(0, min_idx(seen, WINDOW));
}

/* Values are read across their pages, which the processor cannot foresee, so the first tile of a
 * window fetches each page's values while it reads the keys. */
INLINE void score_tile(const int num_rows, const dtype kv, const bool is_first, const float *queries,
                       idx size, const char *const *pages, idx num_pages, float *scores) {
    for (idx page = 0; page < num_pages; page += TILE_PANELS(num_rows)) {
        const char *panels[GROUP_PANELS];
        tile sums;
        EACH_PANEL panels[p] = pages[min_idx(page + p, num_pages - 1)];
        tile_clear(num_rows, sums);
        add_scores(num_rows, kv, is_first, sums, queries, size, panels);
        EACH_ROW EACH_PANEL store(scores + r * WINDOW + (page + p) * LANES, sums[r][p]);
    }
}

/* Turns scores into weights. Those that the query must not see become exactly 0. */
INLINE void weigh(float *scores, idx num_passed, idx num_seen, idx num_tokens, float *top_and_sum) {
    const idx end = round_up(num_tokens, LANES);
    for (idx t = 0; t < num_passed; t++) scores[t] = -INFINITY;
    for (idx t = num_seen; t < end; t++) scores[t] = -INFINITY;
    vec best = splat(-FLT_MAX), sum = splat(0);
    for (idx t = 0; t < end; t += LANES) best = maximum(best, load(scores + t));
    const float top = max_lane(best);
    for (idx t = 0; t < end; t += LANES) {
        vec weight = exponential(sub(load(scores + t), splat(top)));
        store(scores + t, weight);
        sum = add(sum, weight);
    }
    top_and_sum[0] = top;
    top_and_sum[1] = sum_lanes(sum);
}

INLINE void value_tile(const int num_rows, const dtype kv, const attention_plan *plan,
                       const float *weights, const char *const *pages, idx num_tokens, float *partials) {
    const idx num_panels = plan->padded / LANES;
    for (idx panel = 0; panel < num_panels; panel += TILE_PANELS(num_rows)) {
        idx dims[GROUP_PANELS];
        tile sums;
        EACH_PANEL dims[p] = min_idx(panel + p, num_panels - 1) * LANES;
        tile_clear(num_rows, sums);
        for (idx t = 0; t < num_tokens; t += PAGE_TOKENS)
            add_values(num_rows, kv, sums, weights + t, WINDOW, pages[t / PAGE_TOKENS],
                       plan->args->head_size, dims, min_idx(PAGE_TOKENS, num_tokens - t));
        EACH_ROW EACH_PANEL if (panel + p < num_panels)
            store(partials + r * plan->partial_floats + (panel + p) * LANES, sums[r][p]);
    }
}

INLINE void attend_window_of(const dtype kv, const attention_plan *plan, const query_block *b,
                             idx start, float *partials) {
    const attention_args *a = plan->args;
    const idx first_query = (b->head * a->q.rows + b->span->first_row) * plan->group + b->first;
    const char *all_pages[WINDOW / PAGE_TOKENS];
    for (idx t = 0; t < visible(plan, b, b->count - 1, start); t += PAGE_TOKENS)
        all_pages[t / PAGE_TOKENS] = page_head(a, b->span, (start + t) / PAGE_TOKENS, b->head);

    for (idx q = 0; q < b->count; q += TILE_ROWS) {
        const idx count = min_idx(TILE_ROWS, b->count - q);
        const idx skipped = passed(plan, b, q, start) / PAGE_TOKENS * PAGE_TOKENS;
        const idx num_tokens = visible(plan, b, q + count - 1, start) - skipped;
        const char *const *pages = all_pages + skipped / PAGE_TOKENS;
        float scores[TILE_ROWS * WINDOW] __attribute__((aligned(64)));
        float *results = partials + q * plan->partial_floats;
        const float *queries = plan->queries + (first_query + q) * a->head_size;
        const idx num_pages = ceil_div(num_tokens, PAGE_TOKENS);
        if (q == 0) {
            WITH_ROWS(count, score_tile, kv, true, queries, a->head_size, pages, num_pages, scores);
        } else {
            WITH_ROWS(count, score_tile, kv, false, queries, a->head_size, pages, num_pages, scores);
        }
        for (idx r = 0; r < count; r++)
            weigh(scores + r * WINDOW, passed(plan, b, q + r, start) - skipped,
                  visible(plan, b, q + r, start) - skipped, num_tokens,
                  results + r * plan->partial_floats + plan->padded);
        WITH_ROWS(count, value_tile, kv, plan, scores, pages, num_tokens, results);
    }
}

static void attend_window(const attention_plan *plan, const query_block *b, idx start,
                          float *partials) {
    WITH_KV(plan->args->kv, attend_window_of, plan, b, start, partials);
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
    attend_window(plan, b, first, totals);
    for (idx start = first + WINDOW; visible(plan, b, b->count - 1, start); start += WINDOW) {
        attend_window(plan, b, start, partials);
        merge_window(plan, b, start, partials, totals);
    }
    write_block(plan, b, totals);
}

/* Windows count from the block's first. */
INLINE float *window_partials(const attention_plan *plan, idx block, idx window) {
    return plan->partials +
           (block * plan->num_windows + window) * plan->partials_per_block * plan->partial_floats;
}

/* One window of one KV head for every sequence, so that shared pages come from memory once. */
static void window_task(const void *context, idx index, int worker) {
    const attention_plan *plan = context;
    const idx window = index / plan->kv_heads, head = index % plan->kv_heads;
    for (idx block = 0; block < plan->num_blocks; block++) {
        const query_block *b = plan->blocks + block;
        if (b->head != head) continue;
        const idx start = first_window(plan, b, 0) + window * WINDOW;
        if (visible(plan, b, b->count - 1, start))
            attend_window(plan, b, start, window_partials(plan, block, window));
    }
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
        plan->partials_per_block = max_idx(plan->partials_per_block, min_idx(queries, BLOCK_QUERIES));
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
    plan.queries = malloc(a->q.rows * a->q.cols * sizeof(float));
    plan.blocks = malloc(most_blocks * sizeof(query_block));
    if (plan.queries && plan.blocks) {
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
                parallel_for(threads, num_window_tasks, window_task, &plan);
                parallel_for(a->q.rows > TASK_ROWS ? threads : 1, num_blocks, merge_task, &plan);
            } else {
                parallel_for(threads, num_blocks, block_task, &plan);
            }
        }
    }
    const bool allocated = plan.partials != NULL;
    free(plan.queries);
    free(plan.blocks);
    free(plan.partials);
    return allocated;
}
