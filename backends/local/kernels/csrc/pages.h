/* Keys and values as a page holds them. Attention reads only these, also for the newest tokens. */

enum {
    WINDOW = 256, /* see attention.h */
    WINDOW_PAGES = WINDOW / PAGE_TOKENS,
    SCORE_STRIDE = WINDOW + 3 * LANES, /* a tile of four pages may begin at a window's last */
};

/* Calls function(kv, ...) with the pages' type as a constant. */
#define WITH_KV(kv, function, ...)                 \
    switch (kv) {                                  \
    case FP16: function(FP16, __VA_ARGS__); break; \
    case Q8_0: function(Q8_0, __VA_ARGS__); break; \
    default: function(FP32, __VA_ARGS__);          \
    }

/* One KV head's part of a page; see attention_args. */
INLINE char *page_head(const attention_args *a, const span *s, idx page, idx head) {
    return (char *)row(&a->cache, a->table[s->first_page + page]) + head * head_bytes(a->kv, a->head_size);
}

INLINE idx values_at(const dtype kv, idx size) { return PAGE_TOKENS * size * item_bytes(kv); }

/* Q8_0 alone: the fp16 steps, [token], of the keys' or the values' block that holds dimension d. */
INLINE idx steps_at(idx size, bool of_values, idx d) {
    const idx block = of_values * ceil_div(size, KV_BLOCK) + d / KV_BLOCK;
    return PAGE_TOKENS * (size + round_up(size, LANES) + 2 * block);
}

INLINE vec load_items(const dtype kv, const char *from, vec steps) {
    return kv == Q8_0 ? mul(load_int8(from), steps) : kv == FP16 ? load_fp16(from) : load((const float *)from);
}

/* Pages lie scattered, and the processor cannot foresee them. While one window is computed, the
 * next is therefore fetched, a line from each of four pages in turn, which memory serves fastest. */
typedef struct {
    const char *const *heads, *const *end;
    idx at, head_bytes;
} page_fetcher;

INLINE void fetch_lines(page_fetcher *ahead) {
    if (ahead->heads >= ahead->end) return;
    UNROLL for (int n = 0; n < 4; n++) __builtin_prefetch(ahead->heads[n] + ahead->at);
    if ((ahead->at += 64) >= ahead->head_bytes) ahead->at = 0, ahead->heads += 4;
}

/* The steps in which a tile reads four lines. */
#define FETCH_STEPS(num_rows, kv) (size_t)(16 / TILE_PANELS(num_rows) / item_bytes(kv))

/* Writes x[0..count) to the items first, first + stride, ... of `to`. x is padded with zeros to
 * whole blocks. For Q8_0, the blocks' steps go to `steps`, PAGE_TOKENS apart. */
INLINE void write_items(const dtype kv, const float *x, idx count, char *to, idx first, idx stride,
                        uint16_t *steps) {
    for (idx d = 0; d < count; d += KV_BLOCK) {
        uint16_t halves[KV_BLOCK];
        int8_t bytes[KV_BLOCK];
        if (kv == FP16)
            for (idx i = 0; i < KV_BLOCK; i += LANES) store_fp16(halves + i, load(x + d + i));
        if (kv == Q8_0) {
            store_fp16(halves, splat(round_run(x + d, KV_BLOCK, bytes)));
            steps[d / KV_BLOCK * PAGE_TOKENS] = halves[0];
        }
        const char *items = kv == FP32 ? (const char *)(x + d) : kv == FP16 ? (char *)halves : (char *)bytes;
        for (idx i = 0; i < min_idx(KV_BLOCK, count - d); i++)
            memcpy(to + (first + (d + i) * stride) * item_bytes(kv), items + i * item_bytes(kv), item_bytes(kv));
    }
}

INLINE void write_token(const dtype kv, char *head, idx size, idx token, const float *key, const float *value) {
    const idx padded = round_up(size, LANES);
    write_items(kv, key, size, head, token, PAGE_TOKENS,
                kv == Q8_0 ? (uint16_t *)(head + steps_at(size, false, 0)) + token : NULL);
    write_items(kv, value, padded, head + values_at(kv, size), token * padded, 1,
                kv == Q8_0 ? (uint16_t *)(head + steps_at(size, true, 0)) + token : NULL);
}

/* Widens one head's keys of a page to [size][PAGE_TOKENS]. */
INLINE void widen_keys(const dtype kv, const char *head, idx size, float *to) {
    for (idx first = 0; first < size; first += KV_BLOCK) {
        const vec steps = kv == Q8_0 ? load_fp16(head + steps_at(size, false, first)) : splat(1);
        _Pragma("GCC unroll 4") for (idx d = first; d < min_idx(first + KV_BLOCK, size); d++)
            store(to + d * LANES, load_items(kv, head + d * LANES * item_bytes(kv), steps));
    }
}

/* Widens the dimensions d..d+LANES of its values to [PAGE_TOKENS][LANES]. */
INLINE void widen_values(const dtype kv, const char *head, idx size, idx d, float *to) {
    const char *first = head + values_at(kv, size) + d * item_bytes(kv);
    float steps[PAGE_TOKENS] = {0};
    if (kv == Q8_0) store(steps, load_fp16(head + steps_at(size, true, d)));
    _Pragma("GCC unroll 4") for (idx t = 0; t < PAGE_TOKENS; t++)
        store(to + t * LANES, load_items(kv, first + t * round_up(size, LANES) * item_bytes(kv), splat(steps[t])));
}

/* sums[r][p] += queries[r] . (the keys of heads[p]), as they are stored. */
INLINE void add_scores(const int num_rows, const dtype kv, tile sums, const float *queries, idx size,
                       const char *const heads[GROUP_PANELS], page_fetcher *ahead) {
    for (idx first = 0; first < size; first += KV_BLOCK) {
        vec steps[GROUP_PANELS];
        EACH_PANEL steps[p] = kv == Q8_0 ? load_fp16(heads[p] + steps_at(size, false, first)) : splat(1);
        for (idx d = first; d < min_idx(first + KV_BLOCK, size); d++) {
            if (d % FETCH_STEPS(num_rows, kv) == 0) fetch_lines(ahead);
            EACH_PANEL {
                const vec keys = load_items(kv, heads[p] + d * LANES * item_bytes(kv), steps[p]);
                EACH_ROW sums[r][p] = mul_add(splat(queries[r * size + d]), keys, sums[r][p]);
            }
        }
    }
}

/* sums[r][p] += weights[r] . (a head's values from dimension dims[p] on), over `count` tokens. */
INLINE void add_values(const int num_rows, const dtype kv, tile sums, const float *weights, const char *head,
                       idx size, const idx dims[GROUP_PANELS], idx count, page_fetcher *ahead) {
    const idx token_bytes = round_up(size, LANES) * item_bytes(kv);
    const char *values = head + values_at(kv, size);
    float steps[GROUP_PANELS][PAGE_TOKENS];
    if (kv == Q8_0) EACH_PANEL store(steps[p], load_fp16(head + steps_at(size, true, dims[p])));
    for (idx t = 0; t < count; t++, values += token_bytes) {
        if (t % FETCH_STEPS(num_rows, kv) == 0) fetch_lines(ahead);
        EACH_PANEL {
            const vec some = load_items(kv, values + dims[p] * item_bytes(kv), splat(kv == Q8_0 ? steps[p][t] : 1));
            EACH_ROW sums[r][p] = mul_add(splat(weights[r * SCORE_STRIDE + t]), some, sums[r][p]);
        }
    }
}
