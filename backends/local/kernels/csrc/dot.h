/* The register tile of the product with quantised weights; dot_portable.c defines its result.
 *
 * A tile is a few rows by TILE_PARTS registers of outputs, over one stretch of inputs. Codes are
 * multiplied as they are: a chain starts at minus the offset times the sum of its inputs.
 */
enum {
    TILE_PARTS = PART_LANES == 8 ? 2 : 4,
    TILE_COLUMNS = TILE_PARTS * PART_LANES,
    DOT_ROWS = 4,
    PAIRS = LONG_RUN / BLOCK / 2,
};

#define EACH_DOT_ROW UNROLL for (int r = 0; r < num_rows; r++)
#define EACH_TILE_PART UNROLL for (int p = 0; p < TILE_PARTS; p++)

/* A stretch of a tile's weights with all bits picked apart, for when many rows will read it. */
typedef struct {
    part_bits codes[LONG_RUN / 4][TILE_PARTS], factors[LONG_RUN / 16][TILE_PARTS], mins[PAIRS][TILE_PARTS];
    part steps[LONG_RUN / BLOCK][TILE_PARTS], min_steps[TILE_PARTS];
} unpacked_stretch;

/* The same stretch as it is packed: where its first panel begins, and how far apart panels lie. */
typedef struct {
    const char *first;
    idx panel_bytes;
} packed_stretch;

/* Memory is half as fast again when four streams are asked for a line each in turn, whatever the
 * order in which they are used. So the weights to come are fetched that way, a little at a time. */
typedef struct {
    uintptr_t next, goal;
    idx panel_bytes, pace_bytes;
} prefetcher;

INLINE void fetch_more(prefetcher *ahead) {
    for (ahead->goal += ahead->pace_bytes; ahead->next < ahead->goal; ahead->next += LINE_BYTES)
        UNROLL for (int p = 0; p < GROUP_PANELS; p++)
            __builtin_prefetch((const void *)(ahead->next + p * ahead->panel_bytes));
}

INLINE const char *run_start(const format f, packed_stretch w, idx run, int p) {
    return w.first + p / PARTS * w.panel_bytes + run * run_bytes(f);
}

INLINE part_bits part_of_line(const char *lines, idx line, int p) {
    return ((const loose_bits *)(lines + line * LINE_BYTES))[p % PARTS];
}

INLINE part_bits packed_codes(const dtype type, packed_stretch w, idx run, idx block, int quad, int p) {
    static const uint8_t mxfp4[] = {MXFP4_CODES};
    const format f = format_of(type);
    const char *lines = run_start(f, w, run, p) + codes_at(f, block);
#define LINE(n) part_of_line(lines, n, p)
    if (type == Q8_0) return LINE(quad) ^ code_offset(type) * 0x01010101u;
    if (type == MXFP4) return look_up(mxfp4, LOW_BITS(LINE, quad));
    return f.bits == 4 ? LOW_BITS(LINE, quad) : LOW_BITS(LINE, quad) | HIGH_BITS(LINE, quad, f.bits - 4);
}

/* The word of a long run that holds scale n, or with `which` = 1 min n, as its byte n % 4. */
INLINE part_bits scale_word(const format f, packed_stretch w, int which, int n, int p) {
#define WORD(line) part_of_line(run_start(f, w, 0, p) + scales_at(f), line, p)
    if (!f.has_mins) return WORD(n / 4);
    return n < 4 ? FIRST_SIXES(WORD, which) : LAST_SIXES(WORD, which);
}

INLINE part_bits packed_factor(const format f, packed_stretch w, int n, int p) {
    return factor_of(scale_word(f, w, 0, n, p), n % 4);
}

/* Mins as pairs of 16-bit numbers: those of the blocks 0 and 2, 1 and 3, 4 and 6, 5 and 7. */
INLINE part_bits packed_mins(const format f, packed_stretch w, int n, int p) {
    return scale_word(f, w, 1, 2 * n, p) >> n % 2 * 8 & 0x00ff00ff;
}

/* Where the chains of `count` inputs start, and the sums of their blocks, paired likewise. */
INLINE void sum_stretch(const dtype type, idx count, stretch *x) {
    for (idx n = 0; code_offset(type) && n < count / chain_inputs(type); n++)
        x->starts[n] = chain_start(type, x->values + n * chain_inputs(type));
    for (int n = 0; format_of(type).has_mins && n < LONG_RUN / BLOCK; n++)
        x->sums[n] = (int16_t)sum_values(x->values + (n / 4 * 4 + n % 2 * 2 + n / 2 % 2) * BLOCK, BLOCK);
}

/* With `which` = 1, the min's step. */
INLINE part packed_step(const dtype type, packed_stretch w, idx run, int which, int p) {
    const char *steps = run_start(format_of(type), w, run, p);
    if (type != MXFP4) return part_fp16((const uint16_t *)steps + which * LANES + p % PARTS * PART_LANES);
    const part_ints exponents = (part_ints)(part_int8((const int8_t *)steps + p % PARTS * PART_LANES) & 0xff);
    return (part)((part_bits)((exponents - 1) & (exponents > 0)) << 23);
}

INLINE void unpack_stretch(const dtype type, packed_stretch w, idx num_runs, unpacked_stretch *to) {
    const format f = format_of(type);
    for (idx run = 0; run < num_runs; run++) {
        for (idx block = 0; block < f.run / BLOCK; block++)
            UNROLL for (int quad = 0; quad < QUADS; quad++) EACH_TILE_PART
                to->codes[(run + block) * QUADS + quad][p] = packed_codes(type, w, run, block, quad, p);
        EACH_TILE_PART to->steps[run][p] = packed_step(type, w, run, 0, p);
    }
    if (f.scale_words)
        UNROLL for (int n = 0; n < f.run / f.scale_inputs; n++) EACH_TILE_PART to->factors[n][p] = packed_factor(f, w, n, p);
    if (!f.has_mins) return;
    UNROLL for (int n = 0; n < PAIRS; n++) EACH_TILE_PART to->mins[n][p] = packed_mins(f, w, n, p);
    EACH_TILE_PART to->min_steps[p] = packed_step(type, w, 0, 1, p);
}

/* Adds a stretch's runs to sums[row][GROUP_COLUMNS]. It reads `ready`, or if that is NULL, `w`.
 * There is either one run or one block in each, so `run + block` numbers the stretch's blocks. */
INLINE void dot_tile(const dtype type, const int num_rows, const bool is_unpacked, packed_stretch w,
                     const unpacked_stretch *ready, const stretch *x, idx num_runs, float *sums,
                     prefetcher *ahead) {
    const format f = format_of(type);
    const int chain_quads = chain_inputs(type) / 4;
#define SUM(r, p) ((part *)(sums + (r) * GROUP_COLUMNS))[p]
    for (idx run = 0; run < (f.run == BLOCK ? num_runs : 1); run++) {
        part_bits totals[DOT_ROWS][TILE_PARTS], chains[DOT_ROWS][TILE_PARTS];
        EACH_DOT_ROW EACH_TILE_PART totals[r][p] = (part_bits){0};
        _Pragma("GCC unroll 1") for (idx block = 0; block < f.run / BLOCK; block++)
            UNROLL for (int quad = 0; quad < QUADS; quad++) {
                const idx at = (run + block) * QUADS + quad;
                const idx chain = (run + block) * (QUADS / chain_quads) + quad / chain_quads;
                part_bits codes[TILE_PARTS];
                if (!is_unpacked && quad == 0) fetch_more(ahead);
                EACH_TILE_PART codes[p] = is_unpacked ? in_register(ready->codes[at][p]) : packed_codes(type, w, run, block, quad, p);
                EACH_DOT_ROW {
                    if (quad % chain_quads == 0)
                        EACH_TILE_PART chains[r][p] = code_offset(type) ? splat_word(x[r].starts + chain) : (part_bits){0};
                    const part_bits four = splat_word(x[r].values + 4 * at);
                    EACH_TILE_PART chains[r][p] = chain_add(type, chains[r][p], codes[p], four);
                }
                if ((quad + 1) % chain_quads) continue;
                const int n = block * (BLOCK / f.scale_inputs) + 4 * quad / f.scale_inputs;
                EACH_TILE_PART {
                    if (!f.scale_words) {
                        EACH_DOT_ROW totals[r][p] = chain_total(type, chains[r][p]);
                        continue;
                    }
                    const part_bits factor = is_unpacked ? ready->factors[n][p] : packed_factor(f, w, n, p);
                    EACH_DOT_ROW totals[r][p] += chain_times(chains[r][p], factor);
                }
            }
        EACH_TILE_PART {
            const part step = is_unpacked ? ready->steps[run][p] : packed_step(type, w, run, 0, p);
            EACH_DOT_ROW SUM(r, p) = part_fma(to_floats(totals[r][p]), step * x[r].steps[run], SUM(r, p));
            if (!f.has_mins) continue;
            part_bits mins[DOT_ROWS] = {0};
            UNROLL for (int n = 0; n < PAIRS; n++) {
                const part_bits pair = is_unpacked ? ready->mins[n][p] : packed_mins(f, w, n, p);
                EACH_DOT_ROW mins[r] = add_pairs(mins[r], pair, splat_word(x[r].sums + 2 * n));
            }
            const part min_step = is_unpacked ? ready->min_steps[p] : packed_step(type, w, 0, 1, p);
            EACH_DOT_ROW SUM(r, p) = part_fma(-to_floats(mins[r]), min_step * x[r].steps[0], SUM(r, p));
        }
    }
}
