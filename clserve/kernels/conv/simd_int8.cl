// simd.cl for 8-bit integers. Each lane of an accumulator takes STEP adjacent products at once.
//
// A tile's inputs are first gathered into rows, DEPTH at a time, so the reduction sees no taps, padding or ragged
// channels. Weights are [block][step][BLOCK][STEP].
//
// Without VNNI, x86 adds each two products in 16 bits, and saturates. So where a pair of inputs is large enough for that,
// SPLITS_PAIRS moves the second to an extra step. After a ReLU few are, and with 7-bit weights none.
#include "conv/conv.cl"

#define BLOCK (VECTORS * WIDTH)
#define STEP 4
#define DEPTH 4608
#define PITCH (DEPTH + 64)  // so that the rows fall into different sets of the cache
#define PRIVATE(type, address) ((struct __attribute__((packed, may_alias)) { type v; } *)(address))->v

typedef struct {
    uint tiles_per_item, blocks_per_item, blocks, group_blocks, block_steps, has_large_weights;
} split;

// Each lane has four unsigned inputs and four signed weights.
FUNCTION values multiply_add(values sum, values inputs, values weights) {
#if VNNI && WIDTH == 16
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
#elif VNNI
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(inputs), "x"(weights));
#elif SPLITS_PAIRS
    values products;
    __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(products) : "v"(inputs), "v"(weights), "v"((values)0x00010001));
#else
    UNROLL for (int bit = 0; bit < 32; bit += 8) sum += (inputs >> bit & 255) * (weights << (24 - bit) >> 24);
#endif
    return sum;
}

FUNCTION void add_step(values acc[PIXELS][VECTORS], const uchar *rows, global const values *weights) {
    values row[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) row[v] = weights[v];
    UNROLL for (int p = 0; p < PIXELS; p++) {
        const values inputs = PRIVATE(int, rows + p * PITCH);
        UNROLL for (int v = 0; v < VECTORS; v++) acc[p][v] = multiply_add(acc[p][v], inputs, row[v]);
    }
}

#define COPY(type, at) \
    UNROLL for (int p = 0; p < PIXELS; p++) \
        PRIVATE(type, to + p * PITCH + (at)) = UNALIGNED(type, from[p] + (at)) ^ INPUT_SHIFT * 0x01010101u

// Signed inputs are raised by INPUT_SHIFT. The last vector overlaps the one before, so nothing is read past the run.
FUNCTION void copy_runs(uchar *to, global const IN_TYPE *from[PIXELS], size_t count) {
    size_t at = 0;
    for (; at + 64 <= count; at += 64) COPY(uint16, at);
    if (count >= 16)
        _Pragma("nounroll") for (; at < count; at += 16) COPY(uint4, min(at, count - 16));
    else
        _Pragma("nounroll") for (; at < count; at++)
            UNROLL for (int p = 0; p < PIXELS; p++) to[p * PITCH + at] = from[p][at] + INPUT_SHIFT;
}

// Fills the rows with `count` inputs from `start` on. Each `run_taps` taps are adjacent in memory.
FUNCTION void gather(uchar *rows, global const IN_TYPE *x, global const IN_TYPE *padding, const origin *origins,
                     global const tap *taps, uint run_taps, uint start, uint count, const geometry g) {
    const uint run = run_taps * g.group_inputs;
    uint skipped = start ? start % run : 0;
    if (start) taps += start / run * run_taps;
    for (uint at = 0; at < count; at += run - skipped, skipped = 0, taps += run_taps) {
        const uint shift = tap_offset(*taps, g) + skipped;
        global const IN_TYPE *from[PIXELS];
        UNROLL for (int p = 0; p < PIXELS; p++)
            from[p] = reaches_input(origins[p], *taps, g) ? x + (origins[p].offset + shift) : padding;
        copy_runs(rows + at, from, min(run - skipped, count - at));
    }
    UNROLL for (int p = 0; p < PIXELS; p++) PRIVATE(values, rows + p * PITCH + count) = 0;
}

// Lists the steps in which a pair's sum is over 256, so that times 128 it would pass 16 bits. Returns their number.
FUNCTION uint split_pairs(uchar *rows, uchar *seconds, ushort *steps, uint count) {
    uint found = 0;
    for (size_t at = 0; at < count; at += WIDTH * STEP) {
        values large = 0;
        UNROLL for (int p = 0; p < PIXELS; p++) {
            const values v = PRIVATE(values, rows + p * PITCH + at);
            large |= (v & 0x00FF00FF) + (v >> 8 & 0x00FF00FF) + 0x00FF00FF;
        }
        const lanes is_large = {(large & 0x02000200) != 0};
        int has_any = 0;
        UNROLL for (int i = 0; i < WIDTH; i++) has_any |= is_large.lane[i];
        if (!has_any) continue;
        UNROLL for (int p = 0; p < PIXELS; p++) {
            const values v = PRIVATE(values, rows + p * PITCH + at), moved = v & is_large.all & ~0x00FF00FF;
            PRIVATE(values, rows + p * PITCH + at) = v ^ moved;
            PRIVATE(values, seconds + p * PITCH + at) = moved;
        }
        UNROLL for (int i = 0; i < WIDTH; i++) {
            steps[found] = at / STEP + i;
            found -= is_large.lane[i];
        }
    }
    return found;
}

KERNEL simd_int8(CONV_PARAMETERS(values), TABLE_PARAMETERS, global const phase *restrict steps, const split s) {
    const uint first_block = get_global_id(0) * s.blocks_per_item;
    const uint last_block = min(first_block + s.blocks_per_item, s.blocks);
    const uint first = get_global_id(1) * s.tiles_per_item * PIXELS;
    const uint last = min(first + s.tiles_per_item * PIXELS, g.positions);
    const uint first_group = first_block / s.group_blocks, first_channel = first_block % s.group_blocks * BLOCK;
    uchar rows[PIXELS * PITCH] __attribute__((aligned(64))), seconds[PIXELS * PITCH] __attribute__((aligned(64)));
    ushort extra_steps[PITCH / STEP];
    uint extras = 0;

    for (uint phase_index = 0; phase_index < g.phases_down * g.phases_across.size; phase_index++) {
        const phase own = phases[phase_index];
        const tap leading = taps[own.first];
        const int row_taps = g.pitch == g.group_inputs ? leading.side_by_side : 1;
        const uint products = own.count * g.group_inputs;

        for (uint position = first; position < last; position += PIXELS) {
            origin origins[PIXELS];
            int pixels[PIXELS];
            bool whole_rows = true;
            UNROLL for (int p = 0; p < PIXELS; p++) {
                origins[p] = origin_of(position + p, g);
                pixels[p] = output_pixel(position + p, phase_index, g);
                whole_rows &= origins[p].x + leading.dx >= 0 && origins[p].x + leading.dx + row_taps <= g.width;
            }

            uint group = first_group, channel = first_channel;
            for (uint block = first_block; block < last_block; block++, channel += BLOCK) {
                if (channel >= g.group_outputs) group++, channel = 0;
                const size_t column = group * g.group_outputs + channel;
                global const values *w = weights + ((size_t)block * s.block_steps + steps[phase_index].first) * VECTORS;
                values acc[PIXELS][VECTORS];
                UNROLL for (int p = 0; p < PIXELS; p++) {
                    UNROLL for (int v = 0; v < VECTORS; v++) acc[p][v] = FIRST_SUM(phase_index, block * BLOCK + v * WIDTH);
                    // The hardware prefetcher cannot follow so many short runs, so the next tile's are prefetched.
                    UNROLL for (int c = 0; c < BLOCK; c += 64 / sizeof(OUT_TYPE)) {
                        PREFETCH(y + output_offset(pixels[p] + PIXELS, g) + column + c);
                        prefetch_operands(pixels[p] + PIXELS, column + c, EPILOGUE);
                    }
                }

                for (uint start = 0; start < products; start += DEPTH) {
                    const uint count = min(products - start, (uint)DEPTH);
                    if (block == first_block || channel == 0 || products > DEPTH) {
                        gather(rows, x + group * g.group_inputs, padding, origins, taps + own.first,
                               whole_rows ? row_taps : 1, start, count, g);
                        if (SPLITS_PAIRS && s.has_large_weights) extras = split_pairs(rows, seconds, extra_steps, count);
                    }
                    for (size_t i = 0; i < extras; i++)
                        add_step(acc, seconds + extra_steps[i] * STEP, w + extra_steps[i] * VECTORS);
                    _Pragma("unroll 2") for (size_t k = 0; k < count; k += STEP, w += VECTORS) add_step(acc, rows + k, w);
                }

                UNROLL for (int p = 0; p < PIXELS; p++) {
                    if (pixels[p] < 0) continue;
                    global OUT_TYPE *to = y + output_offset(pixels[p], g) + column;
                    UNROLL for (int v = 0; v < VECTORS; v++) {
                        const int count = WHOLE_VECTORS ? WIDTH : g.group_outputs - channel - v * WIDTH;
                        const size_t at = (size_t)block * BLOCK + v * WIDTH;
                        const floats result = FINISH(WITHOUT_WEIGHT_ZEROS(acc[p][v], at, pixels[p], group), at, pixels[p],
                                                     column + v * WIDTH, count, true);
                        if (count >= WIDTH) store(to + v * WIDTH, result);
                        else store_some(to + v * WIDTH, result, count);
                    }
                }
            }
        }
    }
}
