// Where each element of a padded tensor comes from. Elements are moved as bits.
//
// The tensor is LEADING axes of rows. A row is one last padded axis, with `run` elements at each position.
// With SHORT_MARGINS no margin is as long as its axis, so none repeats.
#include "include/common.cl"

#define CONSTANT 0
#define EDGE 1
#define REFLECT 2
#define SYMMETRIC 3
#define WRAP 4
#define FILLED (-1)

typedef struct {
    divisor out, period;
    int before, kept;  // positions added in front, and those left after cropping
    uint stride;       // of the input, in elements
} axis;

typedef struct {
    uint start;  // the input's first element that is not cropped
    divisor run;
    axis last, leading[LEADING];  // from the fastest to the slowest
} layout;

// The kept position that an output position repeats, or FILLED.
FUNCTION int source_position(int position, const axis a) {
    position -= a.before;
#if MODE == CONSTANT
    return within(position, a.kept) ? position : FILLED;
#elif MODE == EDGE
    return min(max(position, 0), a.kept - 1);
#elif SHORT_MARGINS && MODE == WRAP
    return position < 0 ? position + a.kept : min((uint)position, (uint)(position - a.kept));
#elif SHORT_MARGINS
    position = max(position, -position - (MODE == SYMMETRIC));
    return min((uint)position, 2 * (uint)(a.kept - 1) + (MODE == SYMMETRIC) - position);
#else
    if (within(position, a.kept)) return position;
    const bool in_front = position < 0;
    uint distance = (in_front ? -position : position - a.kept + 1) - (MODE != REFLECT);
    int inwards = divmod(&distance, a.period);
    if (inwards >= a.kept) inwards = a.period.size - inwards - (MODE == SYMMETRIC);
    return in_front != (MODE == WRAP) ? inwards : a.kept - 1 - inwards;
#endif
}

// The offset of the input row that an output row repeats, or FILLED.
FUNCTION int source_row(uint row, const layout l) {
    uint offset = l.start;
    bool filled = false;
    UNROLL for (int i = 0; i < LEADING - 1; i++) {
        const int kept = source_position(divmod(&row, l.leading[i].out), l.leading[i]);
        filled |= MODE == CONSTANT && kept == FILLED;
        offset += kept * l.leading[i].stride;
    }
    const int kept = source_position(row, l.leading[LEADING - 1]);
    filled |= MODE == CONSTANT && kept == FILLED;
    return filled ? FILLED : offset + kept * l.leading[LEADING - 1].stride;
}
