// Takes listed slices along one axis of a dense tensor. Elements are moved as bits.
#include "include/common.cl"
#include "include/storage.cl"
#include "indexing/index.cl"

KERNEL gather(global const IN_TYPE *restrict x, global const INDEX *restrict indices, global IN_TYPE *restrict y,
#if CHECKED
              global long *restrict bad_index, const int check,
#endif
              const int size, const divisor count, const grid work) {
    const uint inner = work.inners.size * WIDTH;
    FOR_OUTER(index, work) {
        uint outer = index;
        const uint position = POSITION(indices[divmod(&outer, count)], size);
        const uint source = (outer * size + position) * inner;
        FOR_INNER(vector, work)
            WRITE(IN_TYPE, READ(IN_TYPE, x + source + vector * WIDTH), y + index * inner + vector * WIDTH);
    }
}
