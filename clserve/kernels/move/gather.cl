// Takes listed slices along one axis of a dense tensor. Elements are moved as bits.
// An index outside the axis takes its nearest end, so that no batch can read foreign memory.
// With CHECKED it is reported too. Where several are outside, any one of them is.
#include "include/common.cl"
#include "include/storage.cl"

KERNEL gather(global const IN_TYPE *restrict x, global const INDEX *restrict indices, global IN_TYPE *restrict y,
#if CHECKED
              global long *restrict bad_index, const int check,
#endif
              const int size, const divisor count, const grid work) {
    const uint inner = work.inners.size * WIDTH;
    FOR_OUTER(index, work) {
        uint outer = index;
        const long given = indices[divmod(&outer, count)], wrapped = given < 0 ? given + size : given;
#if CHECKED
        if (wrapped < 0 || wrapped >= size) {
            bad_index[0] = check;
            bad_index[1] = given;
        }
#endif
        const uint source = (outer * size + (uint)min(max(wrapped, 0L), size - 1L)) * inner;
        FOR_INNER(vector, work)
            WRITE(IN_TYPE, READ(IN_TYPE, x + source + vector * WIDTH), y + index * inner + vector * WIDTH);
    }
}
