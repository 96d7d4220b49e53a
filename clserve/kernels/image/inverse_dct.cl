// Dequantizes and transforms the blocks that the result needs, one for each work-item, with the arithmetic of libjpeg's
// default method: the Loeffler-Ligtenberg-Moschytz transform with 13-bit constants.
#include "image/image.cl"

// Real images stay far below these. Past them, libjpeg's forms for different CPUs overflow in different ways.
#define LARGEST_TERM (1 << 14)
#define LARGEST_SAMPLE (1 << 9)

// In place, on eight values that are `step` apart. Unsigned arithmetic wraps where a damaged file overflows.
FUNCTION void transform(int *v, const int step, const int shift) {
#define X(i) (uint)v[(i) * step]
    const uint rotated = (X(2) + X(6)) * 4433, a = rotated + X(2) * 6270, b = rotated - X(6) * 15137;
    const uint sum = (X(0) + X(4)) * 8192 + (1 << (shift - 1)), difference = sum - X(4) * 16384;
    const uint even[4] = {sum + a, difference + b, difference - b, sum - a};
    const uint all = (X(1) + X(3) + X(5) + X(7)) * 9633, outer = (X(1) + X(7)) * 7373, inner = (X(3) + X(5)) * 20995;
    const uint late = all - (X(3) + X(7)) * 16069, early = all - (X(1) + X(5)) * 3196;
    const uint odd[4] = {X(1) * 12299 - outer + early, X(3) * 25172 - inner + late, X(5) * 16819 - inner + early,
                         X(7) * 2446 - outer + late};
    UNROLL for (int i = 0; i < 4; i++)
        v[i * step] = (int)(even[i] + odd[i]) >> shift, v[(7 - i) * step] = (int)(even[i] - odd[i]) >> shift;
}

// Zero if all the values are within the limit, which is a power of two.
FUNCTION uint excess(const int v[64], const uint limit) {
    uint bits = 0;
    UNROLL for (int i = 0; i < 64; i++) bits |= v[i] + limit;
    return bits / (2 * limit);
}

KERNEL inverse_dct(global const image_record *records, global const uchar *files, global const short8 *coefficients,
                   global uchar *planes, global image_status *statuses) {
    local int steps[3][64];
    global const image_record *r = records + get_group_id(1);
    global const jpeg_header *h = &r->header;
    FOR_GROUP(i, 64 * h->components) {
        global const uchar *table = files + r->at.file + h->parts[i / 64].steps;
        steps[i / 64][i % 64] = h->parts[i / 64].has_wide_steps ? table[i % 64 * 2] << 8 | table[i % 64 * 2 + 1] : table[i % 64];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    // Upsampling also reads the chroma next to a pixel's own.
    const uint2 size = 8 * mcu_size(h), corner = (uint2)(r->resize.left, r->resize.top);
    const uint2 first = (uint2)(max((int)corner.x - 2, 0), max((int)corner.y - 2, 0)) / size;
    const uint2 last = (corner + (uint2)(r->resize.width, r->resize.height) + 1) / size;
    const uint across = min(last.x + 1, h->mcus_across) - first.x, mcus = across * (min(last.y + 1, h->mcus_down) - first.y);
    const uint starts[3] = {0, first_block_of(h, 1), first_block_of(h, min(h->components, 2u))};
    FOR_ITEMS(index, mcus * h->mcu_blocks) {
        // Neighbouring work-items take neighbouring blocks of one plane.
        const uint c = (index >= mcus * starts[1]) + (index >= mcus * starts[2]), start = c == 2 ? starts[2] : c * starts[1];
        const uint wide = h->parts[c].across, high = h->parts[c].down, own = index - mcus * start;
        const uint x = first.x * wide + own % (across * wide), y = first.y * high + own / (across * wide);
        const uint block = (y / high * h->mcus_across + x / wide) * h->mcu_blocks + start + y % high * wide + x % wide;

        const int places[64] = {ZIGZAG};
        int v[64];
        UNROLL for (int i = 0; i < 8; i++) {
            const union { short8 all; short each[8]; } read = {coefficients[8 * (r->at.blocks + block) + i]};
            UNROLL for (int j = 0; j < 8; j++) v[places[8 * i + j]] = read.each[j] * steps[c][8 * i + j];
        }
        uint overflow = excess(v, LARGEST_TERM);
        UNROLL for (int i = 0; i < 8; i++) transform(v + i, 8, 11);
        overflow |= excess(v, LARGEST_TERM);
        UNROLL for (int i = 0; i < 8; i++) transform(v + 8 * i, 1, 18);
        if (overflow | excess(v, LARGEST_SAMPLE)) atomic_or(&statuses[get_group_id(1)].is_irregular, 1);

        const uint pitch = h->mcus_across * wide * 8;
        global uchar *to = planes + 64 * (r->at.blocks + start * h->mcus_across * h->mcus_down) + 8 * (y * pitch + x);
        UNROLL for (int i = 0; i < 8; i++) {
            const int *row = v + 8 * i;
            const int8 samples = (int8)(row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7]);
            *(global uchar8 *)(to + i * pitch) = convert_uchar8_sat(samples + 128);
        }
    }
}
