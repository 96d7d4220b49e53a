// A 3x3 convolution with stride 1 for CPUs, by Winograd's F(4x4, 3x3): 36 products for 16 outputs, in place of 144.
//
// A patch is 6x6 inputs, which give 4x4 outputs. A task transforms a run of patches into its work-item's scratch,
// where they stay in the cache. For each block of channels it then does a matrix product at each of the 36 points,
// PIXELS patches at a time, and transforms the accumulators back. Weights are [block][point][input channel][BLOCK].
#include "conv/conv.cl"

#define BLOCK (VECTORS * WIDTH)
#define SPREAD 6

typedef struct {
    uint patches, tiles_per_task, blocks_per_task, blocks, tasks;
    divisor rows, columns, block_runs;
} split;

// The polynomials are evaluated at 0, +-A, +-B and infinity.
// These points have a third of the rounding error of +-1 and +-2.
FUNCTION void to_points(const values d[6], values *to, size_t step) {
    const values even_a = d[4] - B * B * d[2], odd_a = d[3] - B * B * d[1];
    const values even_b = d[4] - A * A * d[2], odd_b = d[3] - A * A * d[1];
    to[0] = A * A * B * B * d[0] + (d[4] - (A * A + B * B) * d[2]);
    to[step] = even_a + A * odd_a;
    to[2 * step] = even_a - A * odd_a;
    to[3 * step] = even_b + B * odd_b;
    to[4 * step] = even_b - B * odd_b;
    to[5 * step] = A * A * B * B * d[1] + (d[5] - (A * A + B * B) * d[3]);
}

FUNCTION void from_points(const values m[6], values *to, size_t step) {
    const values even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    to[0] = m[0] + even_a + even_b;
    to[step] = A * odd_a + B * odd_b;
    to[2 * step] = A * A * even_a + B * B * even_b;
    to[3 * step] = A * A * A * odd_a + (B * B * B * odd_b + m[5]);
}

typedef struct {
    uint image;
    int y, x;  // of its first output
} patch;

FUNCTION patch patch_at(uint index, const split s) {
    const int x = divmod(&index, s.columns) * 4, y = divmod(&index, s.rows) * 4;
    const patch found = {index, y, x};
    return found;
}

FUNCTION global const float *pixel(global const float *x, global const float *zeros, uint image, int row, int column,
                                   const geometry g) {
    const bool real = within(row, g.height) & within(column, g.width);
    return real ? x + g.offset + ((image * g.height + row) * g.width + column) * g.pitch : zeros;
}

FUNCTION void transform_patch(global const float *x, global const float *zeros, patch at, global values *to,
                              size_t point_step, const geometry g) {
    global const float *from[36];
    for (int i = 0; i < 36; i++) from[i] = pixel(x, zeros, at.image, at.y - g.top + i / 6, at.x - g.left + i % 6, g);
    for (size_t c = 0; c < g.group_inputs; c += WIDTH, to += PIXELS) {
        values d[6], halfway[36], done[6];
        _Pragma("nounroll") for (size_t j = 0; j < 6; j++) {
            UNROLL for (int i = 0; i < 6; i++) d[i] = load(from[i * 6 + j] + c);
            to_points(d, halfway + j, 6);
        }
        _Pragma("nounroll") for (size_t i = 0; i < 6; i++) {
            to_points(halfway + i * 6, done, 1);
            UNROLL for (int j = 0; j < 6; j++) to[(i * 6 + j) * point_step] = done[j];
        }
    }
}

// `ahead` walks through the next point's weights, a share for each tile.
FUNCTION void multiply(global const float *inputs, global const values *w, size_t channels, global const float *ahead,
                       size_t ahead_step, global values *to) {
    values acc[PIXELS][VECTORS];
    UNROLL for (int i = 0; i < PIXELS * VECTORS; i++) acc[i / VECTORS][i % VECTORS] = 0;
    _Pragma("nounroll") for (size_t c = 0; c < channels; c += WIDTH, inputs += PIXELS * WIDTH, ahead += ahead_step) {
        UNROLL for (int i = 0; i < WIDTH * BLOCK / 4; i += LINE) PREFETCH(ahead + i);
        UNROLL for (int k = 0; k < WIDTH; k++, w += VECTORS)
            UNROLL for (int p = 0; p < PIXELS; p++)
                UNROLL for (int v = 0; v < VECTORS; v++) acc[p][v] = inputs[p * WIDTH + k] * w[v] + acc[p][v];
    }
    UNROLL for (int i = 0; i < PIXELS * VECTORS; i++) to[i] = acc[i / VECTORS][i % VECTORS];
}

FUNCTION void transform_back(global const values *products, size_t point_step, values acc[16]) {
    values m[6], halfway[24];
    _Pragma("nounroll") for (size_t j = 0; j < 6; j++) {
        UNROLL for (int i = 0; i < 6; i++) m[i] = products[(i * 6 + j) * point_step];
        from_points(m, halfway + j, 6);
    }
    _Pragma("nounroll") for (size_t i = 0; i < 4; i++) from_points(halfway + i * 6, acc + i * 4, 1);
}

// Floats without their signs are ordered as their bits are, with infinity and NaN last.
typedef PASTE(int, WIDTH) magnitudes;
typedef union {
    values floats;
    magnitudes all;
    int lane[WIDTH];
} bits;

FUNCTION magnitudes magnitudes_of(values v) {
    const bits same = {v};
    return same.all & 0x7FFFFFFF;
}

// The transforms spread the rounding of a patch's largest sum over all of it, and an infinity or a NaN too. So each
// pixel in the `wanted` mask must have a sum within a factor of 2^SPREAD of that one.
FUNCTION bool is_accurate(const values acc[16], int wanted) {
    bits most = {0}, near = {0};
    UNROLL for (int i = 0; i < 16; i++) most.all = max(most.all, magnitudes_of(acc[i]));
    int largest = 0, found = 0;
    UNROLL for (int i = 0; i < WIDTH; i++) largest = max(largest, most.lane[i]);
    UNROLL for (int i = 0; i < 16; i++) near.all |= (magnitudes_of(acc[i]) >= largest - (SPREAD << 23)) & 1 << i;
    UNROLL for (int i = 0; i < WIDTH; i++) found |= near.lane[i];
    return largest < 0x7F800000 && (found & wanted) == wanted;
}

// `w` is [tap][input channel][BLOCK].
static __attribute__((noinline)) void sum_directly(global const float *x, global const float *zeros, const patch *at,
                                                   global const values *w, values acc[16], const geometry *g) {
    _Pragma("nounroll") for (int first = 0; first < 16; first += 8) {
        values own[8];
        UNROLL for (int i = 0; i < 8; i++) own[i] = 0;
        _Pragma("nounroll") for (int t = 0; t < 9; t++) {
            const int row = at->y - g->top + first / 4 + t / 3, column = at->x - g->left + t % 3;
            global const float *from[8];
            UNROLL for (int i = 0; i < 8; i++) from[i] = pixel(x, zeros, at->image, row + i / 4, column + i % 4, *g);
            _Pragma("nounroll") for (size_t c = 0; c < g->group_inputs; c++)
                UNROLL for (int i = 0; i < 8; i++)
                    own[i] = from[i][c] * w[(t * g->group_inputs + c) * VECTORS] + own[i];
        }
        UNROLL for (int i = 0; i < 8; i++) acc[first + i] = own[i];
    }
}

KERNEL simd_winograd(CONV_PARAMETERS(values), global const values *restrict plain_weights,
                     global const float *restrict zeros, global values *scratch, const split s) {
    // A spare cache line after each point keeps the 36 of them in different sets of the cache.
    const size_t channels = g.group_inputs, tile_inputs = channels / WIDTH * PIXELS, point_weights = channels * VECTORS;
    const size_t input_step = s.tiles_per_task * tile_inputs + LINE / WIDTH;
    const size_t product_step = s.tiles_per_task * PIXELS * VECTORS + LINE / WIDTH;
    global values *inputs = scratch + get_global_id(0) * 36 * (input_step + product_step);
    global values *products = inputs + 36 * input_step;
    const ulong item = get_global_id(0), items = get_global_size(0);

    for (uint task = s.tasks * item / items; task < s.tasks * (item + 1) / items; task++) {
        uint run = task;
        const uint first_block = divmod(&run, s.block_runs) * s.blocks_per_task;
        const uint first = run * s.tiles_per_task * PIXELS;
        const uint count = min(s.tiles_per_task * PIXELS, s.patches - first), tiles = (count + PIXELS - 1) / PIXELS;
        for (uint i = 0; i < tiles * PIXELS; i++)
            transform_patch(x, zeros, patch_at(first + min(i, count - 1), s),
                            inputs + i / PIXELS * tile_inputs + i % PIXELS, input_step, g);

        for (size_t block = first_block; block < min(first_block + s.blocks_per_task, s.blocks); block++) {
            for (size_t point = 0; point < 36; point++) {
                global const values *w = weights + (block * 36 + point) * point_weights;
                for (size_t tile = 0; tile < tiles; tile++)
                    multiply((global const float *)(inputs + point * input_step + tile * tile_inputs), w, channels,
                             (global const float *)(w + point_weights + tile * point_weights / 4), WIDTH * BLOCK / 4,
                             products + point * product_step + tile * PIXELS * VECTORS);
            }
            for (uint i = 0; i < count; i++) {
                const patch at = patch_at(first + i, s);
                const size_t corner = (at.image * g.out_height + at.y) * g.out_width + at.x;
                const size_t rows = min(4u, g.out_height - at.y), columns = min(4u, g.out_width - at.x);
                const int inside = ((1 << columns) - 1) * 0x1111 & (1 << 4 * rows) - 1;
                for (size_t v = 0; v < VECTORS && block * BLOCK + v * WIDTH < g.out_channels; v++) {
                    const size_t channel = block * BLOCK + v * WIDTH;
                    values acc[16];
                    transform_back(products + i * VECTORS + v, product_step, acc);
                    if (!is_accurate(acc, inside))
                        sum_directly(x, zeros, &at, plain_weights + block * 9 * point_weights + v, acc, &g);
                    for (size_t row = 0; row < rows; row++)
                        UNROLL for (int column = 0; column < 4; column++) {
                            if (column >= columns) continue;
                            const uint out_pixel = corner + row * g.out_width + column;
                            global OUT_TYPE *to = y + output_offset(out_pixel, g) + channel;
                            PREFETCH(to + BLOCK);
                            prefetch_operands(out_pixel, channel + BLOCK, EPILOGUE);
                            store(to, FINISH(acc[row * 4 + column], channel, out_pixel, channel, WIDTH, true));
                        }
                }
            }
        }
    }
}
