/* The few AVX-512 intrinsics that the kernels use, in plain C, so that any processor can run them. */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float floats __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint8_t octets __attribute__((vector_size(64)));
typedef short eight_halves __attribute__((vector_size(16)));
typedef float four_floats __attribute__((vector_size(16)));
typedef struct {
    uint16_t halves[16];
} __m256i;
typedef struct {
    int8_t bytes[16];
} __m128i;
enum { _MM_FROUND_TO_NEAREST_INT };

#define EACH(type, count, name, parameters, expression)     \
    static __attribute__((noinline)) type name parameters { \
        type r;                                             \
        for (int j = 0; j < count; j++) r[j] = expression;  \
        return r;                                           \
    }
#define PRODUCT(n) ((octets)a)[4 * j + n] * (int8_t)((octets)b)[4 * j + n]

EACH(floats, 16, _mm512_fmadd_ps, (floats a, floats b, floats c), fmaf(a[j], b[j], c[j]))
EACH(floats, 16, _mm512_max_ps, (floats a, floats b), a[j] > b[j] ? a[j] : b[j])
EACH(floats, 16, _mm512_cvtph_ps, (__m256i h), __builtin_ia32_vcvtph2ps((eight_halves){h.halves[j]})[0])
EACH(__m512i, 16, _mm512_cvtepi8_epi32, (__m128i a), a.bytes[j])
EACH(octets, 64, _mm512_broadcast_i32x4, (__m128i a), a.bytes[j % 16])
EACH(octets, 64, _mm512_shuffle_epi8, (octets a, __m512i b), a[j / 16 * 16 + ((octets)b)[j] % 16])
EACH(__m512i, 16, _mm512_dpbusd_epi32, (__m512i c, __m512i a, __m512i b),
     c[j] + PRODUCT(0) + PRODUCT(1) + PRODUCT(2) + PRODUCT(3))
EACH(__m512i, 16, _mm512_dpwssd_epi32, (__m512i c, __m512i a, __m512i b),
     c[j] + (int16_t)a[j] * (int16_t)b[j] + (a[j] >> 16) * (b[j] >> 16))

static __m128i _mm_loadu_si128(const __m128i *from) { return *from; }
static __m256i _mm256_loadu_si256(const __m256i *from) { return *from; }
static void _mm256_storeu_si256(__m256i *to, __m256i value) { *to = value; }

static __m256i _mm512_cvtps_ph(floats x, int rounding) {
    __m256i r;
    for (int j = 0; j < 16; j++) r.halves[j] = __builtin_ia32_vcvtps2ph((four_floats){x[j]}, 0)[0];
    return r;
}

static floats _mm512_broadcast_i64x4(__m256i half) {
    floats r;
    memcpy(memcpy(&r, &half, 32) + 32, &half, 32);
    return r;
}

#define ISA_AVX512
#define PART_LANES 16
