// What the kernels for products of two activations share: both are stacks of matrices, which may broadcast.
#include "include/common.cl"
#include "include/storage.cl"

typedef struct {
    divisor size;
    int a_stride, b_stride;
} stack_axis;

typedef struct {
    uint rows, columns, depth, a_offset, b_offset;
    int a_row, a_step, b_pitch;
    divisor strips;  // of ROWS rows, in one matrix
    stack_axis stack[RANK];  // from the fastest to the slowest
} geometry;

typedef struct {
    uint first_row, a, b, y;  // the last three are where the matrices start
} strip_place;

FUNCTION strip_place locate_strip(uint strip, const geometry g) {
    strip_place place = {divmod(&strip, g.strips) * ROWS, g.a_offset, g.b_offset};
    place.y = strip * g.rows * g.columns;
    UNROLL for (int axis = 0; axis < RANK; axis++) {
        const uint position = divmod(&strip, g.stack[axis].size);
        place.a += position * g.stack[axis].a_stride;
        place.b += position * g.stack[axis].b_stride;
    }
    return place;
}
