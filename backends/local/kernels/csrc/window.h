/* The attention of a block of queries to one window of their context; see attention.h. */
enum {
    BLOCK_QUERIES = 96, /* queries of one KV head that share a pass over its pages */
    FEW_QUERIES = 2 * TILE_ROWS,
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
    float *scratch; /* for each worker, a block's scores and then widened keys or values */
    idx scratch_floats;
    idx num_blocks;
    idx partials_per_block, num_windows, num_window_tasks; /* in use only when windows are tasks */
} attention_plan;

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

/* A block of queries and one window of their context. */
typedef struct {
    const query_block *block;
    idx start, first_page, end_page; /* the pages that any of them sees */
    const char *heads[WINDOW_PAGES + 3]; /* the last is repeated, for what reads four at once */
} window;

INLINE void open_window(const attention_plan *plan, const query_block *b, idx start, window *w) {
    w->block = b, w->start = start;
    w->end_page = ceil_div(visible(plan, b, b->count - 1, start), PAGE_TOKENS);
    w->first_page = passed(plan, b, 0, start) / PAGE_TOKENS;
    for (idx page = w->first_page; w->end_page && page < w->end_page + 3; page++)
        w->heads[page] = page_head(plan->args, b->span, start / PAGE_TOKENS + min_idx(page, w->end_page - 1), b->head);
}

INLINE page_fetcher fetcher_of(const attention_plan *plan, const window *w) {
    if (!w) return (page_fetcher){0};
    return (page_fetcher){w->heads + w->first_page, w->heads + w->end_page, 0,
                          head_bytes(plan->args->kv, plan->args->head_size)};
}

/* The tokens that the tile of queries from `q` on sees: from a page's first, to `end`. */
typedef struct {
    idx first, end;
} sight;

INLINE sight tile_sight(const attention_plan *plan, const window *w, idx q) {
    return (sight){passed(plan, w->block, q, w->start) / PAGE_TOKENS * PAGE_TOKENS,
                   visible(plan, w->block, min_idx(q + TILE_ROWS, w->block->count) - 1, w->start)};
}

/* Hides the scores that the query must not see, so that they weigh exactly 0; returns the top one. */
INLINE float hide(float *scores, idx num_passed, idx num_seen, idx end) {
    for (idx t = 0; t < num_passed; t++) scores[t] = -INFINITY;
    for (idx t = num_seen; t < end; t++) scores[t] = -INFINITY;
    vec best = splat(-FLT_MAX);
    for (idx t = 0; t < end; t += LANES) best = maximum(best, load(scores + t));
    return max_lane(best);
}

/* Turns scores into weights, and returns their sum. */
INLINE float weigh(float *scores, idx end, float top) {
    vec sum = splat(0);
    for (part *some = (part *)scores; some < (part *)(scores + end); some += MOST_EXP_PARTS) {
        part x[MOST_EXP_PARTS];
        UNROLL for (int j = 0; j < MOST_EXP_PARTS; j++) x[j] = some[j] - top;
        exp_of_parts(MOST_EXP_PARTS, x);
        UNROLL for (int j = 0; j < MOST_EXP_PARTS; j++) sum.p[j % PARTS] += some[j] = x[j];
    }
    return sum_lanes(sum);
}

/* All tops are found first, since each is a long chain that its weights would wait for. */
static void weigh_tile(const attention_plan *plan, const window *w, idx q, sight seen, float *scores,
                       float *partials) {
    const idx count = min_idx(TILE_ROWS, w->block->count - q);
    const idx end = round_up(seen.end - seen.first, MOST_EXP_PARTS * PART_LANES);
    float *tops = partials + q * plan->partial_floats + plan->padded;
    scores += seen.first;
    for (idx r = 0; r < count; r++)
        tops[r * plan->partial_floats] = hide(scores + r * SCORE_STRIDE, passed(plan, w->block, q + r, w->start) - seen.first,
                                              visible(plan, w->block, q + r, w->start) - seen.first, end);
    for (idx r = 0; r < count; r++, tops += plan->partial_floats) tops[1] = weigh(scores + r * SCORE_STRIDE, end, tops[0]);
}

INLINE const float *block_queries(const attention_plan *plan, const query_block *b) {
    const attention_args *a = plan->args;
    return plan->queries + ((b->head * a->q.rows + b->span->first_row) * plan->group + b->first) * a->head_size;
}

/* A few queries wait for memory, so their tile reads the pages as they are stored. */
INLINE void attend_tile(const int num_rows, const dtype kv, const attention_plan *plan, const window *w,
                        idx q, page_fetcher *fetcher, float *partials) {
    const idx size = plan->args->head_size, num_panels = plan->padded / LANES;
    const sight seen = tile_sight(plan, w, q);
    float scores[TILE_ROWS * SCORE_STRIDE] __attribute__((aligned(64)));
    page_fetcher ahead = *fetcher;
    tile sums;
    for (idx t = seen.first; t < seen.end; t += TILE_PANELS(num_rows) * PAGE_TOKENS) {
        tile_clear(num_rows, sums);
        add_scores(num_rows, kv, sums, block_queries(plan, w->block) + q * size, size,
                   w->heads + t / PAGE_TOKENS, &ahead);
        EACH_ROW EACH_PANEL store(scores + r * SCORE_STRIDE + t + p * LANES, sums[r][p]);
    }
    weigh_tile(plan, w, q, seen, scores, partials);
    for (idx panel = 0; panel < num_panels; panel += TILE_PANELS(num_rows)) {
        idx dims[GROUP_PANELS];
        EACH_PANEL dims[p] = min_idx(panel + p, num_panels - 1) * LANES;
        tile_clear(num_rows, sums);
        for (idx t = seen.first; t < seen.end; t += PAGE_TOKENS)
            add_values(num_rows, kv, sums, scores + t, w->heads[t / PAGE_TOKENS], size, dims,
                       min_idx(PAGE_TOKENS, seen.end - t), &ahead);
        EACH_ROW EACH_PANEL store(partials + (q + r) * plan->partial_floats + dims[p], sums[r][p]);
    }
    *fetcher = ahead;
}

INLINE void attend_few(const dtype kv, const attention_plan *plan, const window *w, page_fetcher *ahead,
                       float *partials) {
    for (idx q = 0; q < w->block->count; q += TILE_ROWS)
        WITH_ROWS(w->block->count - q, attend_tile, kv, plan, w, q, ahead, partials);
}

/* to[r][0..count) = x[r] . (panels of widened keys or values, `panel_floats` apart) */
static void multiply_widened(const float *x, idx x_stride, const float *widened, idx panel_floats, idx depth,
                             idx count, float *to, idx to_stride) {
    const int num_rows = TILE_ROWS;
    const char *panels[GROUP_PANELS];
    tile sums;
    EACH_PANEL panels[p] = (const char *)(widened + (p * LANES < count) * p * panel_floats);
    tile_clear(num_rows, sums);
    tile_accumulate(num_rows, sums, x, x_stride, panels, LANES * 4, depth, FP32, 0);
    EACH_PANEL if (p * LANES < count) EACH_ROW store(to + r * to_stride + p * LANES, sums[r][p]);
}

/* Many wait for the multipliers, so each part of the pages is widened once, into L1, for them all.
 * The last tile may run past the block's queries; every buffer has room for that. */
static void attend_many(const attention_plan *plan, const window *w, page_fetcher *ahead, float *partials,
                        float *scratch) {
    enum { WIDTH = TILE_PANELS(TILE_ROWS) * LANES };
    const idx size = plan->args->head_size, count = w->block->count;
    const float *queries = block_queries(plan, w->block);
    float *scores = scratch, *widened = scratch + BLOCK_QUERIES * SCORE_STRIDE;
    sight sights[BLOCK_QUERIES / TILE_ROWS];
    for (idx q = 0; q < count; q += TILE_ROWS) sights[q / TILE_ROWS] = tile_sight(plan, w, q);

    for (idx t = w->first_page * PAGE_TOKENS; t < w->end_page * PAGE_TOKENS; t += WIDTH) {
        const idx width = min_idx(WIDTH, w->end_page * PAGE_TOKENS - t);
        for (idx n = 0; n < width; n += PAGE_TOKENS)
            WITH_KV(plan->args->kv, widen_keys, w->heads[(t + n) / PAGE_TOKENS], size, widened + n * size);
        for (idx q = 0; q < count; q += TILE_ROWS) {
            for (idx n = 0; n < 4; n++) fetch_lines(ahead);
            if (t < sights[q / TILE_ROWS].end)
                multiply_widened(queries + q * size, size, widened, size * LANES, size, width,
                                 scores + q * SCORE_STRIDE + t, SCORE_STRIDE);
        }
    }
    for (idx q = 0; q < count; q += TILE_ROWS)
        weigh_tile(plan, w, q, sights[q / TILE_ROWS], scores + q * SCORE_STRIDE, partials);
    for (idx d = 0; d < plan->padded; d += WIDTH) {
        const idx width = min_idx(WIDTH, plan->padded - d);
        for (idx page = w->first_page; page < w->end_page; page++)
            for (idx n = 0; n < width; n += LANES)
                WITH_KV(plan->args->kv, widen_values, w->heads[page], size, d + n,
                        widened + n * WINDOW + page * PAGE_TOKENS * LANES);
        for (idx q = 0; q < count; q += TILE_ROWS) {
            const sight seen = sights[q / TILE_ROWS];
            for (idx n = 0; n < 4; n++) fetch_lines(ahead);
            multiply_widened(scores + q * SCORE_STRIDE + seen.first, SCORE_STRIDE, widened + seen.first * LANES,
                             WINDOW * LANES, seen.end - seen.first, width,
                             partials + q * plan->partial_floats + d, plan->partial_floats);
        }
    }
}

/* `next` is the window that this worker will attend to afterwards, if any. */
static void attend_window(const attention_plan *plan, const window *w, const window *next, float *partials,
                          int worker) {
    page_fetcher ahead = fetcher_of(plan, next);
    if (w->block->count > FEW_QUERIES) {
        attend_many(plan, w, &ahead, partials, plan->scratch + worker * plan->scratch_floats);
    } else {
        WITH_KV(plan->args->kv, attend_few, plan, w, &ahead, partials);
    }
}
