/* Keys and values as a page holds them. Attention reads only these, also for the newest tokens. */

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

/* sums[r][p] += queries[r] . (the keys of heads[p]). With `fetches`, it fetches their values early. */
INLINE void add_scores(const int num_rows, const dtype kv, const bool fetches, tile sums, const float *queries,
                       idx size, const char *const heads[GROUP_PANELS]) {
    const idx ahead_bytes = fetches ? values_at(kv, size) | 1 : 0; /* | 1: known not to be 0 */
    if (kv != Q8_0) {
        tile_accumulate(num_rows, sums, queries, size, heads, LANES * item_bytes(kv), size, kv, ahead_bytes);
        return;
    }
    for (idx first = 0; first < size; first += KV_BLOCK) {
        vec steps[GROUP_PANELS];
        EACH_PANEL steps[p] = load_fp16(heads[p] + steps_at(size, false, first));
        for (idx d = first; d < min_idx(first + KV_BLOCK, size); d++) EACH_PANEL {
            if (fetches) __builtin_prefetch(heads[p] + d * LANES + ahead_bytes);
            const vec keys = mul(load_int8(heads[p] + d * LANES), steps[p]);
            EACH_ROW sums[r][p] = mul_add(splat(queries[r * size + d]), keys, sums[r][p]);
        }
    }
}

/* sums[r][p] += weights[r] . (a head's values from dimension dims[p] on), over `count` tokens. */
INLINE void add_values(const int num_rows, const dtype kv, tile sums, const float *weights, idx weights_stride,
                       const char *head, idx size, const idx dims[GROUP_PANELS], idx count) {
    const idx token_bytes = round_up(size, LANES) * item_bytes(kv);
    const char *panels[GROUP_PANELS];
    EACH_PANEL panels[p] = head + values_at(kv, size) + dims[p] * item_bytes(kv);
    if (kv != Q8_0) {
        tile_accumulate(num_rows, sums, weights, weights_stride, panels, token_bytes, count, kv, 0);
        return;
    }
    float steps[GROUP_PANELS][PAGE_TOKENS];
    EACH_PANEL store(steps[p], load_fp16(head + steps_at(size, true, dims[p])));
    for (idx t = 0; t < count; t++) EACH_PANEL {
        const vec values = mul(load_int8(panels[p] + t * token_bytes), splat(steps[p][t]));
        EACH_ROW sums[r][p] = mul_add(splat(weights[r * weights_stride + t]), values, sums[r][p]);
    }
}
