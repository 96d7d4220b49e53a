// Copies a scan without its stuffed bytes and restart markers, as big-endian words, and notes the bit at which each
// segment ends. One group goes through one image, CHUNK bytes a work-item at a time. A file starts at a whole chunk.
#include "image/image.cl"

#define CHUNK 16
#define RUN (GROUP_SIZE < 16 ? GROUP_SIZE : 16)  // of work-items, for a prefix sum in two levels
#define RUNS (GROUP_SIZE / RUN)
#define END_OF_IMAGE 0xD9
#define IS_RESTART(code) (((code) & 0xF8) == 0xD0)

KERNEL unstuff(global const image_record *records, global const uchar *files, global uchar *words, global uint *boundaries,
               global image_status *statuses) {
    local uint counts[GROUP_SIZE], run_counts[RUNS], end, is_irregular;  // a count is restarts << 16 | bytes
    global const image_record *r = records + get_group_id(1);
    global const uchar *file = files + r->at.file;
    const uint item = get_local_id(0), first = r->header.scan, last = first + r->header.scan_bytes;
    const uint segments = r->header.segments;
    words += 4 * (size_t)r->at.words, boundaries += r->at.boundaries;
    if (item == 0) end = last, is_irregular = 0;
    barrier(CLK_LOCAL_MEM_FENCE);

    uint bytes = 0, restarts = 0, found = last;
    for (uint tile = first / CHUNK * CHUNK; tile < found; tile += GROUP_SIZE * CHUNK) {
        // The host has seen the two bytes of an EOI marker at `last`, so each byte before that has a successor.
        const uint start = tile + item * CHUNK;
        union { uint4 all; uchar byte[CHUNK]; } own = {start < last ? *(global const uint4 *)(file + start) : 0};
        const uint before = start < last ? file[start - 1] : 0, after = start < last ? file[min(start + CHUNK, last)] : 0;
#define NEXT(i) ((i) == CHUNK - 1 ? after : own.byte[((i) + 1) % CHUNK])
        uint kept = 0, markers = 0;
        UNROLL for (int i = 0; i < CHUNK; i++) {
            const bool is_code = (i ? own.byte[(i + CHUNK - 1) % CHUNK] : before) == 0xFF;
            if (start + i < first || start + i >= last || is_code) continue;
            if (own.byte[i] != 0xFF || NEXT(i) == 0) kept |= 1 << i;
            else if (IS_RESTART(NEXT(i))) markers |= 1 << i;
            else atomic_min(&end, start + i);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        found = end;
        const uint real = found <= start ? 0 : (1u << min(found - start, (uint)CHUNK)) - 1;
        kept &= real, markers &= real;
        counts[item] = popcount(markers) << 16 | popcount(kept);
        barrier(CLK_LOCAL_MEM_FENCE);
        uint earlier = 0, total = 0;
        for (uint i = item / RUN * RUN; i < item; i++) earlier += counts[i];
        if (item % RUN == RUN - 1) run_counts[item / RUN] = earlier + counts[item];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint run = 0; run < RUNS; run++) {
            earlier += run < item / RUN ? run_counts[run] : 0;
            total += run_counts[run];
        }

        uint to = bytes + (earlier & 0xFFFF), restart = restarts + (earlier >> 16);
        UNROLL for (int i = 0; i < CHUNK; i++) {
            if (kept >> i & 1) words[to++ ^ 3] = own.byte[i];
            if (markers >> i & 1) {
                if (restart + 1 < segments && NEXT(i) % 8 == restart % 8) boundaries[restart] = 8 * to;
                else is_irregular = 1;
                restart++;
            }
        }
        bytes += total & 0xFFFF, restarts += total >> 16;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    if (item == 0) {
        for (uint i = bytes; i < (bytes / 4 + SPARE_WORDS) * 4; i++) words[i ^ 3] = 0;
        boundaries[segments - 1] = 8 * bytes;
        const bool is_usable = !is_irregular && bytes && restarts + 1 == segments && file[found + 1] == END_OF_IMAGE;
        statuses[get_group_id(1)] = (image_status){is_usable ? 8 * bytes : 0, !is_usable};
    }
}
