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
    stretch *x; /* [stretch][padded_rows] */
    idx padded_rows, block_rows, groups_per_task, tasks_per_block;
} dot_plan;

INLINE void round_rows(const dtype type, const dot_plan *plan, idx first_row) {
    const rows *x = &plan->args->x;
    for (idx r = first_row; r < min_idx(first_row + DOT_ROWS, plan->padded_rows); r++)
        for (idx k = 0; k < x->cols; k += LONG_RUN) {
            stretch *to = plan->x + k / LONG_RUN * plan->padded_rows + r;
            const idx count = min_idx(LONG_RUN, x->cols - k);
            round_stretch(format_of(type), row(x, min_idx(r, x->rows - 1)) + k, count, to);
            for (idx n = 0; code_offset(type) && n < count / chain_inputs(type); n++)
                to->starts[n] = chain_start(type, to->values + n * chain_inputs(type));
        }
}

static void round_task(const void *context, idx index, int worker) {
    const dot_plan *plan = context;
    WITH_TYPE(plan->args->weight.type, round_rows, plan, index * DOT_ROWS);
}

INLINE packed_stretch weights_at(const dtype type, const matrix *m, idx column, idx k) {
    const idx size = panel_bytes(type, m->inputs);
    return (packed_stretch){m->data + column / LANES * size + panel_bytes(type, k), size};
}

INLINE void multiply_few(const dtype type, const dot_plan *plan, idx first_column, float *sums) {
    const linear_args *a = plan->args;
    for (idx k = 0; k < a->x.cols; k += LONG_RUN)
        for (idx c = 0; c < GROUP_COLUMNS; c += TILE_COLUMNS)
            for (idx r = 0; r < a->x.rows; r += DOT_ROWS) {
                const packed_stretch w = weights_at(type, &a->weight, first_column + c, k);
                const stretch *x = plan->x + k / LONG_RUN * plan->padded_rows + r;
                const idx num_runs = min_idx(LONG_RUN, a->x.cols - k) / format_of(type).run;
                float *to = sums + r * GROUP_COLUMNS + c;
                switch (a->x.rows - r) {
                case 1: dot_tile(type, 1, false, w, NULL, x, num_runs, to); break;
                case 2: dot_tile(type, 2, false, w, NULL, x, num_runs, to); break;
                case 3: dot_tile(type, 3, false, w, NULL, x, num_runs, to); break;
                default: dot_tile(type, DOT_ROWS, false, w, NULL, x, num_runs, to);
                }
            }
}

INLINE void multiply_many(const dtype type, const dot_plan *plan, idx first_column, idx first_row,
                          idx num_rows, float *sums) {
    const linear_args *a = plan->args;
    unpacked_stretch ready[GROUP_TILES];
    for (idx k = 0; k < a->x.cols; k += LONG_RUN) {
        const stretch *x = plan->x + k / LONG_RUN * plan->padded_rows + first_row;
        const idx num_runs = min_idx(LONG_RUN, a->x.cols - k) / format_of(type).run;
        for (idx t = 0; t < GROUP_TILES; t++)
            unpack_stretch(type, weights_at(type, &a->weight, first_column + t * TILE_COLUMNS, k), num_runs, ready + t);
        for (idx r = 0; r < num_rows; r += DOT_ROWS)
            for (idx t = 0; t < GROUP_TILES; t++)
                dot_tile(type, DOT_ROWS, true, (packed_stretch){0}, ready + t, x + r, num_runs,
                         sums + r * GROUP_COLUMNS + t * TILE_COLUMNS);
    }
}

static void multiply_task(const void *context, idx index, int worker) {
    const dot_plan *plan = context;
    const linear_args *a = plan->args;
    const idx first_row = index / plan->tasks_per_block * plan->block_rows;
    const idx num_rows = min_idx(plan->block_rows, a->x.rows - first_row);
    const idx columns = plan->groups_per_task * GROUP_COLUMNS, first = index % plan->tasks_per_block * columns;
    float sums[TASK_ROWS * GROUP_COLUMNS] __attribute__((aligned(64)));
    for (idx c = first; c < min_idx(first + columns, a->out.cols); c += GROUP_COLUMNS) {
        memset(sums, 0, round_up(num_rows, DOT_ROWS) * GROUP_COLUMNS * sizeof(float));
        if (a->x.rows <= MOST_PACKED_ROWS) {
            WITH_TYPE(a->weight.type, multiply_few, plan, c, sums);
        } else {
            WITH_TYPE(a->weight.type, multiply_many, plan, c, first_row, num_rows, sums);
        }
        write_group(a, first_row, num_rows, c, sums);
    }
}

static bool quantised_linear(const linear_args *a, int threads) {
    const idx groups = ceil_div(a->out.cols, GROUP_COLUMNS), num_blocks = ceil_div(a->x.rows, TASK_ROWS);
    dot_plan plan = {
        .args = a,
        .padded_rows = a->x.rows <= MOST_PACKED_ROWS ? a->x.rows : round_up(a->x.rows, DOT_ROWS),
        .block_rows = round_up(ceil_div(a->x.rows, num_blocks), DOT_ROWS),
        .groups_per_task = a->x.rows <= MOST_PACKED_ROWS ? max_idx(1, groups / (16 * threads)) : 1,
    };
    plan.tasks_per_block = ceil_div(groups, plan.groups_per_task);
    plan.x = aligned_alloc(64, ceil_div(a->x.cols, LONG_RUN) * plan.padded_rows * sizeof(stretch));
    if (!plan.x) return false;
    parallel_for(threads, ceil_div(plan.padded_rows, DOT_ROWS), round_task, &plan);
    parallel_for(threads, ceil_div(a->x.rows, plan.block_rows) * plan.tasks_per_block, multiply_task, &plan);
    free(plan.x);
    return true;
}
