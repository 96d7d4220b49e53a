// Decodes each piece from its known state. A block's coefficients are in zigzag order, and have been set to zero.
#include "image/huffman.cl"

KERNEL read_coefficients(global const image_record *records, global const uchar *files, global const uint *words,
                         global const uint *boundaries, global const piece *pieces, global short *coefficients,
                         global image_status *statuses) {
    local huffman_tables tables;
    global const image_record *r = records + get_group_id(1);
    global image_status *status = statuses + get_group_id(1);
    const scan s = scan_of(r, words, boundaries, status->bits);
    const uint count = (s.bits + PIECE_BITS - 1) / PIECE_BITS;
    if (get_group_id(0) * GROUP_SIZE >= count) return;
    build_tables(&tables, files + r->at.file, &r->header);
    FOR_ITEMS(p, count) {
        piece own = pieces[r->at.pieces + p];
        if (!decode_piece(s, &tables, p, &own.start, &own.before, coefficients + 64 * (size_t)r->at.blocks, true))
            atomic_or(&status->is_irregular, 1);
    }
}
