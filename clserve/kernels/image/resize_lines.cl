// The first pass of a resize. Its strides turn the image upright. The result is [line][output].
#include "image/filter.cl"

KERNEL resize_lines(global const image_record *records, global const int *filters, global const uchar4 *pixels,
                    global uchar4 *lines) {
    global const image_record *r = records + get_group_id(1);
    const resize_plan p = r->resize;
    const bool is_along_rows = abs(p.step) == 1;  // either way, neighbouring work-items read neighbouring pixels
    const uint fastest = is_along_rows ? p.first_outputs : p.lines;
    filters += r->at.first_filter, pixels += r->at.pixels + p.origin, lines += r->at.lines;
    FOR_ITEMS(i, p.lines * p.first_outputs) {
        const int output = is_along_rows ? i % fastest : i / fastest, line = is_along_rows ? i / fastest : i % fastest;
        lines[line * p.first_outputs + output] = apply_filter(filters, p.first_outputs, output, pixels + line * p.line_step, p.step);
    }
}
