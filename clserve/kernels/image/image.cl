// What the kernels that decode JPEGs share. The second axis of each launch is the image.
//
// The host has checked every field of a header. The scan is not trusted: a kernel bounds whatever it takes from there,
// and marks the image as irregular wherever libjpeg would repair it. The host then decodes that image instead.
#include "include/common.cl"

// Its sampling factors, and where its tables are in the file.
typedef struct {
    uint across, down, steps, has_wide_steps, dc_table, ac_table;
} component;

// `JpegHeader` in images/jpeg.py. A segment is the part of the scan between two restart markers.
typedef struct {
    uint scan, scan_bytes, width, height, is_rgb, mcus_across, mcus_down, mcu_blocks, segment_mcus, segments, components;
    component parts[3];
} jpeg_header;

// `ResizePlan` in images/resize_plan.py.
typedef struct {
    uint left, top, width, height;
    int origin, step, line_step;
    uint lines, is_vertical_first, first_outputs, second_outputs, output_left, output_top;
} resize_plan;

// Where the image's share of each buffer starts, in that buffer's elements.
typedef struct {
    uint file, words, boundaries, pieces, blocks, pixels, lines, first_filter, second_filter, row;
} placement;

typedef struct {
    jpeg_header header;
    resize_plan resize;
    placement at;
} image_record;

typedef struct {
    uint bits;  // in the scan without its markers and stuffed bytes, or 0 if it cannot be decoded
    uint is_irregular;
} image_status;

#define FOR_ITEMS(i, count) for (uint i = get_global_id(0); i < (count); i += get_global_size(0))
#define FOR_GROUP(i, count) for (uint i = get_local_id(0); i < (count); i += GROUP_SIZE)

// A component's samples are a plane of whole MCUs. The planes follow each other.
FUNCTION uint first_block_of(global const jpeg_header *h, uint index) {
    uint blocks = 0;
    for (uint c = 0; c < index; c++) blocks += h->parts[c].across * h->parts[c].down;
    return blocks;
}

FUNCTION uint2 mcu_size(global const jpeg_header *h) {
    uint2 most = 1;
    for (uint c = 0; c < h->components; c++) most = (uint2)(max(most.x, h->parts[c].across), max(most.y, h->parts[c].down));
    return most;
}
