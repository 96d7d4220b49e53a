// Huffman decoding in parallel (Weissenberger and Schmidt, arXiv 2111.09219). A scan is cut into pieces of PIECE_BITS.
// find_pieces.cl finds the decoder's state at the start of each, and read_coefficients.cl then decodes them all at once.
#include "image/image.cl"

#define FAST_BITS 10
#define TABLES 6  // DC and AC, for each component
#define NO_CODE (17 << 8)

typedef struct {
    ushort fast[TABLES][1 << FAST_BITS];  // length << 8 | symbol, or 0 for a longer code
    uint limits[TABLES][17];              // for each length, the first 16 bits that need a longer code
    int bases[TABLES][17];                // what turns a code of that length into its symbol's index
    uchar symbols[TABLES][256];
} huffman_tables;

typedef struct {
    uint bit, segment;
    uint block, coefficient;  // within the MCU, and in zigzag order
} state;

// The blocks so far, and each component's DC value.
typedef struct {
    int blocks, dc[3];
} sums;

typedef struct {
    state start;
    sums before;
} piece;

typedef struct {
    global const uint *words, *boundaries;
    uint bits, segments, mcu_blocks, segment_blocks, blocks;
    uint components;  // that of each block of the MCU, in two bits
} scan;

FUNCTION scan scan_of(global const image_record *r, global const uint *words, global const uint *boundaries, uint bits) {
    global const jpeg_header *h = &r->header;
    scan s = {words + r->at.words, boundaries + r->at.boundaries, bits, h->segments, h->mcu_blocks,
              h->segment_mcus * h->mcu_blocks, h->mcus_across * h->mcus_down * h->mcu_blocks, 0};
    for (uint c = 1; c < h->components; c++) s.components += 0x55555555u << 2 * first_block_of(h, c);
    return s;
}

FUNCTION uint look_up(local const huffman_tables *t, uint table, uint code, uint length) {
    while (length <= 16 && code >= t->limits[table][length]) length++;
    if (length > 16) return NO_CODE;
    return length << 8 | t->symbols[table][(t->bases[table][length] + (code >> (16 - length))) & 255];
}

// In a file, a table is the number of codes of each of 16 lengths, and then their symbols.
FUNCTION global const uchar *table_in(global const uchar *file, global const jpeg_header *h, uint table) {
    return file + (table % 2 ? h->parts[table / 2].ac_table : h->parts[table / 2].dc_table);
}

FUNCTION void build_tables(local huffman_tables *t, global const uchar *file, global const jpeg_header *h) {
    const uint tables = 2 * h->components;
    FOR_GROUP(table, tables) {
        global const uchar *counts = table_in(file, h, table);
        int seen = 0;
        for (int length = 1, code = 0; length <= 16; length++, code *= 2) {
            t->bases[table][length] = seen - code;
            seen += counts[length - 1], code += counts[length - 1];
            t->limits[table][length] = code << (16 - length);
        }
        t->bases[table][0] = seen;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_GROUP(i, tables * 256)
        t->symbols[i / 256][i % 256] = i % 256 < t->bases[i / 256][0] ? table_in(file, h, i / 256)[16 + i % 256] : 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_GROUP(i, tables << FAST_BITS) {
        const uint code = i % (1 << FAST_BITS), entry = look_up(t, i >> FAST_BITS, code << (16 - FAST_BITS), 1);
        t->fast[i >> FAST_BITS][code] = entry >> 8 <= FAST_BITS ? entry : 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

// Decodes the symbols that start before the end of a piece. Each moves on by a bit or by a segment, so this ends.
// A segment's last bits are padding, which decodes as symbols too: they lie past its last block, and are ignored.
// With `coefficients`, `so_far` must be the true sums, and the result says whether the piece is regular.
FUNCTION bool decode_piece(const scan s, local const huffman_tables *t, uint index, state *current, sums *so_far,
                           global short *coefficients, const bool writes) {
    const uint end = min((index + 1) * PIECE_BITS, s.bits);
    state at = *current;
    int blocks = so_far->blocks, dc0 = so_far->dc[0], dc1 = so_far->dc[1], dc2 = so_far->dc[2];
    bool is_regular = true;
    while (at.bit < end && at.segment < s.segments) {
        const uint boundary = s.boundaries[at.segment], stop = min(boundary, end);
        const int last_block = min((at.segment + 1) * s.segment_blocks, s.blocks);
        uint word = at.bit / 32, high = s.words[word], low = s.words[word + 1], ahead = s.words[word + 2];
        while (at.bit < stop) {
            const uint window = ((ulong)high << 32 | low) << at.bit % 32 >> 32;
            const uint component = s.components >> 2 * at.block & 3, table = 2 * component + (at.coefficient > 0);
            uint entry = t->fast[table][window >> (32 - FAST_BITS)];
            if (!entry) entry = look_up(t, table, window >> 16, FAST_BITS + 1);
            const uint length = entry >> 8, size = entry & 15, run = entry >> 4 & 15;
            int value = window << length >> 1 >> (31 - size);
            value -= value < (1 << size) / 2 ? (1 << size) - 1 : 0;
            at.bit += length + size;
            if (at.bit / 32 != word) high = low, low = ahead, ahead = s.words[++word + 2];

            const bool has_value = at.coefficient == 0 || size;
            if (at.coefficient == 0) {
                dc0 += component == 0 ? value : 0, dc1 += component == 1 ? value : 0, dc2 += component == 2 ? value : 0;
                value = component == 0 ? dc0 : component == 1 ? dc1 : dc2;
            } else at.coefficient += size || run == 15 ? run : 64;
            if (writes && blocks < last_block) {
                is_regular &= entry != NO_CODE && at.bit <= boundary;
                if (has_value && at.coefficient < 64 && value == (short)value) coefficients[blocks * 64 + at.coefficient] = value;
                else is_regular &= !has_value;
            }
            if (++at.coefficient >= 64) at.coefficient = 0, blocks++, at.block = at.block + 1 == s.mcu_blocks ? 0 : at.block + 1;
        }
        if (at.bit >= boundary) {
            is_regular &= blocks >= last_block;
            at = (state){boundary, at.segment + 1, 0, 0};
            blocks = last_block, dc0 = dc1 = dc2 = 0;
        }
    }
    *current = at;
    *so_far = (sums){blocks, {dc0, dc1, dc2}};
    return is_regular;
}
