// Transposes each image's rows x columns matrix on a CPU, 8 x 8 at a time in registers.
// The outer loop is over strips of STRIP pixels, and the inner one over channels.
#include "include/common.cl"
#include "include/storage.cl"

FUNCTION void transpose_block(global const IN_TYPE *from, size_t columns, global OUT_TYPE *to, size_t rows) {
    float8 v[8], w[8];
    UNROLL for (int i = 0; i < 8; i++) v[i] = load(from + i * columns);
    // Interleave single values, then pairs, then halves: each line is one shuffle instruction.
    UNROLL for (int i = 0; i < 8; i += 2) {
        const float16 both = (float16)(v[i], v[i + 1]);
        w[i] = both.s08194c5d;
        w[i + 1] = both.s2a3b6e7f;
    }
    UNROLL for (int i = 0; i < 4; i++) {
        const float16 both = (float16)(w[i / 2 * 4 + i % 2], w[i / 2 * 4 + i % 2 + 2]);
        v[2 * i] = both.s018945cd;
        v[2 * i + 1] = both.s23ab67ef;
    }
    UNROLL for (int i = 0; i < 4; i++) {
        store(to + i * rows, (float8)(v[i].lo, v[i + 4].lo));
        store(to + (i + 4) * rows, (float8)(v[i].hi, v[i + 4].hi));
    }
}

KERNEL transpose_blocks(global const IN_TYPE *restrict x, global OUT_TYPE *restrict y, const uint rows,
                        const uint columns, const divisor strips, const grid work) {
    const uint pixels = IN_PLANAR ? columns : rows, channels = IN_PLANAR ? rows : columns;
    FOR_OUTER(strip, work) {
        uint image = strip;
        const uint first = divmod(&image, strips) * STRIP, last = min(first + STRIP, pixels);
        global const IN_TYPE *from = x + image * rows * columns;
        global OUT_TYPE *to = y + image * rows * columns;
        FOR_INNER(block, work) {
            const uint channel = min(block * 8, channels - 8);  // the last block overlaps its neighbour
            for (uint pixel = first; pixel < last; pixel += 8) {
                const uint row = IN_PLANAR ? channel : pixel, column = IN_PLANAR ? pixel : channel;
                // The planes are long runs that the hardware prefetches. Pixels are strided, so it does not.
                UNROLL for (int i = 0; i < 8; i += 2) {
                    const size_t ahead = (pixel + i + block % 2) * channels + channel + 16;
                    if (IN_PLANAR) PREFETCH(to + ahead);
                    else PREFETCH(from + ahead);
                }
                if (pixel + 8 <= last) {
                    transpose_block(from + row * columns + column, columns, to + column * rows + row, rows);
                    continue;
                }
                for (uint r = row; r < min(row + 8, rows); r++)
                    for (uint c = column; c < min(column + 8, columns); c++)
                        store_one(to + c * rows + r, load_one(from + r * columns + c));
            }
        }
    }
}
