// The order of a line's elements. Each has an unsigned KEY, made from its bits. The larger key comes first, and
// between equal keys the lower index does. NaN counts as larger than any number, and -0 as equal to 0.
#include "include/lines.cl"

#define SIGN_BIT ((KEY)1 << (8 * sizeof(WORD) - 1))

typedef struct {
    line_layout layout;
    divisor inners;
    uint largest;
} scores_layout;

typedef struct {
    global const WORD *x;
    uint start;
    int step;
    KEY flip;
} scores;

FUNCTION scores scores_of(global const WORD *x, scores_layout in, uint line) {
    const uint inner = divmod(&line, in.inners);
    const scores result = {x, element_at(in.layout, line, 0, inner), in.layout.step, in.largest ? 0 : ~(KEY)0};
    return result;
}

FUNCTION KEY key_at(scores line, uint index) {
    const KEY bits = line.x[line.start + index * line.step];
#ifdef INFINITY_BITS
    const KEY magnitude = bits & (SIGN_BIT - 1), number = bits & SIGN_BIT ? SIGN_BIT - magnitude : bits | SIGN_BIT;
    return (magnitude > INFINITY_BITS ? ~(KEY)0 : number) ^ line.flip;
#else
    return (IS_SIGNED ? bits ^ SIGN_BIT : bits) ^ line.flip;
#endif
}

FUNCTION bool precedes(KEY key, uint index, KEY other_key, uint other_index) {
    return (key > other_key) | ((key == other_key) & (index < other_index));
}

// The indices that are still candidates, `count` for each line. Before the first launch all are, and none is listed.
#define CANDIDATE(line, i) (is_listed ? candidates[(line) * count + (i)] : (i))
#define CANDIDATE_PARAMETERS global const uint *restrict candidates, const uint is_listed, const uint count
