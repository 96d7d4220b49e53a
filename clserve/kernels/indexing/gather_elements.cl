// y[outer, i, inner] = x[outer, indices[outer, i, inner], inner]. Elements are moved as bits.
#include "include/common.cl"
#include "include/lines.cl"
#include "indexing/index.cl"

KERNEL gather_elements(global const WORD *restrict x, const line_layout in, global const INDEX *restrict indices,
                       const line_layout listed, global WORD *restrict y,
#if CHECKED
                       global long *restrict bad_index, const int check,
#endif
                       const int size, const divisor count, const grid work) {
    FOR_OUTER(index, work) {
        uint outer = index;
        const uint i = divmod(&outer, count);
        FOR_INNER(inner, work) {
            const uint position = POSITION(indices[element_at(listed, outer, i, inner)], size);
            y[index * work.inners.size + inner] = x[element_at(in, outer, position, inner)];
        }
    }
}
