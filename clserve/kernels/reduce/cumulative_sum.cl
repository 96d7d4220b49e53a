// The running sum along each line, added in order. With `exclusive`, an element is not part of its own sum.
#include "include/common.cl"
#include "include/storage.cl"
#include "include/lines.cl"

KERNEL cumulative_sum(global const IN_TYPE *restrict x, const line_layout in, global OUT_TYPE *restrict y,
                      const uint length, const uint exclusive, const divisor inners, const grid work) {
    FOR_OUTER(line, work) {
        uint outer = line;
        const uint inner = divmod(&outer, inners);
        VALUE sum = 0;
        for (uint i = 0; i < length; i++) {
            const VALUE before = sum;
            sum += load_one(x + element_at(in, outer, i, inner));
            store_one(y + ((outer * length + i) * inners.size + inner), exclusive ? before : sum);
        }
    }
}
