/* Prints this machine's fp32 GFLOP/s, its GOP/s in bytes and its GB/s of reading from memory, on argv[1] threads. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
enum { WIDTH = 16 };
#elif defined(__AVX__)
enum { WIDTH = 8 };
#else
enum { WIDTH = 4 };
#endif
enum { CHAINS = 12, STEPS = 1 << 25, STREAMS = 4, BYTES = 1 << 28, TRIES = 7 };
typedef float vec __attribute__((vector_size(WIDTH * 4)));
static volatile float seed = 0.5f, sink;

static void multiply(const vec *unused) {
    vec sums[CHAINS], factor = seed - (vec){0};
    for (int c = 0; c < CHAINS; c++) sums[c] = seed + (vec){0};
    for (long step = 0; step < STEPS; step++)
        _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++) sums[c] = sums[c] * factor + factor;
    for (int c = 0; c < CHAINS; c++) sink += sums[c][0];
}

#if defined(__AVX512VNNI__)
#define DOT(sums, a) (ints) _mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)a)
#elif defined(__AVXVNNI__)
#define DOT(sums, a) (ints) _mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)a)
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define DOT(sums, a) (ints) _mm256_maddubs_epi16((__m256i)sums, (__m256i)a)
#elif defined(__ARM_FEATURE_DOTPROD)
#define DOT(sums, a) (ints) vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)a)
#endif

#ifdef DOT
static void multiply_bytes(const vec *unused) {
    typedef int ints __attribute__((vector_size(WIDTH * 4)));
    ints sums[CHAINS], factor = (int)seed + (ints){3};
    for (int c = 0; c < CHAINS; c++) sums[c] = (int)seed + (ints){c};
    for (long step = 0; step < STEPS; step++)
        _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++) sums[c] = DOT(sums[c], factor);
    for (int c = 0; c < CHAINS; c++) sink += sums[c][0];
}
#endif

static void stream(const vec *memory) {
    const long count = BYTES / sizeof(vec) / STREAMS;
    vec sums[STREAMS] = {0};
    for (long i = 0; i < count; i++)
        _Pragma("GCC unroll 4") for (int s = 0; s < STREAMS; s++) sums[s] += memory[s * count + i];
    for (int s = 0; s < STREAMS; s++)
        for (int lane = 0; lane < WIDTH; lane++) sink += sums[s][lane];
}

static double fastest(void (*work)(const vec *), int threads, char *memory) {
    double best = 1e9;
    for (int try = 0; try < TRIES; try++) {
        const double began = omp_get_wtime();
#pragma omp parallel num_threads(threads)
        work((const vec *)(memory + (size_t)omp_get_thread_num() * BYTES));
        const double took = omp_get_wtime() - began;
        best = took < best ? took : best;
    }
    return best;
}

int main(int argc, char **argv) {
    const size_t threads = atoi(argv[1]);
    char *memory = aligned_alloc(1 << 21, threads * BYTES);
    if (!memory) return 1;
    madvise(memory, threads * BYTES, MADV_HUGEPAGE);
    memset(memory, 0x3c, threads * BYTES);
    printf("%.0f GFLOP/s, ", 2e-9 * WIDTH * CHAINS * STEPS * threads / fastest(multiply, threads, memory));
#ifdef DOT
    printf("%.0f GOP/s, ", 8e-9 * WIDTH * CHAINS * STEPS * threads / fastest(multiply_bytes, threads, memory));
#endif
    printf("%.0f GB/s\n", 1e-9 * BYTES * threads / fastest(stream, threads, memory));
}
