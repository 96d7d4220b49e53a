// For CPUs: lists the first `k` elements of each line, in any order.
// They are kept in a binary heap whose root is the last of them, so most elements cost one comparison.
#include "include/common.cl"
#include "top_k/order.cl"

// Puts `index` at `parent` or below it.
FUNCTION void sift_down(global uint *heap, uint k, scores line, uint parent, uint index) {
    const KEY key = key_at(line, index);
    for (uint child = 2 * parent + 1; child < k; parent = child, child = 2 * parent + 1) {
        const uint left = heap[child], right = heap[min(child + 1, k - 1)];
        child += precedes(key_at(line, left), left, key_at(line, right), right);
        if (!precedes(key, index, key_at(line, heap[child]), heap[child])) break;
        heap[parent] = heap[child];
    }
    heap[parent] = index;
}

KERNEL select_by_heap(global const WORD *restrict x, const scores_layout in, const uint length,
                      global uint *restrict selected, const uint k, const grid work) {
    FOR_OUTER(row, work) {
        const scores line = scores_of(x, in, row);
        global uint *heap = selected + row * k;
        for (uint i = k; i-- > 0;) sift_down(heap, k, line, i, i);
        KEY threshold = key_at(line, heap[0]);
        for (uint i = k; i < length; i++)
            if (key_at(line, i) > threshold) {
                sift_down(heap, k, line, 0, i);
                threshold = key_at(line, heap[0]);
            }
    }
}
