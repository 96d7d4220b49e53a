// Convolution for CPUs: a tile of PIXELS x VECTORS vectors of accumulators stays in registers over the whole reduction.
//
// Groups have one work-item, so the compiler sees a plain loop nest. An item takes a run of tiles and a run of
// channel blocks whose weights fit in the L2 cache. No size is compiled in: one program serves most layers.
// A vector's lanes are adjacent output channels, and weights are [block][tap][input channel][BLOCK].
// For layers with few outputs, they are ALONG_INPUTS instead: [block][tap][input channel / WIDTH][BLOCK][WIDTH].
#include "conv/conv.cl"

#define BLOCK (ALONG_INPUTS ? VECTORS : VECTORS * WIDTH)
#define RESULTS (ALONG_INPUTS ? 1 : VECTORS)
#define STEP (ALONG_INPUTS ? WIDTH : 1)

typedef struct {
    uint tiles_per_item, blocks_per_item, blocks, group_blocks, block_weights;
} split;

// Adds the products of `run` adjacent inputs of each pixel.
FUNCTION void accumulate(values acc[PIXELS][VECTORS], global const IN_TYPE *from[PIXELS], global const values *w, size_t run) {
    _Pragma("unroll 4") for (size_t k = 0; k < run; k += STEP, w += VECTORS) {
        values row[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) row[v] = w[v];
        UNROLL for (int p = 0; p < PIXELS; p++) {
            const values input = ALONG_INPUTS ? load(from[p] + k) : (values)load_one(from[p] + k);
            UNROLL for (int v = 0; v < VECTORS; v++) acc[p][v] = input * row[v] + acc[p][v];
        }
    }
}

// The sums of WIDTH adjacent channels of one pixel.
FUNCTION values channel_totals(const values acc[VECTORS], int index) {
    if (!ALONG_INPUTS) return acc[index];
    values parts[WIDTH];
    UNROLL for (int v = 0; v < WIDTH; v++) parts[v] = v < VECTORS ? acc[v] : 0;
    UNROLL for (int round = 1; round < WIDTH; round *= 2)
        UNROLL for (int v = 0; v < WIDTH / 2; v++) {
            const values a = parts[2 * v], b = parts[2 * v + 1];
            parts[v] = (values)(a.even, b.even) + (values)(a.odd, b.odd);
        }
    return parts[0];
}

// Stores the first `count` channels of a tile.
FUNCTION void store_tile(global OUT_TYPE *y, const floats results[PIXELS][RESULTS], const int targets[PIXELS],
                         int count, size_t plane) {
#if PLANAR_OUTPUT
    _Pragma("nounroll") for (int c = 0; c < min(count, BLOCK); c++, y += plane) {
        PREFETCH(y + targets[0] + 32);  // too many planes are written for the hardware prefetcher
        UNROLL for (int p = 0; p < PIXELS; p++)
            if (targets[p] >= 0) store_one(y + targets[p], ((const float *)results[p])[c]);
    }
#else
    UNROLL for (int p = 0; p < PIXELS; p++) {
        if (targets[p] < 0) continue;
        UNROLL for (int v = 0; v < RESULTS; v++) {
            global OUT_TYPE *to = y + targets[p] + v * WIDTH;
            if (ALONG_INPUTS) store_some(to, results[p][v], VECTORS);
            else if (WHOLE_VECTORS || count - v * WIDTH >= WIDTH) store(to, results[p][v]);
            else store_some(to, results[p][v], count - v * WIDTH);
        }
    }
#endif
}

KERNEL simd(CONV_PARAMETERS(VALUE), TABLE_PARAMETERS, global const IN_TYPE *restrict zeros, const split s) {
    const uint first_block = get_global_id(0) * s.blocks_per_item;
    const uint last_block = min(first_block + s.blocks_per_item, s.blocks);
    const uint first = get_global_id(1) * s.tiles_per_item * PIXELS;
    const uint last = min(first + s.tiles_per_item * PIXELS, g.positions);
    const size_t plane = PLANAR_OUTPUT ? g.out_height * g.out_width : 1;

    for (uint phase_index = 0; phase_index < g.phases_down * g.phases_across.size; phase_index++) {
        const phase own = phases[phase_index];
        const tap leading = taps[own.first];
        // Taps side by side in memory are one run of inputs, unless padding cuts in.
        const int row_taps = g.pitch == g.group_inputs ? leading.side_by_side : 1;

        for (uint position = first; position < last; position += PIXELS) {
            origin origins[PIXELS];
            int pixels[PIXELS], targets[PIXELS];
            bool whole_rows = true;
            UNROLL for (int p = 0; p < PIXELS; p++) {
                origins[p] = origin_of(position + p, g);
                pixels[p] = output_pixel(position + p, phase_index, g);
                const uint image = divide(divide(position + p, g.columns), g.rows);
                const uint planar = pixels[p] + image * (g.out_channels - 1) * plane;
                targets[p] = pixels[p] < 0 ? -1 : PLANAR_OUTPUT ? planar : output_offset(pixels[p], g);
                whole_rows &= origins[p].x + leading.dx >= 0 && origins[p].x + leading.dx + row_taps <= g.width;
            }
            const int run_taps = whole_rows ? row_taps : 1;
            const size_t run = run_taps * g.group_inputs;

            for (uint block = first_block; block < last_block; block++) {
                const uint group = block / s.group_blocks, channel = block % s.group_blocks * BLOCK;
                const uint start = (group * g.group_outputs + channel) * plane;
                global const VALUE *w = weights + (size_t)block * s.block_weights + own.first * g.group_inputs * BLOCK;
                values acc[PIXELS][VECTORS];
                floats results[PIXELS][RESULTS];
                UNROLL for (int p = 0; p < PIXELS; p++) {
                    UNROLL for (int v = 0; v < VECTORS; v++) acc[p][v] = 0;
                    UNROLL for (int c = 0; !PLANAR_OUTPUT && c < BLOCK; c += LINE) {
                        PREFETCH(y + start + targets[p] + c);
                        prefetch_operands(pixels[p], start + c, EPILOGUE);
                    }
                }

                for (int index = 0; index < own.count; index += run_taps, w += run * BLOCK) {
                    const tap t = taps[own.first + index];
                    const uint shift = tap_offset(t, g) + group * g.group_inputs;
                    global const IN_TYPE *from[PIXELS];
                    bool any_real = false;
                    UNROLL for (int p = 0; p < PIXELS; p++) {
                        const bool real = reaches_input(origins[p], t, g);
                        from[p] = real ? x + (origins[p].offset + shift) : zeros;
                        any_real |= real;
                    }
                    if (any_real) accumulate(acc, from, (global const values *)w, run);
                }

                const int count = g.group_outputs - channel;
                UNROLL for (int p = 0; p < PIXELS; p++)
                    UNROLL for (int v = 0; v < RESULTS; v++) {
                        const int real = targets[p] < 0 ? 0 : WHOLE_VECTORS ? WIDTH : count - v * WIDTH;
                        results[p][v] = FINISH(channel_totals(acc[p], v), (block * RESULTS + v) * WIDTH, pixels[p],
                                               (size_t)start + v * WIDTH, real, true);
                    }
                store_tile(y + start, results, targets, count, plane);
            }
        }
    }
}
