/* A logical vector of LANES floats, made of as many machine registers as that takes.
 *
 * Sums across lanes always follow the same tree, so every instruction set with a fused
 * multiply-add gives the same bits. The including file sets PART_LANES, the register width.
 */
#define UNROLL _Pragma("GCC unroll 16")
#define PARTS (LANES / PART_LANES)
#define EACH_PART UNROLL for (int i = 0; i < PARTS; i++)

typedef float part __attribute__((vector_size(PART_LANES * 4)));
typedef uint32_t part_bits __attribute__((vector_size(PART_LANES * 4)));
typedef int32_t part_ints __attribute__((vector_size(PART_LANES * 4)));
typedef float loose_part __attribute__((vector_size(PART_LANES * 4), aligned(4), may_alias));
typedef uint32_t loose_bits __attribute__((vector_size(PART_LANES * 4), aligned(2), may_alias));
typedef struct {
    part p[PARTS];
} vec;

INLINE part part_select(part_bits mask, part yes, part no) {
    return (part)((mask & (part_bits)yes) | (~mask & (part_bits)no));
}

#if defined(ISA_AVX512)
INLINE part part_fma(part a, part b, part c) { return _mm512_fmadd_ps(a, b, c); }
INLINE part part_max(part a, part b) { return _mm512_max_ps(a, b); }
INLINE part part_fp16(const uint16_t *h) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)h));
}
INLINE void part_to_fp16(uint16_t *h, part x) {
    _mm256_storeu_si256((__m256i *)h, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE part_bits part_int8(const int8_t *bytes) {
    return (part_bits)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)bytes));
}
#elif defined(ISA_AVX2)
INLINE part part_fma(part a, part b, part c) { return _mm256_fmadd_ps(a, b, c); }
INLINE part part_max(part a, part b) { return _mm256_max_ps(a, b); }
INLINE part part_fp16(const uint16_t *h) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)h));
}
INLINE void part_to_fp16(uint16_t *h, part x) {
    _mm_storeu_si128((__m128i *)h, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE part_bits part_int8(const int8_t *bytes) {
    return (part_bits)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
}
#elif defined(ISA_NEON)
INLINE part part_fma(part a, part b, part c) { return vfmaq_f32(c, a, b); }
INLINE part part_max(part a, part b) { return vmaxq_f32(a, b); }
INLINE part part_fp16(const uint16_t *h) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(h))); }
INLINE void part_to_fp16(uint16_t *h, part x) { vst1_u16(h, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
INLINE part_bits part_int8(const int8_t *bytes) {
    uint32_t four;
    memcpy(&four, bytes, 4);
    return (part_bits)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
}
#else
INLINE part part_fma(part a, part b, part c) {
#ifdef __FP_FAST_FMAF
    for (int j = 0; j < PART_LANES; j++) c[j] = __builtin_fmaf(a[j], b[j], c[j]);
    return c;
#else
    return a * b + c;
#endif
}
INLINE part part_max(part a, part b) { return part_select((part_bits)(a > b), a, b); }
INLINE part part_fp16(const uint16_t *h) {
    part_bits half;
    for (int j = 0; j < PART_LANES; j++) half[j] = h[j];
    part_bits exponent = half & 0x7c00, bits = ((half & 0x7fff) << 13) + (112u << 23);
    part subnormal = (part)(bits + (1u << 23)) - 0x1p-14f;
    part value = part_select((part_bits)(exponent == 0), subnormal, (part)bits);
    value = part_select((part_bits)(exponent == 0x7c00), (part)(bits | 0x7f800000), value);
    return (part)((part_bits)value | (half & 0x8000) << 16);
}
INLINE void part_to_fp16(uint16_t *h, part x) {
    const part_bits size = (part_bits)x & 0x7fffffff;
    const part_bits normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const part_bits subnormal = (part_bits)((part)size + 0.5f) - 0x3f000000; /* the sum rounds it */
    for (int j = 0; j < PART_LANES; j++)
        h[j] = (x[j] != x[j] ? 0x7e00 : size[j] < 113u << 23 ? subnormal[j] : normal[j]) |
               (((part_bits)x)[j] >> 16 & 0x8000);
}
INLINE part_bits part_int8(const int8_t *bytes) {
    return (part_bits)(part_ints){bytes[0], bytes[1], bytes[2], bytes[3]};
}
#endif

INLINE part to_floats(part_bits ints) { return __builtin_convertvector((part_ints)ints, part); }
INLINE part part_splat(float x) { return x - (part){0}; }

#define LANEWISE(expression) \
    vec r;                   \
    EACH_PART r.p[i] = expression; \
    return r

INLINE vec splat(float x) { LANEWISE(part_splat(x)); }
INLINE vec load(const float *from) { LANEWISE(((const loose_part *)from)[i]); }
INLINE vec add(vec a, vec b) { LANEWISE(a.p[i] + b.p[i]); }
INLINE vec sub(vec a, vec b) { LANEWISE(a.p[i] - b.p[i]); }
INLINE vec mul(vec a, vec b) { LANEWISE(a.p[i] * b.p[i]); }
INLINE vec divide(vec a, vec b) { LANEWISE(a.p[i] / b.p[i]); }
INLINE vec maximum(vec a, vec b) { LANEWISE(part_max(a.p[i], b.p[i])); }
INLINE vec mul_add(vec a, vec b, vec c) { LANEWISE(part_fma(a.p[i], b.p[i], c.p[i])); }
INLINE vec load_fp16(const void *from) {
    LANEWISE(part_fp16((const uint16_t *)from + i * PART_LANES));
}
INLINE vec load_int8(const void *from) {
    LANEWISE(to_floats(part_int8((const int8_t *)from + i * PART_LANES)));
}
INLINE void store(float *to, vec v) { EACH_PART((loose_part *)to)[i] = v.p[i]; }

/* To the nearest, ties to even. What is too large becomes the largest, not infinity. */
INLINE void store_fp16(uint16_t *to, vec v) {
    const part most = part_splat(65504);
    EACH_PART {
        const part capped = part_select((part_bits)(v.p[i] > most), most, v.p[i]);
        part_to_fp16(to + i * PART_LANES, part_select((part_bits)(capped < -most), -most, capped));
    }
}

/* Widens 16 weights in the order of packed_lane. */
INLINE vec load_bf16(const void *from) {
    vec r;
#if defined(ISA_AVX512)
    part_bits words = (part_bits)_mm512_broadcast_i64x4(_mm256_loadu_si256(from));
    r.p[0] = (part)(words << (part_bits){16, 16, 16, 16, 16, 16, 16, 16} & 0xffff0000);
#else
    UNROLL for (int i = 0; i < PARTS / 2; i++) {
        part_bits words = ((const loose_bits *)from)[i];
        r.p[i] = (part)(words << 16);
        r.p[i + PARTS / 2] = (part)(words & 0xffff0000);
    }
#endif
    return r;
}

/* The first `count` lanes, if that is fewer than all; the rest load as zero. */
INLINE vec load_some(const float *from, idx count) {
    if (count >= LANES) return load(from);
    float lanes[LANES] = {0};
    memcpy(lanes, from, count * sizeof(float));
    return load(lanes);
}

INLINE void store_some(float *to, vec v, idx count) {
    if (count >= LANES) {
        store(to, v);
    } else {
        float lanes[LANES];
        store(lanes, v);
        memcpy(to, lanes, count * sizeof(float));
    }
}

INLINE float sum_lanes(vec v) {
    float lanes[LANES];
    store(lanes, v);
    UNROLL for (int half = LANES / 2; half > 0; half /= 2)
        UNROLL for (int j = 0; j < half; j++) lanes[j] += lanes[j + half];
    return lanes[0];
}

INLINE float max_lane(vec v) {
    part best = v.p[0];
    EACH_PART best = part_max(best, v.p[i]);
    UNROLL for (int half = PART_LANES / 2; half > 0; half /= 2) {
        part other;
        UNROLL for (int j = 0; j < PART_LANES; j++) other[j] = best[j ^ half];
        best = part_max(best, other);
    }
    return best[0];
}

/* e^x in place, for x up to 88, to about 2 ulp: exactly 1 at 0, and exactly 0 below -87. The parts
 * take each step together, since one alone would wait for its own results. */
enum { MOST_EXP_PARTS = 4 };
INLINE void exp_of_parts(const int count, part *x) {
#define EACH_X UNROLL for (int j = 0; j < count; j++)
    const part rounder = part_splat(0x1.8p23f); /* adding it leaves an integer in the low bits */
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    part shifted[MOST_EXP_PARTS], n[MOST_EXP_PARTS], r[MOST_EXP_PARTS], series[MOST_EXP_PARTS];
    EACH_X shifted[j] = part_fma(x[j], part_splat(1.44269504f), rounder);
    EACH_X n[j] = shifted[j] - rounder;
    EACH_X r[j] = part_fma(n[j], part_splat(-0.693359375f), x[j]);
    EACH_X r[j] = part_fma(n[j], part_splat(2.12194440e-4f), r[j]), series[j] = part_splat(1.0f / 720);
    UNROLL for (int t = 0; t < 6; t++) EACH_X series[j] = part_fma(series[j], r[j], part_splat(terms[t]));
    EACH_X {
        const part_bits scaled = (part_bits)(series[j] * (part)(((part_bits)shifted[j] + 127) << 23));
        x[j] = (part)(scaled & ~(part_bits)(x[j] < -87.0f));
    }
}

/* Capped at e^88. */
INLINE part part_exp(part x) {
    x = part_select((part_bits)(x > 88.0f), part_splat(88.0f), x);
    exp_of_parts(1, &x);
    return x;
}

INLINE vec sigmoid(vec x) { LANEWISE(1.0f / (1.0f + part_exp(-x.p[i]))); }
INLINE vec silu(vec x) { LANEWISE(x.p[i] / (1.0f + part_exp(-x.p[i]))); }
INLINE vec at_most(vec x, float most) {
    LANEWISE(part_select((part_bits)(x.p[i] > most), part_splat(most), x.p[i]));
}
INLINE vec at_least(vec x, float least) {
    LANEWISE(part_select((part_bits)(x.p[i] < least), part_splat(least), x.p[i]));
}

INLINE float sum_of_squares(const float *x, idx count) {
    vec sum = splat(0);
    for (idx c = 0; c < count; c += LANES) {
        vec v = load_some(x + c, count - c);
        sum = mul_add(v, v, sum);
    }
    return sum_lanes(sum);
}
