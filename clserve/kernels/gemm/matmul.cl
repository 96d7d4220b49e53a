// Products of stacks of matrices, for two operands that both depend on the batch. Dense layers are convolutions.
//
// A work-item keeps ROWS x VECTORS vectors of accumulators in registers. `a` has any strides. `b` is dense, and its
// rows are padded to whole blocks with elements whose products are never stored.
#include "gemm/stack.cl"

#define BLOCK (VECTORS * WIDTH)

KERNEL matmul(global const IN_TYPE *restrict a, global const IN_TYPE *restrict b, global OUT_TYPE *restrict y,
              const geometry g, const grid work) {
    FOR_OUTER(strip, work) {
        const strip_place place = locate_strip(strip, g);
        const uint first = place.first_row;
        global const IN_TYPE *lines[ROWS];
        UNROLL for (uint r = 0; r < ROWS; r++) lines[r] = a + (place.a + min(first + r, g.rows - 1) * g.a_row);

        FOR_INNER(block, work) {
            values acc[ROWS][VECTORS];
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < VECTORS; v++) acc[r][v] = 0;
            global const IN_TYPE *from = b + place.b + block * BLOCK;
            long along = 0;
            _Pragma("unroll 4") for (uint k = 0; k < g.depth; k++, from += g.b_pitch, along += g.a_step) {
                values row[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) row[v] = load(from + v * WIDTH);
                UNROLL for (int r = 0; r < ROWS; r++) {
                    const values input = load_one(lines[r] + along);
                    UNROLL for (int v = 0; v < VECTORS; v++) acc[r][v] = input * row[v] + acc[r][v];
                }
            }
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    const uint column = block * BLOCK + v * WIDTH;
                    const int remaining = first + r < g.rows ? g.columns - column : 0;
                    global OUT_TYPE *to = y + (place.y + (first + r) * g.columns + column);
                    if (remaining >= WIDTH && (IS_CPU || g.columns % WIDTH == 0)) store(to, acc[r][v]);
                    else store_some(to, acc[r][v], remaining);
                }
        }
    }
}
