// A forward depthwise convolution with a small window, vectorised over channels.
//
// A work-item computes ROWS x COLUMNS adjacent pixels, and loads each input that their windows share once.
// Padding is read from `zeros`, so that the loads have no branches between them.
#include "conv/conv.cl"

#define INPUT_ROWS ((ROWS - 1) * STRIDE_Y + WINDOW_Y)
#define INPUT_COLUMNS ((COLUMNS - 1) * STRIDE_X + (WINDOW_X - 1) * DILATION_X + 1)
#define INNER (INPUT_COLUMNS > 1)  // a column that is seldom padding

// A CPU goes through one vector's taps after another, and a GPU's neighbouring items read adjacent channels.
#if IS_CPU
#define WEIGHT_AT(tap) (channel * WINDOW_Y * WINDOW_X + (tap) * WIDTH)
#else
#define WEIGHT_AT(tap) ((tap) * channels + channel)
#endif

KERNEL depthwise(CONV_PARAMETERS(WEIGHT_TYPE), global const IN_TYPE *restrict zeros, const divisor bands,
                 const divisor strips, const grid work) {
    // Dense tensors have a program of their own, without the offsets and the second pitch.
    const size_t channels = g.out_channels, out_pitch = IN_PLACE ? g.out_pitch : channels;
    const uint offset = IN_PLACE ? g.offset : 0;
    FOR_OUTER(strip, work) {
        uint image = strip;
        const uint column = divmod(&image, strips) * COLUMNS, row = divmod(&image, bands) * ROWS;
        const int left = column * STRIDE_X - g.left, top = row * g.stride_y - g.top;
        const uint corner = (image * g.out_height + row) * g.out_width + column;
        const size_t target = IN_PLACE ? output_offset(corner, g) : corner * g.out_channels;
        global const IN_TYPE *from[INPUT_ROWS][INPUT_COLUMNS];
        UNROLL for (int j = 0; j < INPUT_ROWS; j++) {
            const int line = top + j * DILATION_Y;
            const uint start = offset + ((image * g.height + line) * g.width + left) * g.pitch;
            UNROLL for (int i = 0; i < INPUT_COLUMNS; i++)
                from[j][i] = within(line, g.height) & within(left + i, g.width) ? x + (start + i * g.pitch) : zeros;
        }

        FOR_INNER(vector, work) {
            const size_t channel = (size_t)vector * WIDTH;
#if IS_CPU
            // The hardware prefetcher cannot follow so many short runs, so the next strip's new data is prefetched.
            const size_t inputs_ahead = (INPUT_COLUMNS - INNER) * (size_t)g.pitch + channel * COLUMNS * STRIDE_X;
            UNROLL for (int j = max(INPUT_ROWS - ROWS * STRIDE_Y, 0); j < INPUT_ROWS; j++)
                UNROLL for (int i = 0; i < COLUMNS * STRIDE_X * WIDTH; i += LINE)
                    PREFETCH(from[j][INNER] + inputs_ahead + i);
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int i = 0; i < COLUMNS * WIDTH; i += LINE)
                    PREFETCH(y + target + (r * g.out_width + COLUMNS) * out_pitch + channel * COLUMNS + i);
#endif
            // These are read once and early. Behind the stores' branches, they would cost a GPU a third more time.
            const floats scale = READ(float, scales + channel), bias = READ(float, biases + channel);
            values acc[ROWS][COLUMNS];
            UNROLL for (int i = 0; i < ROWS * COLUMNS; i++) acc[i / COLUMNS][i % COLUMNS] = FIRST_SUM(0, channel);

            UNROLL for (int j = 0; j < INPUT_ROWS; j++) {
                values inputs[INPUT_COLUMNS];
                UNROLL for (int i = 0; i < INPUT_COLUMNS; i++) inputs[i] = CENTRED(load(from[j][i] + channel));
                UNROLL for (int r = 0; r < ROWS; r++) {
                    const int ky = j - r * STRIDE_Y;
                    UNROLL for (int kx = 0; kx < WINDOW_X; kx++) {
                        if (ky < 0 || ky >= WINDOW_Y) continue;
                        const values weight =
                            WIDENED_WEIGHTS(READ(WEIGHT_TYPE, weights + WEIGHT_AT(ky * WINDOW_X + kx)), channel);
                        UNROLL for (int c = 0; c < COLUMNS; c++)
                            acc[r][c] = inputs[c * STRIDE_X + kx * DILATION_X] * weight + acc[r][c];
                    }
                }
            }
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int c = 0; c < COLUMNS; c++) {
                    const uint step = r * g.out_width + c;
                    if ((r == 0 || row + r < g.out_height) && column + c < g.out_width)
                        store(y + (target + step * out_pitch + channel),
                              apply_epilogue(AFFINE(acc[r][c], scale, bias), corner + step, channel, WIDTH, true, 0.0f,
                                             EPILOGUE));
                }
        }
    }
}
