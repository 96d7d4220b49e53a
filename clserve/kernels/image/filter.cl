// One axis of Pillow's resize. A filter has rows of `outputs` numbers: each output's first tap, its number of taps, and
// then their weights, with 22 bits after the point.
#include "image/image.cl"

FUNCTION uchar4 apply_filter(global const int *filter, uint outputs, uint output, global const uchar4 *line, int step) {
    filter += output;
    line += filter[0] * step;
    int4 sum = 1 << 21;
    for (int tap = 0, taps = filter[outputs]; tap < taps; tap++) sum += convert_int4(line[tap * step]) * filter[(2 + tap) * outputs];
    return convert_uchar4_sat(sum >> 22);
}
