// One stage of each channel's mean and variance: every `run` adjacent parts merge into one, in a fixed order.
//
// A part is three rows of channels: a pivot near its mean, the mean's distance from the pivot, and its variance.
// Only distances from a pivot are squared, so a large mean costs no accuracy. The FIRST stage's parts are pixels.
#include "include/common.cl"
#include "include/storage.cl"

#define PART (FIRST ? 1 : 3)

KERNEL moments(global const float *restrict x, global float *restrict y, const uint pixels, const uint part_pixels,
               const uint parts, const uint run, const grid work) {
    const uint channels = work.inners.size * WIDTH;
    FOR_OUTER(index, work) {
        const uint first = index * run, count = min(run, parts - first);
        const uint remaining = pixels - first * part_pixels;
        const float total = min((ulong)remaining, (ulong)count * part_pixels);

        FOR_INNER(vector, work) {
            global const float *from = x + first * PART * channels + vector * WIDTH;
            floats pivot = load(from), shift = 0, square = 0;
            // The first round only finds a good pivot.
            UNROLL for (int round = 0; round < 2; round++) {
                pivot += shift;
                shift = square = 0;
                _Pragma("unroll 4") for (uint i = 0; i < count; i++) {
                    global const float *part = from + i * PART * channels;
                    const float weight = FIRST ? 1 : min(part_pixels, remaining - i * part_pixels);
                    floats distance = load(part) - pivot;
                    if (!FIRST) {
                        distance += load(part + channels);
                        square += weight * load(part + 2 * channels);
                    }
                    shift += weight * distance;
                    square += weight * distance * distance;
                }
                shift /= total;
            }
            const floats variance = square / total - shift * shift;
            global float *to = y + index * 3 * channels + vector * WIDTH;
            store(to, pivot);
            store(to + channels, shift);
            store(to + 2 * channels, variance < 0.0f ? (floats)0 : variance);
        }
    }
}
