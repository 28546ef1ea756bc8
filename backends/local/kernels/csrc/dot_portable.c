/* The definition of the product with quantised weights. Every dot_*.c gives these very bits.
 *
 * Within a run everything is summed in integers, where order does not matter. The runs are then
 * added to the output in fp32, from first to last.
 */
#include <math.h>
#include <stdlib.h>

#include "formats.h"

#include "activations.h"

typedef struct {
    const linear_args *args;
    stretch *x; /* [row][stretch] */
    idx num_stretches;
} portable_plan;

INLINE float add_run(const format f, const plain_run *w, const stretch *x, idx run, float sum) {
    const int8_t *values = x->values + run * f.run;
    int32_t total = 0;
    for (int first = 0; first < f.run; first += f.scale_inputs) {
        int32_t dot = 0;
        for (int k = first; k < first + f.scale_inputs; k++) dot += w->values[k] * values[k];
        total += w->scales[first / f.scale_inputs] * dot;
    }
    sum = fmaf((float)total, w->step * x->steps[run], sum);
    if (!f.has_mins) return sum;
    int32_t mins = 0;
    for (int block = 0; block < f.run / BLOCK; block++) mins += w->mins[block] * sum_values(values + block * BLOCK, BLOCK);
    return fmaf(-(float)mins, w->min_step * x->steps[run], sum);
}

INLINE void multiply_output(const dtype type, const portable_plan *plan, idx output) {
    const linear_args *a = plan->args;
    const format f = format_of(type);
    const char *panel = a->weight.data + output / LANES * panel_bytes(type, a->x.cols);
    for (idx r = 0; r < a->x.rows; r++) row(&a->out, r)[output] = 0;
    for (idx k = 0; k < a->x.cols; k += f.run) {
        plain_run w;
        read_run(type, panel + k / f.run * run_bytes(f), output % LANES, &w);
        for (idx r = 0; r < a->x.rows; r++) {
            float *sum = row(&a->out, r) + output;
            *sum = add_run(f, &w, plan->x + r * plan->num_stretches + k / LONG_RUN, k % LONG_RUN / f.run, *sum);
        }
    }
    for (idx r = 0; r < a->x.rows; r++) {
        if (a->bias.data) row(&a->out, r)[output] += a->bias.data[output];
        if (a->residual.data) row(&a->out, r)[output] += row(&a->residual, r)[output];
    }
}

static void multiply_panel(const void *context, idx panel, int worker) {
    const portable_plan *plan = context;
    for (idx output = panel * LANES; output < min_idx((panel + 1) * LANES, plan->args->out.cols); output++)
        WITH_TYPE(plan->args->weight.type, multiply_output, plan, output);
}

static void round_row(const void *context, idx r, int worker) {
    const portable_plan *plan = context;
    const rows *x = &plan->args->x;
    for (idx k = 0; k < x->cols; k += LONG_RUN)
        round_stretch(format_of(plan->args->weight.type), row(x, r) + k, min_idx(LONG_RUN, x->cols - k),
                      plan->x + r * plan->num_stretches + k / LONG_RUN);
}

static bool quantised_linear(const linear_args *a, int threads) {
    const idx num_stretches = ceil_div(a->x.cols, LONG_RUN);
    const portable_plan plan = {a, malloc(a->x.rows * num_stretches * sizeof(stretch)), num_stretches};
    if (!plan.x) return false;
    parallel_for(threads, a->x.rows, round_row, &plan);
    parallel_for(threads, ceil_div(a->out.cols, LANES), multiply_panel, &plan);
    free(plan.x);
    return true;
}

const dot_table portable_dot = {"portable", quantised_linear};
