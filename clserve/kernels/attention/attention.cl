// What the attention kernels share. Each goes through the keys a block at a time with an online softmax: it keeps
// every query's running maximum, total and weighted values, so the scores never reach device memory.
//
// q, k, v and y are stacks of matrices with contiguous rows of HEAD or VALUE_HEAD elements. Masks and biases are the
// operands of an expression of the score. Their vectors lie along the queries on a CPU, and else along the keys.
#include "include/common.cl"
#include "include/storage.cl"
#include "include/functions.cl"
#include "include/operands.cl"

enum { Q, K, V, Y, FIRST_OPERAND };
#define TENSORS (FIRST_OPERAND + TENSOR_COUNT)

typedef struct {
    uint offset;
    int across, along;  // the strides from line to line, and within a line
    int stack[RANK];
} layout;

typedef struct {
    uint queries, keys;
    float scale;
    divisor blocks, sizes[RANK];  // the blocks of queries in a matrix, and the stack from the fastest axis to the slowest
    layout layouts[TENSORS];
    float numbers[NUMBER_COUNT];
} geometry;

// Finds where a block's matrices start, and returns the block's index among those of its matrix.
FUNCTION uint locate_block(uint block, const geometry g, uint starts[TENSORS]) {
    const uint index = divmod(&block, g.blocks);
    UNROLL for (int i = 0; i < TENSORS; i++) starts[i] = g.layouts[i].offset;
    UNROLL for (int axis = 0; axis < RANK; axis++) {
        const uint position = axis == RANK - 1 ? block : divmod(&block, g.sizes[axis]);
        UNROLL for (int i = 0; i < TENSORS; i++) starts[i] += position * g.layouts[i].stack[axis];
    }
    return index;
}

#define ROW(tensor, which, index) (tensor + (starts[which] + (index) * g.layouts[which].across))

#define op_choose_nonzero(condition, a, b) ((condition) != 0.0f ? (a) : (b))
#define NUMBER(i) g.numbers[i]
#define READ_OPERAND(i, stored, widened, type, step, rank) \
    const int stride##i = step == STRIDED ? g.layouts[FIRST_OPERAND + i].along : step; \
    const uint start##i = starts[FIRST_OPERAND + i] + (rank ? line * g.layouts[FIRST_OPERAND + i].across : 0); \
    const floats value##i = read##i(operand##i + (start##i + first * stride##i), stride##i, count, ALIGNED_OPERANDS);
#define SCORE_PARAMETERS OPERANDS(OPERAND_PARAMETER) const geometry g
#define SCORE(product, line, first, count) score(product, line, first, count, starts, OPERANDS(OPERAND_NAME) g)

// For WIDTH positions from `first` in a line, of which `count` exist. At least one must.
FUNCTION floats score(floats product, uint line, uint first, int count, const uint starts[TENSORS], SCORE_PARAMETERS) {
    const floats accumulator = product * g.scale;
    OPERANDS(READ_OPERAND)
    STEPS
    return RESULT;
}

// What is subtracted from a query's scores. While all are masked, minus infinity would turn them into NaN.
#define SHIFT(maximum) ((maximum) == -INFINITY ? 0.0f : (maximum))
// A fully masked row has a total of zero, and so gives NaN, as a softmax does.
#define AVERAGE(sum, inverse) (ZEROES_NAN_ROWS ? ((inverse) < INFINITY ? (sum) * (inverse) : 0.0f) : (sum) * (inverse))

#define ATTENTION_PARAMETERS \
    global const IN_TYPE *restrict q, global const IN_TYPE *restrict k, global const IN_TYPE *restrict v, \
    global OUT_TYPE *restrict y, SCORE_PARAMETERS
