// Resizes two adjacent axes of a tensor. Each output blends TAPS_Y x TAPS_X inputs, which tables list.
#include "include/common.cl"
#include "include/storage.cl"

typedef struct {
    int index;
    float weight;
} tap;

KERNEL resample(global const IN_TYPE *restrict x, global OUT_TYPE *restrict y, const row_layout in,
                const row_layout out, global const tap *restrict down, global const tap *restrict across,
                const uint height, const uint width, const divisor out_height, const divisor out_width,
                const grid work) {
    FOR_OUTER(pixel, work) {
        uint image = pixel;
        global const tap *columns = across + divmod(&image, out_width) * TAPS_X;
        global const tap *rows = down + divmod(&image, out_height) * TAPS_Y;
        FOR_INNER(vector, work) {
            floats sum = 0;
            for (int i = 0; i < TAPS_Y; i++)
                for (int j = 0; j < TAPS_X; j++) {
                    const float weight = rows[i].weight * columns[j].weight;
                    const uint source = ((image * height + rows[i].index) * width + columns[j].index) * in.pitch;
                    const floats v = load(x + in.offset + source + vector * WIDTH);
                    sum += weight == 0.0f ? (floats)0 : weight * v;  // or an unused infinity would give NaN
                }
            store(y + out.offset + pixel * out.pitch + vector * WIDTH, sum);
        }
    }
}
