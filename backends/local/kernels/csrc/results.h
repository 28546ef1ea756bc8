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
