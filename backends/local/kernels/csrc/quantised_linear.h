/* out = x @ weight.T + bias + residual, in integer dot products.
 *
 * A few rows wait for memory, so their tiles read the weights as they are packed. Many rows wait
 * for the multipliers, so each stretch of weights is unpacked once, into L1, for all of them.
 */
enum {
    MOST_PACKED_ROWS = 2 * DOT_ROWS,
    TASK_ROWS = 128,
    GROUP_TILES = GROUP_COLUMNS / TILE_COLUMNS,
};

typedef struct {
    const linear_args *args;
    void *x; /* [stretch][padded_rows] */
    idx padded_rows, block_rows, tasks_per_block;
} dot_plan;

INLINE idx stretch_bytes(const dtype type, idx num_rows) {
#ifdef DOT_MADDUBS
    if (type == Q8_0 && num_rows > MOST_PACKED_ROWS) return sizeof(wide_stretch);
#endif
    return sizeof(stretch);
}

INLINE void *input_at(const dtype type, const dot_plan *plan, idx r, idx k) {
    return (char *)plan->x + (k / LONG_RUN * plan->padded_rows + r) * stretch_bytes(type, plan->padded_rows);
}

INLINE void round_rows(const dtype type, const dot_plan *plan, idx first_row) {
    const rows *x = &plan->args->x;
    for (idx r = first_row; r < min_idx(first_row + DOT_ROWS, plan->padded_rows); r++)
        for (idx k = 0; k < x->cols; k += LONG_RUN) {
            stretch *to = input_at(type, plan, r, k);
            const idx count = min_idx(LONG_RUN, x->cols - k);
            round_stretch(format_of(type), row(x, min_idx(r, x->rows - 1)) + k, count, to);
            sum_stretch(type, count, to);
#ifdef DOT_MADDUBS
            if (stretch_bytes(type, plan->padded_rows) != sizeof(stretch)) {
                const stretch narrow = *to;
                widen_stretch(&narrow, count / BLOCK, input_at(type, plan, r, k));
            }
#endif
        }
}

static void round_task(const void *context, idx index, int worker) {
    const dot_plan *plan = context;
    WITH_TYPE(plan->args->weight.type, round_rows, plan, index * DOT_ROWS);
}

/* A task's panels are cut into GROUP_PANELS series that lie end to end in memory. A group is the
 * next panel of each, `panel_bytes` apart. */
INLINE packed_stretch tile_at(const dtype type, packed_stretch group, idx column, idx k) {
    group.first += column / LANES * group.panel_bytes + panel_bytes(type, k);
    return group;
}

INLINE prefetcher start_fetching(packed_stretch group, idx lead_bytes, idx pace_bytes) {
    const uintptr_t next = (uintptr_t)group.first + lead_bytes;
    return (prefetcher){next, next, group.panel_bytes, pace_bytes};
}

INLINE void multiply_few(const dtype type, const dot_plan *plan, packed_stretch group, float *sums) {
    const rows *x = &plan->args->x;
    const idx size = panel_bytes(type, LONG_RUN), passes = GROUP_TILES * ceil_div(x->rows, DOT_ROWS);
    prefetcher ahead = start_fetching(group, size / 2, ceil_div(size, LONG_RUN / BLOCK * passes));
    for (idx k = 0; k < x->cols; k += LONG_RUN)
        for (idx c = 0; c < GROUP_COLUMNS; c += TILE_COLUMNS)
            for (idx r = 0; r < x->rows; r += DOT_ROWS) {
                const packed_stretch w = tile_at(type, group, c, k);
                const stretch *in = input_at(type, plan, r, k);
                const idx num_runs = min_idx(LONG_RUN, x->cols - k) / format_of(type).run;
                float *to = sums + r * GROUP_COLUMNS + c;
                switch (x->rows - r) {
                case 1: dot_tile(type, 1, false, w, NULL, in, num_runs, to, &ahead); break;
                case 2: dot_tile(type, 2, false, w, NULL, in, num_runs, to, &ahead); break;
                case 3: dot_tile(type, 3, false, w, NULL, in, num_runs, to, &ahead); break;
                default: dot_tile(type, DOT_ROWS, false, w, NULL, in, num_runs, to, &ahead);
                }
            }
}

INLINE void multiply_many(const dtype type, const dot_plan *plan, packed_stretch group, idx first_row,
                          idx num_rows, idx column, float *sums) {
    const idx inputs = plan->args->x.cols, size = panel_bytes(type, LONG_RUN);
    prefetcher ahead = start_fetching(group, size, ceil_div(size, GROUP_TILES * ceil_div(num_rows, DOT_ROWS)));
    unpacked_stretch ready[GROUP_TILES];
    for (idx k = 0; k < inputs; k += LONG_RUN) {
        const idx num_runs = min_idx(LONG_RUN, inputs - k) / format_of(type).run;
#ifdef DOT_MADDUBS
        for (idx c = 0; type == Q8_0 && c < GROUP_COLUMNS; c += TILE_COLUMNS) {
            wide_weights wide;
            widen_weights(tile_at(type, group, c, k), num_runs, &wide);
            for (idx r = 0; r < num_rows; r += DOT_ROWS) {
                fetch_more(&ahead);
                wide_tile(&wide, input_at(type, plan, first_row + r, k), num_runs, sums + r * GROUP_COLUMNS + c);
            }
        }
        if (type == Q8_0) continue;
#endif
        const stretch *x = input_at(type, plan, first_row, k);
        for (idx t = 0; t < GROUP_TILES; t++)
            unpack_stretch(type, tile_at(type, group, t * TILE_COLUMNS, k), num_runs, ready + t);
        for (idx r = 0; r < num_rows; r += DOT_ROWS)
            for (idx t = 0; t < GROUP_TILES; t++) {
                fetch_more(&ahead);
                if (t == 0 && k + LONG_RUN >= inputs) fetch_results(plan->args, first_row + r, DOT_ROWS, column);
                dot_tile(type, DOT_ROWS, true, group, ready + t, x + r, num_runs,
                         sums + r * GROUP_COLUMNS + t * TILE_COLUMNS, NULL);
            }
    }
}

static void multiply_task(const void *context, idx index, int worker) {
    const dot_plan *plan = context;
    const linear_args *a = plan->args;
    const idx first_row = index / plan->tasks_per_block * plan->block_rows;
    const idx num_rows = min_idx(plan->block_rows, a->x.rows - first_row);
    const idx groups = ceil_div(a->out.cols, GROUP_COLUMNS), share = index % plan->tasks_per_block;
    const idx first_group = groups * share / plan->tasks_per_block;
    const idx count = groups * (share + 1) / plan->tasks_per_block - first_group;
    const idx size = panel_bytes(a->weight.type, a->weight.inputs);
    float sums[TASK_ROWS * GROUP_COLUMNS] __attribute__((aligned(64)));
    for (idx panel = first_group * GROUP_PANELS; panel < first_group * GROUP_PANELS + count; panel++) {
        const packed_stretch group = {a->weight.data + panel * size, count * size};
        memset(sums, 0, round_up(num_rows, DOT_ROWS) * GROUP_COLUMNS * sizeof(float));
        if (a->x.rows <= MOST_PACKED_ROWS) {
            WITH_TYPE(a->weight.type, multiply_few, plan, group, sums);
        } else {
            WITH_TYPE(a->weight.type, multiply_many, plan, group, first_row, num_rows, panel * LANES, sums);
        }
        write_group(a, first_row, num_rows, panel * LANES, count * LANES, sums);
    }
}

static bool quantised_linear(const linear_args *a, int threads) {
    const idx groups = ceil_div(a->out.cols, GROUP_COLUMNS), num_blocks = ceil_div(a->x.rows, TASK_ROWS);
    dot_plan plan = {
        .args = a,
        .padded_rows = a->x.rows <= MOST_PACKED_ROWS ? a->x.rows : round_up(a->x.rows, DOT_ROWS),
        .block_rows = round_up(ceil_div(a->x.rows, num_blocks), DOT_ROWS),
        .tasks_per_block = a->x.rows <= MOST_PACKED_ROWS ? min_idx(groups, 4 * threads) : groups,
    };
    plan.x = aligned_alloc(64, ceil_div(a->x.cols, LONG_RUN) * plan.padded_rows * stretch_bytes(a->weight.type, a->x.rows));
    if (!plan.x) return false;
    parallel_for(threads, ceil_div(plan.padded_rows, DOT_ROWS), round_task, &plan);
    parallel_for(threads, ceil_div(a->x.rows, plan.block_rows) * plan.tasks_per_block, multiply_task, &plan);
    free(plan.x);
    return true;
}
