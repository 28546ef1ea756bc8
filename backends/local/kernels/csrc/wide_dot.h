/* Q8_0 for many rows on AVX2, where 8-bit products overflow, and 16-bit ones are half as many.
 *
 * Winograd's inner product wins that half back with adders that would be idle:
 *     w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1,
 * where the last two terms are summed once for all rows, and once for all outputs. It is exact.
 */

/* In both, a quad is two pairs of 16-bit numbers: its even inputs, then its odd ones. */
typedef struct {
    uint32_t pairs[LONG_RUN / 4][2];
    uint32_t own_products[LONG_RUN / BLOCK];
    float steps[LONG_RUN / BLOCK];
} wide_stretch;

typedef struct {
    part_bits pairs[LONG_RUN / 4][TILE_PARTS][2];
    part_bits minus_own_products[LONG_RUN / BLOCK][TILE_PARTS];
    part steps[LONG_RUN / BLOCK][TILE_PARTS];
} wide_weights;

INLINE part_bits even_bytes(part_bits bytes) { return (part_bits)_mm256_srai_epi16(_mm256_slli_epi16((__m256i)bytes, 8), 8); }
INLINE part_bits odd_bytes(part_bits bytes) { return (part_bits)_mm256_srai_epi16((__m256i)bytes, 8); }
INLINE part_bits add_shorts(part_bits a, part_bits b) { return (part_bits)_mm256_add_epi16((__m256i)a, (__m256i)b); }

INLINE void widen_stretch(const stretch *x, idx num_runs, wide_stretch *to) {
    for (idx run = 0; run < num_runs; run++) {
        const part_bits bytes = ((const loose_bits *)x->values)[run];
        const part_bits even = even_bytes(bytes), odd = odd_bytes(bytes), products = add_halves(even, odd);
        to->steps[run] = x->steps[run];
        to->own_products[run] = 0;
        for (int quad = 0; quad < QUADS; quad++) {
            to->pairs[run * QUADS + quad][0] = even[quad];
            to->pairs[run * QUADS + quad][1] = odd[quad];
            to->own_products[run] += products[quad];
        }
    }
}

INLINE void widen_weights(packed_stretch w, idx num_runs, wide_weights *to) {
    for (idx run = 0; run < num_runs; run++) EACH_TILE_PART {
        part_bits sum = {0};
        UNROLL for (int quad = 0; quad < QUADS; quad++) {
            const part_bits bytes = packed_codes(Q8_0, w, run, 0, quad, p);
            part_bits *pairs = to->pairs[run * QUADS + quad][p];
            pairs[0] = even_bytes(bytes), pairs[1] = odd_bytes(bytes);
            sum -= add_halves(pairs[0], pairs[1]);
        }
        to->minus_own_products[run][p] = sum;
        to->steps[run][p] = packed_step(Q8_0, w, run, 0, p);
    }
}

INLINE void wide_tile(const wide_weights *w, const wide_stretch *x, idx num_runs, float *sums) {
    const int num_rows = DOT_ROWS;
    for (idx run = 0; run < num_runs; run++) {
        part_bits chains[DOT_ROWS][TILE_PARTS];
        EACH_DOT_ROW EACH_TILE_PART chains[r][p] = w->minus_own_products[run][p] - splat_word(x[r].own_products + run);
        UNROLL for (int quad = 0; quad < QUADS; quad++) {
            part_bits even[TILE_PARTS], odd[TILE_PARTS];
            EACH_TILE_PART even[p] = w->pairs[run * QUADS + quad][p][0], odd[p] = w->pairs[run * QUADS + quad][p][1];
            EACH_DOT_ROW {
                const uint32_t *pairs = x[r].pairs[run * QUADS + quad];
                const part_bits x_even = splat_word(pairs), x_odd = splat_word(pairs + 1);
                EACH_TILE_PART chains[r][p] =
                    in_register(chains[r][p] + add_halves(add_shorts(even[p], x_odd), add_shorts(odd[p], x_even)));
            }
        }
        EACH_DOT_ROW EACH_TILE_PART
            SUM(r, p) = part_fma(to_floats(chains[r][p]), w->steps[run][p] * x[r].steps[run], SUM(r, p));
    }
}
