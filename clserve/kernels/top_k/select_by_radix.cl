// For GPUs: a work-group lists the first `k` candidates of one chunk of a line, in any order. A chunk has at least k.
//
// Radix selection. An element's key, followed by the complement of its index, is a number that no other element has.
// Each pass counts the values of one more byte of these numbers, which gives that byte of the k-th largest.
#include "include/common.cl"
#include "top_k/order.cl"

#define BINS 256
#define KEY_BITS (8 * (int)sizeof(KEY))
#define FOR_CANDIDATES(i) for (uint i = first + item; i < end; i += GROUP_SIZE)

KERNEL select_by_radix(global const WORD *restrict x, const scores_layout in, CANDIDATE_PARAMETERS,
                       global uint *restrict selected, const uint k, const divisor chunks) {
    local uint histogram[BINS], found_byte, found_before, found_count, written;
    const uint item = get_local_id(0), group = get_group_id(0);
    uint row = group;
    const ulong chunk = divmod(&row, chunks);
    const uint first = count * chunk / chunks.size, end = count * (chunk + 1) / chunks.size;
    const scores line = scores_of(x, in, row);

    KEY key_prefix = 0, key_mask = 0;
    uint index_prefix = 0, index_mask = 0, needed = k;
    if (item == 0) written = 0;
    // The loop ends once all the candidates that share the prefix are needed, at the latest with the last byte.
    for (int shift = KEY_BITS + 24, is_done = 0; !is_done; shift -= 8) {
        for (uint bin = item; bin < BINS; bin += GROUP_SIZE) histogram[bin] = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        FOR_CANDIDATES(i) {
            const uint index = CANDIDATE(row, i);
            const KEY key = key_at(line, index);
            if ((key & key_mask) == key_prefix && (~index & index_mask) == index_prefix)
                atomic_inc(histogram + ((shift >= 32 ? (uint)(key >> (shift - 32)) : ~index >> shift) & 0xFF));
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item == 0) {
            uint bin = BINS - 1, before = 0;
            for (; bin > 0 && before + histogram[bin] < needed; bin--) before += histogram[bin];
            found_byte = bin, found_before = before, found_count = histogram[bin];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (shift >= 32) key_prefix |= (KEY)found_byte << (shift - 32), key_mask |= (KEY)0xFF << (shift - 32);
        else index_prefix |= found_byte << shift, index_mask |= 0xFFu << shift;
        needed -= found_before;
        is_done = found_count == needed || shift == 0;
    }

    FOR_CANDIDATES(i) {
        const uint index = CANDIDATE(row, i);
        const KEY key = key_at(line, index) & key_mask;
        if (key > key_prefix || (key == key_prefix && (~index & index_mask) >= index_prefix))
            selected[group * k + atomic_inc(&written)] = index;
    }
}
