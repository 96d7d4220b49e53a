// What a kernel does to each finished accumulator: an expression of it, of numbers, and of tensors that broadcast.
// The result is seen as rows of channels. Numbers are arguments, so ReLU, ReLU6 and no activation share a program.
#include "include/functions.cl"
#include "include/operands.cl"

// The operand, if any, that the kernel fetches itself and passes as `staged`.
#ifndef STAGED
#define STAGED (-1)
#endif

typedef struct {
    uint offset;
    int strides[3];  // of the axes that a row's index is split into, from the fastest to the slowest
    divisor sizes[2];
} operand_layout;

typedef struct {
    float numbers[NUMBER_COUNT ? NUMBER_COUNT : 1];
#if TENSOR_COUNT
    operand_layout layouts[TENSOR_COUNT];
#endif
} epilogue;

FUNCTION uint operand_row(const operand_layout layout, int rank, uint row) {
    uint offset = layout.offset;
    UNROLL for (int axis = 0; axis < rank; axis++)
        offset += (axis == rank - 1 ? row : divmod(&row, layout.sizes[axis % 2])) * layout.strides[axis];
    return offset;
}

#define EPILOGUE_PARAMETERS OPERANDS(OPERAND_PARAMETER) const epilogue e
#define OPERAND_NAME(i, stored, widened, type, step, rank) operand##i,
#define EPILOGUE OPERANDS(OPERAND_NAME) e
#define OPERAND_AT(i, step, rank) (operand##i + operand_row(e.layouts[i], rank, row) + channel * step)
#define READ_OPERAND(i, stored, widened, type, step, rank) \
    const floats value##i = \
        i == STAGED ? staged : count > 0 ? read##i(OPERAND_AT(i, step, rank), 1, count, aligned) : 0.0f;
#define PREFETCH_OPERAND(i, stored, widened, type, step, rank) \
    if (step && rank) PREFETCH(OPERAND_AT(i, step, rank));

// For WIDTH adjacent channels, of which the first `count` exist. `aligned` says that `channel` starts a vector.
FUNCTION floats apply_epilogue(floats accumulator, uint row, size_t channel, int count, bool aligned, floats staged,
                               EPILOGUE_PARAMETERS) {
    OPERANDS(READ_OPERAND)
    STEPS
    return RESULT;
}

FUNCTION void prefetch_operands(uint row, size_t channel, EPILOGUE_PARAMETERS) { OPERANDS(PREFETCH_OPERAND) }
