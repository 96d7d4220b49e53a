// Sums over windows of NCHW planes on a GPU, where the result has the input's shape, and no vector divides a line.
// A tap is then at a fixed distance from its output in memory, so a vector may run on into the next line or plane.
// WIDTH planes are a block of whole vectors. A work-item takes the same vector of `run` blocks, so they share masks.
#include "pooling/window.cl"

#define COLUMNS (WIDTH + WINDOW_X - 1)
#define VECTORS ((COLUMNS + 2 * WIDTH - 2) / WIDTH)
#define SHIFT(ky) (((ky - BEFORE_Y) * LINE_REMAINDER - BEFORE_X) & (WIDTH - 1))  // of a line's first tap in its vector
#define AHEAD 2  // blocks that are prefetched

// An integer is masked within a multiply-add. The argument `one` keeps the compiler from making a slower select of that.
FUNCTION VALUE masked(VALUE v, int real) { return INTEGERS ? v * real : real ? v : 0; }

// The masks take so many registers that too few work-items are resident to hide the memory's latency.
FUNCTION void prefetch_if(bool real, global const IN_TYPE *from) {
#if HAS_PTX
    if (real) asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
#endif
}

KERNEL pool_flat_planes(global const IN_TYPE *restrict x, global OUT_TYPE *restrict y, const divisor width,
                        const divisor height, const uint blocks, const uint run, const int one, const grid work) {
    FOR_OUTER(outer, work) FOR_INNER(vector, work) {
        const int area = work.inners.size;
        const uint first_block = outer * run, end_block = min(first_block + run, blocks);
        UNROLL for (uint i = 0; i < AHEAD; i++)
            prefetch_if(first_block + i < end_block, x + ((first_block + i) * area + vector) * WIDTH);

        uint rest = vector * WIDTH + area - BEFORE_X;
        int column = divmod(&rest, width), row = divmod(&rest, height);
        int real_row[COLUMNS][WINDOW_Y], real_column[COLUMNS][WINDOW_X];
        lanes counts;
        UNROLL for (int j = 0; j < COLUMNS; j++) {
            UNROLL for (int ky = 0; ky < WINDOW_Y; ky++)
                real_row[j][ky] = ky == BEFORE_Y ? 1 : within(row + ky - BEFORE_Y, height.size) ? one : 0;
            UNROLL for (int kx = 0; kx < WINDOW_X; kx++)
                real_column[j][kx] = kx == BEFORE_X ? 1 : within(column + kx - BEFORE_X, width.size) ? one : 0;
            if (within(j - BEFORE_X, WIDTH))
                counts.lane[j - BEFORE_X] = FULL_WINDOWS ? WINDOW_Y * WINDOW_X
                                                         : taps_between(row - BEFORE_Y, 0, height.size, WINDOW_Y, 1) *
                                                               taps_between(column - BEFORE_X, 0, width.size, WINDOW_X, 1);
            if (++column == width.size) column = 0, row = row + 1 == height.size ? 0 : row + 1;
        }

        // What lies outside the block is masked, so any vector can stand in for it.
        uint starts[WINDOW_Y][VECTORS];
        UNROLL for (int ky = 0; ky < WINDOW_Y; ky++) {
            const int first = (int)vector + ((ky - BEFORE_Y) * (int)width.size - BEFORE_X - SHIFT(ky)) / WIDTH;
            UNROLL for (int v = 0; v < VECTORS; v++) starts[ky][v] = clamp(first + v, 0, area - 1) * WIDTH;
        }

        _Pragma("unroll 1")
        for (uint block = first_block; block < end_block; block++) {
            const uint start = block * area * WIDTH;
            prefetch_if(block + AHEAD < end_block, x + (start + (AHEAD * area + vector) * WIDTH));
            VALUE columns[COLUMNS];
            UNROLL for (int ky = 0; ky < WINDOW_Y; ky++) {
                lanes elements[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) elements[v].all = term(load_if(true, x + (start + starts[ky][v]), 0));
                UNROLL for (int j = 0; j < COLUMNS; j++) {
                    const int at = SHIFT(ky) + j;
                    const VALUE v = masked(elements[at / WIDTH].lane[at % WIDTH], real_row[j][ky]);
                    columns[j] = ky == 0 ? v : columns[j] + v;
                }
            }
            lanes totals;
            UNROLL for (int i = 0; i < WIDTH; i++)
                UNROLL for (int kx = 0; kx < WINDOW_X; kx++) {
                    const VALUE v = masked(columns[i + kx], real_column[i + BEFORE_X][kx]);
                    totals.lane[i] = kx == 0 ? v : totals.lane[i] + v;
                }
            store(y + (start + vector * WIDTH), finish(totals.all, counts.all));
        }
    }
}
