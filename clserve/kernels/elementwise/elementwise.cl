// Evaluates an expression for each element. With strides for each tensor, it also copies, broadcasts and transposes.
// Elements are walked in lines along the output's fastest axis, WIDTH at a time.
#include "include/common.cl"
#include "include/storage.cl"
#include "include/functions.cl"
#include "include/operands.cl"

typedef struct {
    uint offset;
    int step, strides[RANK];
} layout;

typedef struct {
    uint length;
    divisor runs, sizes[RANK];  // a CPU takes a long line in runs. The axes are from the fastest to the slowest.
    layout layouts[COUNT + 1];  // the output's is last
} walk;

#define READ_OPERAND(i, stored, widened, type, along, rank) \
    const int step##i = along == STRIDED ? w.layouts[i].step : along; \
    const VECTOR(type) value##i = read##i(operand##i + (starts[i] + column * step##i), step##i, count, true);

KERNEL elementwise(OPERANDS(OPERAND_PARAMETER) global OUT_TYPE *restrict y, const walk w, const grid work) {
    FOR_OUTER(run, work) {
        uint line = run, starts[COUNT + 1];
        const uint first = IS_CPU ? divmod(&line, w.runs) * work.inners.size * WIDTH : 0;
        UNROLL for (int i = 0; i <= COUNT; i++) starts[i] = w.layouts[i].offset;
        UNROLL for (int axis = 0; axis < RANK; axis++) {
            const uint position = axis == RANK - 1 ? line : divmod(&line, w.sizes[axis]);
            UNROLL for (int i = 0; i <= COUNT; i++) starts[i] += position * w.layouts[i].strides[axis];
        }

        FOR_INNER(vector, work) {
            const uint column = first + vector * WIDTH;
            if (IS_CPU && column >= w.length) break;
            const int count = IS_CPU ? min(w.length - column, (uint)WIDTH) : WIDTH;
            OPERANDS(READ_OPERAND)
            STEPS
            if (count == WIDTH) store(y + (starts[COUNT] + column), RESULT);
            else store_some(y + (starts[COUNT] + column), RESULT, count);
        }
    }
}
