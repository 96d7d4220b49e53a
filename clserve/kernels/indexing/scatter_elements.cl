// Combines updates[outer, i, inner] into y[outer, indices[outer, i, inner], inner].
// One work-item applies all of a line's updates in order, so repeated indices give the same result on any device.
#include "include/common.cl"
#include "include/storage.cl"
#include "include/functions.cl"
#include "include/lines.cl"
#include "indexing/index.cl"

#define op_replace(old, update) (update)

KERNEL scatter_elements(global const IN_TYPE *restrict updates, const line_layout in,
                        global const INDEX *restrict indices, const line_layout listed, global IN_TYPE *restrict y,
#if CHECKED
                        global long *restrict bad_index, const int check,
#endif
                        const int size, const uint count, const grid work) {
    FOR_OUTER(outer, work)
        for (uint i = 0; i < count; i++)
            FOR_INNER(inner, work) {
                const uint position = POSITION(indices[element_at(listed, outer, i, inner)], size);
                const IN_TYPE update = updates[element_at(in, outer, i, inner)];
                global IN_TYPE *to = y + ((outer * size + position) * work.inners.size + inner);
                *to = COMBINE(*to, update);
            }
}
