// depthwise.cl for a CPU's NCHW tensors, vectorised over WIDTH adjacent output columns. Weights are [channel][tap].
// A vector may run past the end of its line: those lanes are read, and then masked. STRIDE_X is 1 or 2.
#include "conv/conv.cl"

#define INPUT_ROWS ((ROWS - 1) * STRIDE_Y + WINDOW_Y)
#define REACH (WIDTH * STRIDE_X + (WINDOW_X - 1) * DILATION_X)

FUNCTION values load_strided(global const IN_TYPE *from) {
    return STRIDE_X == 1 ? load(from) : (values)(load(from).even, load(from + WIDTH).even);
}

// For the tensor's two ends, where a whole vector would reach outside it.
static __attribute__((noinline)) void load_slowly(lanes *to, global const IN_TYPE *line, int left, uint width) {
    for (int i = 0; i < WIDTH; i++) to->lane[i] = within(left + i * STRIDE_X, width) ? load_one(line + left + i * STRIDE_X) : 0;
}

FUNCTION void add_lines(values acc[ROWS], global const IN_TYPE *plane, global const float *weights, int top, int left,
                        const bool is_inside, const geometry g) {
    union { VECTOR(int) all; int lane[WIDTH]; } columns;
    UNROLL for (int i = 0; i < WIDTH; i++) columns.lane[i] = i * STRIDE_X;
    UNROLL for (int kx = 0; kx < WINDOW_X; kx++) {
        const int first = left + kx * DILATION_X;
        const VECTOR(int) is_real = (columns.all + first >= 0) & (columns.all + first < (int)g.width);
        UNROLL for (int j = 0; j < INPUT_ROWS; j++) {
            if (!within(top + j * DILATION_Y, g.height)) continue;
            global const IN_TYPE *line = plane + (long)(top + j * DILATION_Y) * g.width;
            lanes inputs;
            if (is_inside) inputs.all = is_real ? load_strided(line + first) : 0;
            else load_slowly(&inputs, line, first, g.width);
            UNROLL for (int r = 0, ky = j; r < ROWS; r++, ky -= STRIDE_Y)
                if (ky >= 0 && ky < WINDOW_Y) acc[r] = inputs.all * weights[ky * WINDOW_X + kx] + acc[r];
        }
    }
}

KERNEL depthwise_planes(CONV_PARAMETERS(float), const divisor channels, const uint elements, const grid work) {
    FOR_OUTER(plane, work) {
        uint image = plane;
        const uint channel = divmod(&image, channels);
        const long start = (long)plane * g.height * g.width;
        global const float *own = weights + channel * WINDOW_Y * WINDOW_X;
        for (uint row = 0; row < g.out_height; row += ROWS) {
            const int top = row * STRIDE_Y - g.top;
            const long first = start + (long)max(top, 0) * g.width;
            const long last = start + (long)min(top + (INPUT_ROWS - 1) * DILATION_Y, (int)g.height - 1) * g.width;
            FOR_INNER(vector, work) {
                const int column = max(min((int)vector * WIDTH, (int)g.out_width - WIDTH), 0);  // the last one overlaps
                const int left = column * STRIDE_X - g.left;
                values acc[ROWS];
                UNROLL for (int r = 0; r < ROWS; r++) acc[r] = 0;
                if (first + left >= 0 && last + left + REACH <= elements) add_lines(acc, x + start, own, top, left, true, g);
                else add_lines(acc, x + start, own, top, left, false, g);
                UNROLL for (int r = 0; r < ROWS; r++) {
                    if (row + r >= g.out_height) continue;
                    global OUT_TYPE *to = y + ((size_t)(plane * g.out_height + row + r) * g.out_width + column);
                    const floats result = apply_epilogue(AFFINE(acc[r], scales[channel], biases[channel]), 0, 0, WIDTH,
                                                         false, 0.0f, EPILOGUE);
                    if (g.out_width >= WIDTH) store(to, result);
                    else store_some(to, result, g.out_width);
                }
            }
        }
    }
}
