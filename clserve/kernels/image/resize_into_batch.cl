// The second pass of a resize, which writes a row of the batch in either layout, and pads it.
#include "image/filter.cl"

typedef struct {
    uint height, width, channels, pixel_stride, channel_stride, fill;
} batch_layout;

KERNEL resize_into_batch(global const image_record *records, global const int *filters, global const uchar4 *lines,
                         global uchar *batch, const batch_layout b) {
    global const image_record *r = records + get_group_id(1);
    const resize_plan p = r->resize;
    filters += r->at.second_filter, lines += r->at.lines, batch += r->at.row * b.height * b.width * b.channels;
    FOR_ITEMS(i, b.height * b.width) {
        const uint x = i % b.width - p.output_left, y = i / b.width - p.output_top;
        const uint first = p.is_vertical_first ? y : x, second = p.is_vertical_first ? x : y;
        uchar4 pixel = b.fill;
        if (first < p.first_outputs && second < p.second_outputs)
            pixel = apply_filter(filters, p.second_outputs, second, lines + first, p.first_outputs);
        global uchar *to = batch + i * b.pixel_stride;
        to[0] = pixel.x;
        if (b.channels == 3) to[b.channel_stride] = pixel.y, to[2 * b.channel_stride] = pixel.z;
    }
}
