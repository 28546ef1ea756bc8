/* out = x @ weight.T + bias + residual, the weights widened to fp32 in registers. */
enum {
    BLOCK_BYTES = 192 * 1024, /* the rows of x that one task keeps in L2 */
    WEIGHTS_AHEAD_BYTES = 1024,
    TURN_INPUTS = 48,
};

typedef struct {
    const linear_args *args;
    idx block_rows, groups_per_task, tasks_per_block;
} linear_plan;

INLINE void linear_tile(const int num_rows, const linear_args *a, idx first_row, idx group,
                        const dtype type) {
    const idx step_bytes = LANES * item_bytes(type), depth = a->weight.inputs;
    const char *weights = a->weight.data + group * GROUP_PANELS * depth * step_bytes;
    float results[TILE_ROWS][GROUP_COLUMNS] __attribute__((aligned(64)));
    /* Four rows wait for memory, which is faster in several streams than in one. Their panels
     * therefore take turns, with the sums kept in `results` meanwhile. */
    const idx turn = num_rows == 4 ? TURN_INPUTS : depth;
    for (idx k = 0; k < depth; k += turn)
        for (idx panel = 0; panel < GROUP_PANELS; panel += TILE_PANELS(num_rows)) {
            const char *panels[GROUP_PANELS];
            tile sums;
            EACH_PANEL panels[p] = weights + ((panel + p) * depth + k) * step_bytes;
            tile_clear(num_rows, sums);
            if (turn < depth && k)
                EACH_ROW EACH_PANEL sums[r][p] = load(results[r] + (panel + p) * LANES);
            tile_accumulate(num_rows, sums, row(&a->x, first_row) + k, a->x.stride, panels,
                            step_bytes, min_idx(turn, depth - k), type, WEIGHTS_AHEAD_BYTES);
            EACH_ROW EACH_PANEL store(results[r] + (panel + p) * LANES, sums[r][p]);
        }
    write_group(a, first_row, num_rows, group * GROUP_COLUMNS, LANES, results[0]);
}

INLINE void linear_task(const linear_plan *plan, idx index, const dtype type) {
    const linear_args *a = plan->args;
    const idx first_row = index / plan->tasks_per_block * plan->block_rows;
    const idx end_row = min_idx(first_row + plan->block_rows, a->x.rows);
    const idx first_group = index % plan->tasks_per_block * plan->groups_per_task;
    const idx end_group =
        min_idx(first_group + plan->groups_per_task, ceil_div(a->out.cols, GROUP_COLUMNS));
    for (idx group = first_group; group < end_group; group++)
        for (idx r = first_row; r < end_row; r += TILE_ROWS)
            WITH_ROWS(end_row - r, linear_tile, a, r, group, type);
}

static void linear_fp32(const void *plan, idx index, int worker) { linear_task(plan, index, FP32); }
static void linear_bf16(const void *plan, idx index, int worker) { linear_task(plan, index, BF16); }
static void linear_fp16(const void *plan, idx index, int worker) { linear_task(plan, index, FP16); }

static bool linear(const linear_args *a, int threads) {
    static const task_fn tasks[] = {[FP32] = linear_fp32, [BF16] = linear_bf16, [FP16] = linear_fp16};
    const idx fitting = max_idx(BLOCK_BYTES / (a->x.cols * 4), 4 * TILE_ROWS);
    const idx block_rows = round_up(ceil_div(a->x.rows, ceil_div(a->x.rows, fitting)), TILE_ROWS);
    const idx groups = ceil_div(a->out.cols, GROUP_COLUMNS);
    const idx groups_per_task = max_idx(1, groups / (16 * threads));
    const linear_plan plan = {a, block_rows, groups_per_task, ceil_div(groups, groups_per_task)};
    parallel_for(threads, ceil_div(a->x.rows, block_rows) * plan.tasks_per_block,
                 tasks[a->weight.type], &plan);
    return true;
}
