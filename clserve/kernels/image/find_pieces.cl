// Finds the state and the sums at the start of each piece. One group takes one image, and a work-item a run of pieces.
//
// Each decodes its run from a guessed state, and then again from where its neighbour really ended, until no end moves.
// Huffman codes fall into step by themselves, so that takes few rounds, which stop at the first piece that is in step.
#include "image/huffman.cl"

// A scan that never falls into step would be decoded serially. After this many pieces, the host is faster.
#define MOST_SERIAL_PIECES 4096

FUNCTION bool is_same(state a, state b) {
    return a.bit == b.bit && a.segment == b.segment && a.block == b.block && a.coefficient == b.coefficient;
}

FUNCTION state guess(const scan s, uint bit) {
    uint low = 0, high = s.segments - 1;
    while (low < high) {
        const uint middle = (low + high) / 2;
        if (s.boundaries[middle] > bit) high = middle;
        else low = middle + 1;
    }
    return (state){bit, low, 0, 0};
}

// After a restart, sums no longer depend on what came before.
FUNCTION sums followed_by(sums a, sums b, bool restarts) {
    return restarts ? b : (sums){a.blocks + b.blocks, {a.dc[0] + b.dc[0], a.dc[1] + b.dc[1], a.dc[2] + b.dc[2]}};
}

KERNEL find_pieces(global const image_record *records, global const uchar *files, global const uint *words,
                   global const uint *boundaries, global piece *pieces, global image_status *statuses) {
    local huffman_tables tables;
    local state ends[GROUP_SIZE];
    local sums totals[GROUP_SIZE];
    local uint last_move;
    global const image_record *r = records + get_group_id(1);
    global image_status *status = statuses + get_group_id(1);
    const scan s = scan_of(r, words, boundaries, status->bits);
    const uint item = get_local_id(0), count = (s.bits + PIECE_BITS - 1) / PIECE_BITS;
    const uint run = max((count + GROUP_SIZE - 1) / GROUP_SIZE, 1u), runs = (count + run - 1) / run;
    const uint first = min(item * run, count), last = min(first + run, count);
    const uint most_rounds = max(MOST_SERIAL_PIECES / run, 4u);
    const sums none = {0, {0, 0, 0}};
    pieces += r->at.pieces;
    if (item == 0) last_move = 0;
    build_tables(&tables, files + r->at.file, &r->header);

    bool is_stale = item < runs, has_moved;
    state start = {0, 0, 0, 0};
    if (is_stale && item > 0) start = guess(s, first * PIECE_BITS);
    uint round = 0;
    do {
        state at = start;
        for (uint p = first; is_stale && p < last && !(round && is_same(at, pieces[p].start)); p++) {
            piece own = {at, none};  // for now with the piece's own sums
            decode_piece(s, &tables, p, &at, &own.before, 0, false);
            pieces[p] = own;
            if (p + 1 == last) ends[item] = at;
        }
        round++;
        barrier(CLK_LOCAL_MEM_FENCE);
        is_stale = item > 0 && item < runs && !is_same(ends[item - 1], start);
        if (is_stale) start = ends[item - 1], atomic_max(&last_move, round);
        barrier(CLK_LOCAL_MEM_FENCE);
        has_moved = last_move == round;
    } while (has_moved && round < most_rounds);

#define RESTARTS(p) (((p) + 1 < last ? pieces[(p) + 1].start.segment : ends[item].segment) != pieces[p].start.segment)
    sums total = none;
    for (uint p = first; p < last; p++) total = followed_by(total, pieces[p].before, RESTARTS(p));
    totals[item] = total;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (item == 0) {
        sums before = none;
        for (uint i = 0; i < runs; i++) {
            const sums own = totals[i];
            totals[i] = before;
            before = followed_by(before, own, ends[i].segment != (i ? ends[i - 1].segment : 0));
        }
        if (runs && (has_moved || ends[runs - 1].segment != s.segments)) *status = (image_status){0, 1};
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    total = totals[item];
    for (uint p = first; p < last; p++) {
        const sums own = pieces[p].before;
        pieces[p].before = total;
        total = followed_by(total, own, RESTARTS(p));
    }
}
