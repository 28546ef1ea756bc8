/* The register tile that the matrix product and both halves of attention are made of. */
enum { TILE_ROWS = 6 };

/* As many panels as keep a tile's sums in registers, and enough to hide the latency of a sum. */
#define TILE_PANELS(num_rows) (4 >> (PARTS > 1) * (((num_rows) > 1) + ((num_rows) > 3)))

/* Calls function(n, ...) with n a constant, so that the tile's loops unroll. */
#define WITH_ROWS(num_rows, function, ...)        \
    switch (num_rows) {                           \
    case 1: function(1, __VA_ARGS__); break;      \
    case 2: function(2, __VA_ARGS__); break;      \
    case 3: function(3, __VA_ARGS__); break;      \
    case 4: function(4, __VA_ARGS__); break;      \
    case 5: function(5, __VA_ARGS__); break;      \
    default: function(TILE_ROWS, __VA_ARGS__);    \
    }

#define EACH_ROW UNROLL for (int r = 0; r < num_rows; r++)
#define EACH_PANEL UNROLL for (int p = 0; p < TILE_PANELS(num_rows); p++)

typedef vec tile[TILE_ROWS][GROUP_PANELS];

INLINE void tile_clear(const int num_rows, tile sums) {
    EACH_ROW EACH_PANEL sums[r][p] = splat(0);
}

/* sums[r][p] += x[r][k] * panels[p][k], for k = 0, 1, ... in that order. A panel's vectors lie
 * `step_bytes` apart. Memory `ahead_bytes` past each is fetched early, unless that is 0. */
INLINE void tile_accumulate(const int num_rows, tile sums, const float *x, idx x_stride,
                            const char *const panels[GROUP_PANELS], idx step_bytes, idx depth,
                            const dtype type, idx ahead_bytes) {
    _Pragma("GCC unroll 2") for (idx k = 0; k < depth; k++) {
        EACH_PANEL {
            const char *at = panels[p] + k * step_bytes;
            if (ahead_bytes) __builtin_prefetch((const void *)((uintptr_t)at + ahead_bytes));
            vec w = type == BF16   ? load_bf16(at)
                    : type == FP16 ? load_fp16(at)
                                   : load((const float *)at);
            EACH_ROW sums[r][p] = mul_add(splat(x[r * x_stride + k]), w, sums[r][p]);
        }
    }
}
