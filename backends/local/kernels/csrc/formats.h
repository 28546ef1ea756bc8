/* Quantised weights: GGUF's block types, and how their blocks lie once packed.
 *
 * Along its inputs, a row is a series of runs. A weight is
 *     step * scale * (code - offset) - min_step * min,
 * where the fp16 steps belong to the run, and the small integers `scale` and `min` to a part of it.
 *
 * Packing changes no value and no size. It interleaves one run of a panel's LANES rows, so that a
 * line of LANES words holds one word of each row, and no product needs a sum across lanes:
 *     steps [LANES], min_steps [LANES], the lines of scales and mins, then the lines of codes.
 * Each byte of a word is for one of four neighbouring inputs, a quad. The eight quads of a block of
 * 32 inputs take `bits` lines: with 8 bits one each; else four with the low nibbles of quads 2n
 * and 2n + 1, and then their further bits, quad after quad from a byte's lowest bit on.
 */
#ifndef CONTINUUM_FORMATS_H
#define CONTINUUM_FORMATS_H

#include <string.h>

#include "kernels.h"

enum { BLOCK = 32, QUADS = BLOCK / 4, LONG_RUN = 256, LINE_BYTES = 4 * LANES };

typedef struct {
    int run, bits, offset;
    int step_bytes;   /* of a row's steps together; a single byte is a power of two */
    int scale_inputs; /* that share a scale */
    int scale_words;
    bool has_mins;
} format;

INLINE format format_of(const dtype type) {
    switch (type) {
    case Q8_0: return (format){BLOCK, 8, 0, 2, BLOCK, 0, false}; /* its codes are signed */
    case Q4_0: return (format){BLOCK, 4, 8, 2, BLOCK, 0, false};
    case Q5_0: return (format){BLOCK, 5, 16, 2, BLOCK, 0, false};
    case MXFP4: return (format){BLOCK, 4, 12, 1, BLOCK, 0, false}; /* after MXFP4_CODES */
    case Q4_K: return (format){LONG_RUN, 4, 0, 4, BLOCK, 3, true};
    case Q5_K: return (format){LONG_RUN, 5, 0, 4, BLOCK, 3, true};
    default: return (format){LONG_RUN, 6, 32, 2, BLOCK / 2, 4, false};
    }
}

/* Twice the value of each 4-bit float, plus the format's offset. */
#define MXFP4_CODES 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0

/* Offsets into a packed run, and its size. */
static inline idx scales_at(format f) { return f.step_bytes * LANES; }
static inline idx codes_at(format f, idx block) {
    return scales_at(f) + (f.scale_words + block * f.bits) * LINE_BYTES;
}
static inline idx run_bytes(format f) { return codes_at(f, f.run / BLOCK); }

static inline idx panel_bytes(dtype type, idx inputs) {
    if (!is_quantised(type)) return inputs * LANES * item_bytes(type);
    return inputs / format_of(type).run * run_bytes(format_of(type));
}

/* These take a word or a vector of words. Q4_K and Q5_K squeeze eight 6-bit scales and as many
 * mins into three words; `which` is 0 for the scales and 1 for the mins. */
#define FIRST_SIXES(word, which) (word(which) & 0x3f3f3f3f)
#define LAST_SIXES(word, which) ((word(2) >> 4 * (which) & 0x0f0f0f0f) | (word(which) >> 2 & 0x30303030))

/* The codes of a quad with fewer than 8 bits, where line(n) is the block's line n. */
#define LOW_BITS(line, quad) (line((quad) / 2) >> (quad) % 2 * 4 & 0x0f0f0f0f)
#define HIGH_BITS(line, quad, count)                                                       \
    (((quad) * (count) % 8 > 4 ? line(4 + (quad) * (count) / 8) >> (((quad) * (count) - 4) & 3) \
                               : line(4 + (quad) * (count) / 8) << ((4 - (quad) * (count)) & 7)) & \
     0x10101010 * (2 * (count) - 1))

/* One run of one row, spelled out. */
typedef struct {
    float step, min_step;
    int8_t values[LONG_RUN]; /* code - offset */
    int8_t scales[LONG_RUN / 16], mins[LONG_RUN / BLOCK];
} plain_run;

void pack_run(dtype type, const uint8_t *stored, char *packed, idx lane);
void read_run(dtype type, const char *packed, idx lane, plain_run *run);

#endif
