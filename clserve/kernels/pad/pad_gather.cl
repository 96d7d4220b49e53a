// Padding on a GPU: each work-item gathers COUNT adjacent elements and writes them with one aligned store.
// A row has at least COUNT elements, so they come from two rows at most.
#include "pad/pad.cl"

typedef union {
    PACKET whole;
    ELEMENT element[COUNT];
} packet;

KERNEL pad_gather(global const ELEMENT *restrict x, global ELEMENT *restrict y, global const ELEMENT *restrict value,
                  const layout l, const divisor length, const uint total) {
    const uint first = get_global_id(0) * COUNT;
    if (first >= total) return;
    uint row = first;
    const uint start = divmod(&row, length);
    const int this_row = source_row(row, l), next_row = COUNT > 1 ? source_row(row + 1, l) : FILLED;
    const bool is_whole = first + COUNT <= total;

    packet gathered;
    UNROLL for (int i = 0; i < COUNT; i++) {
        const bool wraps = COUNT > 1 && start + i >= length.size;
        const int source = wraps ? next_row : this_row;
        uint position = start + i - (wraps ? length.size : 0);
        const uint part = HAS_RUN ? divmod(&position, l.run) : 0;
        const int kept = source_position(position, l.last);
        const bool filled = (MODE == CONSTANT && (source == FILLED || kept == FILLED)) || (wraps && !is_whole);
        gathered.element[i] = filled ? value[part % PATTERN] : x[source + kept * (HAS_RUN ? l.run.size : 1) + part];
    }
    if (is_whole) {
        *(global PACKET *)(y + first) = gathered.whole;
        return;
    }
    UNROLL for (int i = 0; i < COUNT; i++)
        if (first + i < total) y[first + i] = gathered.element[i];
}
