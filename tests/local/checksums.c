/* Runs every kernel on fixed inputs, and prints a checksum for each instruction set. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats.h"

static uint64_t noise = 1, sum = 1;
static void *blocks[256];
static int num_blocks;

static void *allocate(idx size) { return blocks[num_blocks++] = malloc(size); }

static rows random_rows(idx count, idx cols) {
    float *data = allocate(count * cols * sizeof(float));
    for (idx i = 0; i < count * cols; i++) {
        noise = noise * 6364136223846793005u + 1442695040888963407u;
        data[i] = (float)(noise >> 40) / (1 << 23) - 1;
    }
    return (rows){data, count, cols, cols};
}

static void absorb(rows m) {
    for (idx i = 0; i < m.rows * m.cols; i++) {
        uint32_t bits;
        memcpy(&bits, m.data + i, 4);
        sum = (sum ^ bits) * 1099511628211u;
    }
}

static void run(const kernel_table *k) {
    for (dtype type = FP32; type <= FP16; type++)
        for (idx count = 7; count <= 12; count++) {
            const rows source = random_rows(70, 37);
            for (idx i = 0; type != FP32 && i < 70 * 37; i++) { /* its top half, as either type */
                uint32_t bits;
                memcpy(&bits, source.data + i, 4);
                memcpy((char *)source.data + 2 * i, &(uint16_t){bits >> 16}, 2);
            }
            const matrix weight = {allocate(128 * 37 * item_bytes(type)), 70, 37, type};
            pack_matrix(&weight, (char *)source.data, 2);
            linear_args a = {.weight = weight};
            a.x = random_rows(count, 37), a.out = random_rows(count, 70);
            a.bias = random_rows(1, 70), a.residual = random_rows(count, 70);
            k->linear(&a, 2);
            absorb(a.out);
        }

    const rows x = random_rows(9, 74), weight = random_rows(1, 37), out = random_rows(9, 74);
    k->rms_norm(&(norm_args){x, weight, out, 1e-5f}, 2);
    for (activation kind = SILU; kind <= SOFT_CAP; kind++) {
        absorb(out);
        k->gate(&(gate_args){x, x, out, kind, 1.7f, 0.7f}, 2);
    }
    const rows taps = random_rows(4, 74), last = random_rows(3, 74);
    absorb(out);
    k->causal_conv(&(conv_args){x, out, taps, last}, 2);
    absorb(out);

    gdn_args g = {.qkv = x, .key_heads = 1, .key_size = 17, .value_size = 20};
    g.a = random_rows(9, 2), g.b = random_rows(9, 2), g.out = random_rows(9, 40);
    g.a_log = random_rows(1, 2), g.dt_bias = random_rows(1, 2), g.state = random_rows(2, 17 * STRIP);
    k->gdn(&g, 2);
    absorb(g.out);
    absorb(g.state);

    int32_t table[20];
    for (int page = 0; page < 20; page++) table[page] = page * 7 % 20;
    for (int n = 0; n < 6; n++) {
        const int count = 1 + n % 2 * 70;
        const dtype kv = (dtype[]){FP32, FP16, Q8_0}[n / 2];
        attention_args a = {.table = table, .num_spans = 1, .head_size = 40, .kv_heads = 2,
                            .scale = 0.16f, .reach = n == 3 ? 100 : 0, .kv = kv};
        a.cache = random_rows(20, 2 * head_bytes(kv, 40) / 4);
        for (int step = 0; step < 2; step++) { /* the first fills the pages */
            const int size = step ? count : 320 - count;
            a.spans = &(span){0, size, step ? 320 - count : 0, 0};
            a.q = random_rows(size, step ? 240 : 80), a.out = random_rows(size, a.q.cols);
            a.k = random_rows(size, 80), a.v = random_rows(size, 80);
            a.cos = random_rows(size, 6), a.sin = random_rows(size, 6);
            k->attention(&a, 2);
            absorb(a.out);
        }
    }
}

static void run_dot(const dot_table *k) {
    for (dtype type = Q8_0; type <= Q6_K; type++) {
        const format f = format_of(type);
        const idx inputs = f.run == BLOCK ? 288 : 512, row_bytes = panel_bytes(type, inputs) / LANES;
        uint8_t *source = allocate(70 * row_bytes);
        for (idx i = 0; i < 70 * row_bytes; i++) {
            const idx at = i % (run_bytes(f) / LANES) - (type == Q6_K ? 208 : 0);
            noise = noise * 6364136223846793005u + 1442695040888963407u;
            source[i] = noise >> 56;
            if (at >= 0 && at < f.step_bytes) source[i] = 120 - (type != MXFP4) * 100 + source[i] % 4;
        }
        const matrix weight = {allocate(128 * row_bytes), 70, inputs, type};
        pack_matrix(&weight, (char *)source, 2);
        for (idx count = 1; count < 12; count += 1 + count / 2) { /* 1, 2, 4, 7, 11 */
            linear_args a = {.weight = weight};
            a.x = random_rows(count, inputs), a.out = random_rows(count, 70);
            k->linear(&a, 2);
            absorb(a.out);
        }
    }
}

static void report(const char *prefix, const char *name) {
    printf("%s%s %016llx\n", prefix, name, (unsigned long long)sum);
    while (num_blocks) free(blocks[--num_blocks]);
    noise = sum = 1;
}

int main(void) {
    const kernel_table *tables[MAX_TABLES];
    for (int i = supported_tables(tables) - 1; i >= 0; i--) {
        run(tables[i]);
        report("", tables[i]->name);
    }
    const dot_table *dots[MAX_TABLES];
    for (int i = supported_dots(dots) - 1; i >= 0; i--) {
        run_dot(dots[i]);
        report("dot:", dots[i]->name);
    }
    return 0;
}
