/* The inputs of a product with quantised weights: each run of a row by itself, rounded to 8 bits. */

/* LONG_RUN inputs of one row: one long run, or up to eight short ones. */
typedef struct {
    int8_t values[LONG_RUN];
    float steps[LONG_RUN / BLOCK]; /* for each run */
    /* The rest is for the vector kernels; see dot.h. */
    uint32_t starts[LONG_RUN / 16];
    int16_t sums[LONG_RUN / BLOCK], padding[LONG_RUN / BLOCK]; /* to whole lines of the cache */
} stretch;

/* Returns the step. The largest magnitude is found on the bits, so that a NaN reaches the step. */
INLINE float round_run(const float *restrict x, const int count, int8_t *restrict values) {
    int32_t top = 0;
    for (int k = 0; k < count; k++) {
        int32_t bits;
        memcpy(&bits, x + k, 4);
        top = (bits & INT32_MAX) > top ? bits & INT32_MAX : top;
    }
    float largest;
    memcpy(&largest, &top, 4);
    const float inverse = largest > 1e-30f ? 127 / largest : 0;
    for (int k = 0; k < count; k++) {
        const float shifted = x[k] * inverse + 0x1.8p23f; /* the nearest integer is its low bits */
        int32_t bits;
        memcpy(&bits, &shifted, 4);
        values[k] = (int8_t)bits;
    }
    return largest / 127;
}

INLINE int sum_values(const int8_t *values, const int count) {
    int sum = 0;
    for (int k = 0; k < count; k++) sum += values[k];
    return sum;
}

INLINE void round_stretch(const format f, const float *x, idx count, stretch *to) {
    for (idx n = 0; n < count / f.run; n++)
        to->steps[n] = round_run(x + n * f.run, f.run, to->values + n * f.run);
}
