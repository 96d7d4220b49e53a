// Reads the tensor operands of an expression, WIDTH elements at a time.
//
// OPERANDS(X) lists them as X(index, stored type, how it widens, type, step, rank). A step is the stride between
// lanes: 0, 1, or STRIDED for any other. The rank is the number of axes that a row's index is split into.
#define STRIDED 2
#define FROM_PLAIN(type, v) CONVERT(type, v)
#define FROM_HALF(type, v) VECTOR(vload_half)(0, (const half *)&(v))

// Only the first `count` elements are read, and there must be one.
#define DEFINE_READER(i, stored, widened, type, step, rank) \
    FUNCTION VECTOR(type) read##i(global const stored *from, int stride, int count, bool aligned) { \
        union { VECTOR(stored) all; stored lane[WIDTH]; } v; \
        if (step == 0) v.all = *from; \
        else if (step == 1 && aligned && count >= WIDTH) v.all = READ(stored, from); \
        else UNROLL for (int lane = 0; lane < WIDTH; lane++) v.lane[lane] = from[min(lane, count - 1) * stride]; \
        const VECTOR(stored) all = v.all; \
        return widened(type, all); \
    }
OPERANDS(DEFINE_READER)

#define OPERAND_PARAMETER(i, stored, widened, type, step, rank) global const stored *operand##i,
#define OPERAND_NAME(i, stored, widened, type, step, rank) operand##i,
