// simd.cl for 1x1 windows without padding or groups, whose short reductions would spend a third of their time on taps.
// The outputs are whole blocks, or if RAGGED, whole halves of vectors. Weights are [block][input channel][BLOCK].
#include "conv/conv.cl"

#define BLOCK (VECTORS * WIDTH)
#define RUN 8  // divides the input channels

typedef struct {
    uint tiles_per_item, blocks_per_item, blocks;
} split;

KERNEL simd_pointwise(CONV_PARAMETERS(values), const split s) {
    const size_t first_block = get_global_id(0) * s.blocks_per_item, inputs = g.group_inputs;
    const size_t last_block = min(first_block + s.blocks_per_item, (size_t)s.blocks);
    const uint first = get_global_id(1) * s.tiles_per_item * PIXELS;
    const uint last = min(first + s.tiles_per_item * PIXELS, g.positions);
    const bool strided = g.stride_x > 1 || g.stride_y > 1;

    for (uint position = first; position < last; position += PIXELS) {
        global const float *from[PIXELS];
        uint pixels[PIXELS];
        size_t targets[PIXELS];
        UNROLL for (int p = 0; p < PIXELS; p++) {
            pixels[p] = min(position + p, last - 1);  // a short tile repeats its last pixel
            from[p] = x + (strided ? origin_of(pixels[p], g).offset : g.offset + pixels[p] * (size_t)g.pitch);
            targets[p] = output_offset(pixels[p], g);
        }
        global const values *w = weights + first_block * inputs * VECTORS;
        for (size_t channel = first_block * BLOCK; channel < last_block * BLOCK; channel += BLOCK) {
            values acc[PIXELS][VECTORS];
            UNROLL for (int p = 0; p < PIXELS; p++) {
                UNROLL for (int v = 0; v < VECTORS; v++) acc[p][v] = 0;
                // The hardware prefetcher cannot follow so many short runs, so the next tile's are prefetched.
                UNROLL for (int c = 0; c < BLOCK; c += LINE) {
                    PREFETCH(y + targets[p] + PIXELS * (size_t)g.out_pitch + channel + c);
                    prefetch_operands(pixels[p] + PIXELS, channel + c, EPILOGUE);
                }
            }
            global const float *ahead = from[PIXELS - 1] + g.pitch;
            _Pragma("nounroll") for (size_t start = 0; start < inputs; start += RUN, ahead += PIXELS * RUN) {
                UNROLL for (int i = 0; i < PIXELS * RUN; i += LINE) PREFETCH(ahead + i);
                UNROLL for (int k = 0; k < RUN; k++, w += VECTORS)
                    UNROLL for (int p = 0; p < PIXELS; p++)
                        UNROLL for (int v = 0; v < VECTORS; v++) acc[p][v] = from[p][start + k] * w[v] + acc[p][v];
            }
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const size_t own = channel + v * WIDTH;
                if (!RAGGED || own + WIDTH <= g.out_channels)
                    UNROLL for (int p = 0; p < PIXELS; p++)
                        store(y + targets[p] + own, FINISH(acc[p][v], own, pixels[p], own, WIDTH, true));
                else if (own < g.out_channels)
                    UNROLL for (int p = 0; p < PIXELS; p++) {
                        const floats result = FINISH(acc[p][v], own, pixels[p], own, WIDTH / 2, true);
                        store_some(y + targets[p] + own, result, WIDTH / 2);
                    }
            }
        }
    }
}
