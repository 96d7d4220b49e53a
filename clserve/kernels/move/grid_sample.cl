// Samples channels-last images of AXES axes at the listed points, whose coordinates run from -1 to 1, x first.
// A sample blends TAPS pixels along each axis: 1 for the nearest, 2 for linear and 4 for cubic interpolation.
#include "include/common.cl"
#include "include/storage.cl"

#define ZEROS 0
#define BORDER 1
#define REFLECTION 2
#define FARTHEST 0x1p30f  // so that a position fits an int

typedef struct {
    int sizes[AXES];  // x first
    uint padding, align_corners;
    divisor points;  // of one image
} sampling;

// The pixel that stands for a position, or -1 for a zero.
FUNCTION int pixel_for(int position, int size, sampling s) {
    if (within(position, size)) return position;
    if (s.padding == ZEROS) return -1;
    if (s.padding == BORDER || size == 1) return position < 0 ? 0 : size - 1;
    // The mirrors lie at the centres of the end pixels with `align_corners`, and else at their outer edges.
    const uint edge = !s.align_corners, period = 2 * (size - 1u + edge);
    const uint phase = (position < 0 ? -position - edge : position) % period;
    return phase < size ? phase : period - edge - phase;
}

FUNCTION float weight_for(float distance) {
    const float d = distance < 0 ? -distance : distance, a = -0.75f;
    if (TAPS == 1) return d == d ? 1 : d;
    if (TAPS == 2) return 1 - d;
    return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : ((a * d - 5 * a) * d + 8 * a) * d - 4 * a;
}

KERNEL grid_sample(global const IN_TYPE *restrict x, global const float *restrict points, global OUT_TYPE *restrict y,
                   const sampling s, const grid work) {
    const uint channels = work.inners.size * WIDTH;
    FOR_OUTER(point, work) {
        int pixels[AXES][TAPS];
        float weights[AXES][TAPS];
        uint taps = 1;
        UNROLL for (int axis = 0; axis < AXES; axis++, taps *= TAPS) {
#pragma OPENCL FP_CONTRACT OFF  // a fused multiply-add could move a point across a tie between two pixels
            const float given = points[point * AXES + axis] + 1, size = s.sizes[axis];
            float at = s.align_corners ? given * 0.5f * (size - 1) : (given * size - 1) * 0.5f;
            at = at < -FARTHEST ? -FARTHEST : at > FARTHEST ? FARTHEST : at;
            const float whole = at != at ? 0 : TAPS == 1 ? rint(at) : floor(at);
            UNROLL for (int tap = 0; tap < TAPS; tap++) {
                const int step = tap - (TAPS - 1) / 2;
                pixels[axis][tap] = pixel_for((int)whole + step, s.sizes[axis], s);
                weights[axis][tap] = weight_for(at - whole - step);
            }
        }

        FOR_INNER(vector, work) {
            floats sum = 0;
            UNROLL for (uint tap = 0; tap < taps; tap++) {
                uint source = divide(point, s.points), rest = tap;
                float weight = 1;
                bool is_inside = true;
                UNROLL for (int axis = AXES - 1; axis >= 0; axis--, rest /= TAPS) {
                    source = source * s.sizes[axis] + pixels[axis][rest % TAPS];
                    weight *= weights[axis][rest % TAPS];
                    is_inside &= pixels[axis][rest % TAPS] >= 0;
                }
                if (is_inside) sum += weight * load(x + (source * channels + vector * WIDTH));
            }
            store(y + (point * channels + vector * WIDTH), sum);
        }
    }
}
