/* Runs every kernel on fixed inputs, and prints a checksum for each instruction set. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

static uint64_t noise, sum;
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
    for (activation kind = SILU; kind <= SIGMOID; kind++) {
        absorb(out);
        k->gate(&(gate_args){x, x, out, kind}, 2);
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
    for (int count = 1; count < 100; count += 70) {
        attention_args a = {.spans = &(span){0, count, 320 - count, 0}, .table = table,
                            .num_spans = 1, .head_size = 24};
        a.q = random_rows(count, 144), a.k = random_rows(count, 48), a.v = random_rows(count, 48);
        a.cos = random_rows(count, 6), a.sin = random_rows(count, 6);
        a.cache = random_rows(20, 2 * head_floats(24)), a.out = random_rows(count, 144);
        k->attention(&a, 2);
        absorb(a.out);
    }
}

int main(void) {
    const kernel_table *tables[MAX_TABLES];
    for (int i = supported_tables(tables) - 1; i >= 0; i--) {
        noise = sum = 1;
        run(tables[i]);
        printf("%s %016llx\n", tables[i]->name, (unsigned long long)sum);
        while (num_blocks) free(blocks[--num_blocks]);
    }
    return 0;
}
