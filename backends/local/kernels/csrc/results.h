/* Adds the bias and the residual to a group's sums, [row][GROUP_COLUMNS], and writes them out. */
INLINE void write_group(const linear_args *a, idx first_row, idx num_rows, idx first, const float *sums) {
    const idx end = min_idx(first + GROUP_COLUMNS, a->out.cols);
    for (idx r = first_row; r < first_row + num_rows; r++)
        for (idx c = first; c < end; c += LANES) {
            vec y = load(sums + (r - first_row) * GROUP_COLUMNS + c - first);
            if (a->bias.data) y = add(y, load_some(a->bias.data + c, end - c));
            if (a->residual.data) y = add(y, load_some(row(&a->residual, r) + c, end - c));
            store_some(row(&a->out, r) + c, y, end - c);
        }
}
