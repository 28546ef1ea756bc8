/* Integer dot products: in each lane, four bytes of weights by four of the input.
 *
 * A chain sums the products that share a scale. With VNNI and sdot it has 32 bits. With AVX2 it is
 * two sums of 16 bits, which may wrap as long as their true values fit in the end.
 */
typedef uint32_t loose_word __attribute__((aligned(1), may_alias));

INLINE part_bits splat_word(const void *word) { return (part_bits){0} + *(const loose_word *)word; }

#if defined(DOT_SDOT)
INLINE part_bits look_up(const uint8_t table[16], part_bits bytes) {
    return (part_bits)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
}
#elif defined(ISA_AVX512)
INLINE part_bits look_up(const uint8_t table[16], part_bits bytes) {
    return (part_bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)bytes);
}
#else
INLINE part_bits look_up(const uint8_t table[16], part_bits bytes) {
    return (part_bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)bytes);
}
#endif

/* Left to itself, the compiler loads codes again for each row, and sums a chain as a tree. */
INLINE part_bits in_register(part_bits value) {
#if defined(__x86_64__) && defined(TARGET)
    __asm__("" : "+v"(value));
#endif
    return value;
}

#if defined(DOT_MADDUBS)

INLINE part_bits add_halves(part_bits halves, part_bits factors) {
    return (part_bits)_mm256_madd_epi16((__m256i)halves, (__m256i)factors);
}

/* Sixteen products of 5-bit codes, with no offset to centre them, do not fit 16 bits. */
INLINE int chain_inputs(const dtype type) { return type == Q5_K ? 16 : format_of(type).scale_inputs; }
INLINE int code_offset(const dtype type) { return format_of(type).offset; }

INLINE part_bits chain_add(const dtype type, part_bits chain, part_bits codes, part_bits x) {
    if (type != Q8_0)
        return in_register((part_bits)_mm256_add_epi16((__m256i)chain, _mm256_maddubs_epi16((__m256i)codes, (__m256i)x)));
    /* Two of these products fill 16 bits, and only with the weight's sign moved to the input. */
    const __m256i signed_x = _mm256_sign_epi8((__m256i)x, (__m256i)codes);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes), signed_x);
    return in_register(chain + add_halves((part_bits)pairs, (part_bits){0} + 0x00010001));
}

INLINE part_bits chain_total(const dtype type, part_bits chain) {
    return type == Q8_0 ? chain : add_halves(chain, (part_bits){0} + 0x00010001);
}

/* Byte n of each lane, signed, in the form that `chain_times` takes. */
INLINE part_bits factor_of(part_bits bytes, int n) {
    const part_bits high_bytes = (part_bits){0, 4, 8, 12, 0, 4, 8, 12} * 0x01000100 + n * 0x01000100;
    return (part_bits)_mm256_srai_epi16(_mm256_shuffle_epi8((__m256i)bytes, (__m256i)high_bytes), 8);
}
INLINE part_bits add_pairs(part_bits sums, part_bits a, part_bits b) { return sums + add_halves(a, b); }
INLINE part_bits chain_times(part_bits chain, part_bits factor) { return add_halves(chain, factor); }

INLINE uint32_t chain_start(const dtype type, const int8_t *values) {
    const __m128i offsets = _mm_set1_epi8((char)code_offset(type));
    __m128i sums = _mm_setzero_si128();
    for (int k = 0; k < chain_inputs(type); k += 16)
        sums = _mm_sub_epi16(sums, _mm_maddubs_epi16(offsets, _mm_loadu_si128((const void *)(values + k))));
    sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
    return (uint32_t)_mm_cvtsi128_si32(_mm_add_epi16(sums, _mm_srli_si128(sums, 4)));
}

#else

INLINE int chain_inputs(const dtype type) { return format_of(type).scale_inputs; }

#if defined(DOT_SDOT)
INLINE int code_offset(const dtype type) { return format_of(type).offset; }
INLINE part_bits chain_add(const dtype type, part_bits chain, part_bits codes, part_bits x) {
    return (part_bits)vdotq_s32((int32x4_t)chain, (int8x16_t)codes, (int8x16_t)x);
}
INLINE part_bits add_pairs(part_bits sums, part_bits a, part_bits b) {
    const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return sums + (part_bits)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
}
#else
#if defined(ISA_AVX512)
#define VNNI(name, sums, a, b) (part_bits) _mm512_##name##_epi32((__m512i)sums, (__m512i)a, (__m512i)b)
#else
#define VNNI(name, sums, a, b) (part_bits) _mm256_##name##_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b)
#endif
/* VNNI takes its weights unsigned. */
INLINE int code_offset(const dtype type) { return type == Q8_0 ? 128 : format_of(type).offset; }
INLINE part_bits chain_add(const dtype type, part_bits chain, part_bits codes, part_bits x) { return VNNI(dpbusd, chain, codes, x); }
INLINE part_bits add_pairs(part_bits sums, part_bits a, part_bits b) { return VNNI(dpwssd, sums, a, b); }
#endif

INLINE part_bits chain_total(const dtype type, part_bits chain) { return chain; }
INLINE part_bits factor_of(part_bits bytes, int n) { return (part_bits)((part_ints)(bytes << (24 - 8 * n)) >> 24); }
INLINE part_bits chain_times(part_bits chain, part_bits factor) { return chain * factor; }

INLINE uint32_t chain_start(const dtype type, const int8_t *values) {
    return (uint32_t)(-code_offset(type) * sum_values(values, chain_inputs(type)));
}

#endif
