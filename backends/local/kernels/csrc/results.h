/* Adds the bias and the residual to a group's sums, [row][GROUP_COLUMNS], and writes them out.
 * Its panels are those of the columns first, first + stride, ... */
INLINE void write_group(const linear_args *a, idx first_row, idx num_rows, idx first, idx stride,
                        const float *sums) {
    const idx end = min_idx(first + GROUP_PANELS * stride, a->out.cols);
    for (idx r = first_row; r < first_row + num_rows; r++, sums += GROUP_COLUMNS)
        for (idx c = first, p = 0; c < end; c += stride, p++) {
            vec y = load(sums + p * LANES);
            if (a->bias.data) y = add(y, load_some(a->bias.data + c, end - c));
            if (a->residual.data) y = add(y, load_some(row(&a->residual, r) + c, end - c));
            store_some(row(&a->out, r) + c, y, end - c);
        }
}

/* Fetches what `write_group` will touch for neighbouring panels, so that it need not wait. */
INLINE void fetch_results(const linear_args *a, idx first_row, const int num_rows, idx first) {
    for (idx r = first_row; r < min_idx(first_row + num_rows, a->out.rows); r++)
        for (idx c = first; c < min_idx(first + GROUP_COLUMNS, a->out.cols); c += LANES) {
            __builtin_prefetch(row(&a->out, r) + c, 1, 2);
            if (a->residual.data) __builtin_prefetch(row(&a->residual, r) + c, 0, 2);
        }
}
