// Upsamples the planes and converts them to RGB as libjpeg does, or on to grey as Pillow does, for the pixels that
// resizing reads.
#include "image/image.cl"

typedef struct {
    global const uchar *samples;
    int pitch, last_x, last_y;
    bool is_narrow, is_short;  // whether it has half the columns, and half the rows
} plane;

FUNCTION plane plane_of(global const jpeg_header *h, global const uchar *planes, uint c) {
    const uint2 most = mcu_size(h);
    const bool is_narrow = h->parts[c].across < most.x, is_short = h->parts[c].down < most.y;
    return (plane){planes + 64 * first_block_of(h, c) * h->mcus_across * h->mcus_down, h->mcus_across * h->parts[c].across * 8,
                   (h->width - 1) >> is_narrow, (h->height - 1) >> is_short, is_narrow, is_short};
}

// The sample of a halved axis that is second nearest to a pixel.
FUNCTION int neighbour(int position, int last) { return min(max(position / 2 + position % 2 * 2 - 1, 0), last); }

// A triangle filter, whose rounding alternates. libjpeg does not apply it to a plane of one or two columns.
FUNCTION int sample(const plane p, int x, int y) {
    const int column = x >> p.is_narrow;
    global const uchar *near = p.samples + (y >> p.is_short) * p.pitch;
    if (p.is_narrow ? p.last_x < 2 : !p.is_short) return near[column];
    if (!p.is_short) return (3 * near[column] + near[neighbour(x, p.last_x)] + 1 + x % 2) >> 2;
    global const uchar *far = p.samples + neighbour(y, p.last_y) * p.pitch;
    const int own = 3 * near[column] + far[column];
    if (!p.is_narrow) return (own + 1 + y % 2) >> 2;
    const int other = neighbour(x, p.last_x);
    return (3 * own + 3 * near[other] + far[other] + 8 - x % 2) >> 4;
}

KERNEL convert_colours(global const image_record *records, global const uchar *planes, global uchar4 *pixels,
                       const uint channels) {
    global const image_record *r = records + get_group_id(1);
    global const jpeg_header *h = &r->header;
    const uint left = r->resize.left, top = r->resize.top, width = r->resize.width, count = width * r->resize.height;
    const bool is_grey = h->components == 1, is_rgb = h->is_rgb;
    planes += 64 * r->at.blocks, pixels += r->at.pixels;
    const plane first = plane_of(h, planes, 0), second = plane_of(h, planes, !is_grey), third = plane_of(h, planes, 2 * !is_grey);
    FOR_ITEMS(i, count) {
        const int x = left + i % width, y = top + i / width;
        int4 colour = sample(first, x, y);
        if (!is_grey) {
            const int b = sample(second, x, y), c = sample(third, x, y), blue = b - 128, red = c - 128;
            const int4 tint = (int4)(91881 * red, -22554 * blue - 46802 * red, 116130 * blue, 0);
            colour = is_rgb ? (int4)(colour.x, b, c, 0) : min(max(colour + ((tint + 32768) >> 16), (int4)0), (int4)255);
            if (channels == 1) colour = (19595 * colour.x + 38470 * colour.y + 7471 * colour.z + 32768) >> 16;
        }
        pixels[i] = convert_uchar4(colour);
    }
}
