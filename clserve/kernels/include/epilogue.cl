// What a kernel does to each finished accumulator: an expression of it, of numbers, and of tensors that broadcast.
// The result is seen as rows of channels. Numbers are arguments, so ReLU, ReLU6 and no activation share a program.
#include "include/functions.cl"
#include "include/operands.cl"

// Where the result is rounded to float16 anyway, the exact erf would cost a GEMM with GELU a third of its time.
// This fit is within 3e-5 of GELU before the hardware's tanh rounds it to 11 bits.
#if defined(APPROXIMATE_ERF) && OUT_IS_HALF
FUNCTION floats approximate_erf(floats v) {
    const floats square = fmin(v * v, 25.0f);
    float_lanes result = {v * (1.12784647f + square * (0.104667773f - 0.00198847925f * square))};
    UNROLL for (int i = 0; i < WIDTH; i++) asm("tanh.approx.f32 %0, %0;" : "+f"(result.lane[i]));
    return result.all;
}
#define op_erf approximate_erf
#define op_gelu(v) (0.5f * (v) * approximate_erf((v) * M_SQRT1_2_F) + 0.5f * (v))
#endif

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
    float numbers[NUMBER_COUNT];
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
#define NUMBER(i) e.numbers[i]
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
