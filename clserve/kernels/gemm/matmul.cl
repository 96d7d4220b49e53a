// Products of stacks of matrices, for two operands that both depend on the batch. Dense layers are convolutions.
//
// A work-item keeps ROWS x VECTORS vectors of accumulators in registers. `a` has any strides. `b` is dense, and its
// rows are padded to whole blocks with elements whose products are never stored.
#include "include/common.cl"
#include "include/storage.cl"

#define BLOCK (VECTORS * WIDTH)

typedef struct {
    divisor size;
    int a_stride, b_stride;
} stack_axis;

typedef struct {
    uint rows, columns, depth, a_offset;
    int a_row, a_step;
    divisor strips;
    stack_axis stack[RANK];  // from the fastest to the slowest
} geometry;

KERNEL matmul(global const IN_TYPE *restrict a, global const IN_TYPE *restrict b, global OUT_TYPE *restrict y,
              const geometry g, const grid work) {
    const uint pitch = work.inners.size * BLOCK;
    FOR_OUTER(strip, work) {
        uint rest = strip, a_start = g.a_offset, b_start = 0;
        const uint first = divmod(&rest, g.strips) * ROWS, matrix = rest;
        UNROLL for (int axis = 0; axis < RANK; axis++) {
            const uint position = divmod(&rest, g.stack[axis].size);
            a_start += position * g.stack[axis].a_stride;
            b_start += position * g.stack[axis].b_stride;
        }
        global const IN_TYPE *lines[ROWS];
        UNROLL for (uint r = 0; r < ROWS; r++) lines[r] = a + (a_start + min(first + r, g.rows - 1) * g.a_row);

        FOR_INNER(block, work) {
            values acc[ROWS][VECTORS];
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < VECTORS; v++) acc[r][v] = 0;
            global const IN_TYPE *from = b + b_start + block * BLOCK;
            long along = 0;
            _Pragma("unroll 4") for (uint k = 0; k < g.depth; k++, from += pitch, along += g.a_step) {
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
                    global OUT_TYPE *to = y + (matrix * g.rows + first + r) * g.columns + column;
                    if (remaining >= WIDTH && (IS_CPU || g.columns % WIDTH == 0)) store(to, acc[r][v]);
                    else store_some(to, acc[r][v], remaining);
                }
        }
    }
}
