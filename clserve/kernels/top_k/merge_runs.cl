// One pass of a merge sort of each line's candidates: sorted runs of `run` become sorted runs of `merged`.
// An element's new position is the number of elements that precede it, which a binary search of each run counts.
#include "include/common.cl"
#include "top_k/order.cl"

KERNEL merge_runs(global const WORD *restrict x, const scores_layout in, CANDIDATE_PARAMETERS,
                  global INDEX *restrict y, const uint run, const divisor merged, const grid work) {
    FOR_OUTER(row, work) {
        const scores line = scores_of(x, in, row);
        FOR_INNER(i, work) {
            const uint index = CANDIDATE(row, i);
            const KEY key = key_at(line, index);
            const uint first = divide(i, merged) * merged.size, end = min(first + merged.size, count);
            uint position = first;
            for (uint start = first; start < end; start += run) {
                uint low = start, high = min(start + run, end);
                while (low < high) {
                    const uint middle = (low + high) / 2, other = CANDIDATE(row, middle);
                    const bool is_before = precedes(key_at(line, other), other, key, index);
                    low = is_before ? middle + 1 : low;
                    high = is_before ? high : middle;
                }
                position += low - start;
            }
            y[row * count + position] = index;
        }
    }
}
