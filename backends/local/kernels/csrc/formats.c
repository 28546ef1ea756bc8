/* From a run as GGUF stores it to its lane of a packed run, and from there to plain numbers. */
#include "formats.h"

#include <math.h>

static inline uint32_t word_at(const void *bytes) {
    uint32_t word;
    memcpy(&word, bytes, 4);
    return word;
}

static inline void put_word(char *lines, idx line, idx lane, uint32_t word) {
    memcpy(lines + line * LINE_BYTES + 4 * lane, &word, 4);
}

/* The four codes of a quad of a block, from a stored run. */
static inline uint32_t stored_quad(const dtype type, const uint8_t *run, int block, int quad) {
    const uint32_t nibbles = 0x0f0f0f0f, ones = 0x01010101;
    switch (type) {
    case Q8_0: return word_at(run + 2 + 4 * quad);
    case Q4_0: return word_at(run + 2 + quad % 4 * 4) >> quad / 4 * 4 & nibbles;
    case MXFP4: return word_at(run + 1 + quad % 4 * 4) >> quad / 4 * 4 & nibbles;
    case Q5_0: /* the product puts each of four neighbouring bits into a byte of its own */
        return (word_at(run + 6 + quad % 4 * 4) >> quad / 4 * 4 & nibbles) |
               ((word_at(run + 2) >> 4 * quad & 15) * 0x00204081 & ones) << 4;
    case Q4_K: return word_at(run + 16 + block / 2 * 32 + 4 * quad) >> block % 2 * 4 & nibbles;
    case Q5_K:
        return (word_at(run + 48 + block / 2 * 32 + 4 * quad) >> block % 2 * 4 & nibbles) |
               (word_at(run + 16 + 4 * quad) >> block & ones) << 4;
    default:
        return (word_at(run + block / 4 * 64 + block % 2 * 32 + 4 * quad) >> block % 4 / 2 * 4 & nibbles) |
               (word_at(run + 128 + block / 4 * 32 + 4 * quad) >> block % 4 * 2 & 3 * ones) << 4;
    }
}

INLINE void pack_as(const dtype type, const uint8_t *stored,
                                                          char *packed, idx lane) {
    const format f = format_of(type);
    const uint8_t *steps = stored + (type == Q6_K ? 208 : 0), *scales = stored + (type == Q6_K ? 192 : 4);
    const idx size = min_idx(f.step_bytes, 2);
    for (idx at = 0; at < f.step_bytes; at += size) memcpy(packed + at * LANES + lane * size, steps + at, size);
    for (int n = 0; n < f.scale_words; n++) put_word(packed + scales_at(f), n, lane, word_at(scales + 4 * n));
    for (int block = 0; block < f.run / BLOCK; block++) {
        uint32_t words[QUADS] = {0};
        _Pragma("GCC unroll 8") for (int quad = 0; quad < QUADS; quad++) {
            const uint32_t codes = stored_quad(type, stored, block, quad), bit = quad * (f.bits - 4);
            if (f.bits == 8) {
                words[quad] = codes;
            } else {
                words[quad / 2] |= (codes & 0x0f0f0f0f) << quad % 2 * 4;
                words[4 + bit / 8] |= (codes >> 4 & 0x03030303) << bit % 8;
            }
        }
        for (int n = 0; n < f.bits; n++) put_word(packed + codes_at(f, block), n, lane, words[n]);
    }
}

void pack_run(dtype type, const uint8_t *stored, char *packed, idx lane) {
    WITH_TYPE(type, pack_as, stored, packed, lane);
}

static float half_at(const char *bytes) {
    uint16_t half;
    memcpy(&half, bytes, 2);
    const int exponent = half >> 10 & 31, fraction = half & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? (float)(1024 + fraction) * (float)(1 << exponent) * 0x1p-25f
                                      : (float)fraction * 0x1p-24f;
    return half >> 15 ? -size : size;
}

INLINE void read_as(const dtype type, const char *packed,
                                                          idx lane, plain_run *run) {
    const format f = format_of(type);
    if (type == MXFP4) { /* half of 2^(byte - 127); the kernels flush subnormal numbers */
        const uint8_t exponent = (uint8_t)packed[lane];
        run->step = exponent < 2 ? 0 : ldexpf(1, exponent - 128);
    } else {
        run->step = half_at(packed + 2 * lane);
    }
    run->min_step = f.has_mins ? half_at(packed + 2 * (LANES + lane)) : 0;

#define WORD(n) word_at(packed + scales_at(f) + (n) * LINE_BYTES + 4 * lane)
    memset(run->scales, 1, sizeof run->scales);
    memset(run->mins, 0, sizeof run->mins);
    if (f.has_mins) {
        memcpy(run->scales, (uint32_t[]){FIRST_SIXES(WORD, 0), LAST_SIXES(WORD, 0)}, 8);
        memcpy(run->mins, (uint32_t[]){FIRST_SIXES(WORD, 1), LAST_SIXES(WORD, 1)}, 8);
    } else {
        for (int n = 0; n < f.scale_words; n++) memcpy(run->scales + 4 * n, &(uint32_t){WORD(n)}, 4);
    }

#define LINE(n) word_at(packed + codes_at(f, block) + (n) * LINE_BYTES + 4 * lane)
    for (int block = 0; block < f.run / BLOCK; block++)
        _Pragma("GCC unroll 8") for (int quad = 0; quad < QUADS; quad++) {
            uint32_t codes = f.bits == 8 ? LINE(quad) : LOW_BITS(LINE, quad);
            if (f.bits == 5 || f.bits == 6) codes |= HIGH_BITS(LINE, quad, f.bits - 4);
            memcpy(run->values + block * BLOCK + 4 * quad, &codes, 4);
        }
    static const int8_t mxfp4[] = {MXFP4_CODES};
    for (int k = 0; k < f.run; k++)
        run->values[k] = (type == MXFP4 ? mxfp4[run->values[k]] : run->values[k]) - f.offset;
}

void read_run(dtype type, const char *packed, idx lane, plain_run *run) {
    WITH_TYPE(type, read_as, packed, lane, run);
}
