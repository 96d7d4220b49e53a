// Softmax, its logarithm, or layer norm, of each row of `length` adjacent elements. A row is read three times:
// for its centre (the maximum or the mean), for its spread about that, and to be written.
// It is shared by the lanes of a CPU's vector, or by THREADS_PER_ROW of a GPU's work-items.
#include "include/common.cl"
#include "include/storage.cl"
#include "include/functions.cl"

#define SOFTMAX 0
#define LOG_SOFTMAX 1
#define LAYER_NORM 2
#define BY_MEAN (KIND == LAYER_NORM)
#define FOR_ELEMENTS(i) for (uint i = thread * WIDTH; i < length; i += THREADS_PER_ROW * WIDTH)

FUNCTION floats load_or(global const IN_TYPE *from, uint count, float otherwise) {
    if (WIDTH == 1 || count >= WIDTH) return load(from);
    lanes v = {(floats)otherwise};
    for (uint i = 0; i < count; i++) v.lane[i] = load_one(from + i);
    return v.all;
}

FUNCTION float row_total(floats share, bool is_maximum, local float *shares) {
    const lanes split = {share};
    float total = is_maximum ? -INFINITY : 0.0f;
    UNROLL for (int i = 0; i < WIDTH; i++)
        total = is_maximum ? op_maximum(total, split.lane[i]) : total + split.lane[i];
#if THREADS_PER_ROW > 1
    const uint item = get_local_id(0);
    shares[item] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    total = shares[item / THREADS_PER_ROW * THREADS_PER_ROW];
    UNROLL for (int i = 1; i < THREADS_PER_ROW; i++) {
        const float other = shares[item / THREADS_PER_ROW * THREADS_PER_ROW + i];
        total = is_maximum ? op_maximum(total, other) : total + other;
    }
#endif
    return total;
}

FUNCTION void normalize_row(global const IN_TYPE *x, global OUT_TYPE *y, uint length, float epsilon, uint thread,
                           local float *shares) {
    const float nothing = BY_MEAN ? 0.0f : -INFINITY;
    floats share = nothing;
    FOR_ELEMENTS(i) {
        const floats v = load_or(x + i, length - i, nothing);
        share = BY_MEAN ? share + v : op_maximum(share, v);
    }
    const float centre = row_total(share, !BY_MEAN, shares) / (BY_MEAN ? length : 1);

    // For the logarithm the peaks are counted apart: beside their ones, a small rest would be lost.
    floats peaks = share = 0;
    FOR_ELEMENTS(i) {
        const floats distance = load_or(x + i, length - i, BY_MEAN ? centre : nothing) - centre;
        const floats is_peak = distance == 0.0f ? (floats)(KIND == LOG_SOFTMAX) : 0.0f;
        peaks += is_peak;
        share += BY_MEAN ? distance * distance : op_exp(distance) * (1.0f - is_peak);
    }
    const float spread = row_total(share, false, shares + GROUP_SIZE);
#if KIND == LOG_SOFTMAX
    const float factor = log1p(spread + (row_total(peaks, false, shares) - 1.0f));
#else
    const float factor = 1.0f / (BY_MEAN ? sqrt(spread / length + epsilon) : spread);
#endif

    FOR_ELEMENTS(i) {
        const floats distance = load_or(x + i, length - i, centre) - centre;
        const floats v = KIND == LOG_SOFTMAX ? distance - factor : (BY_MEAN ? distance : op_exp(distance)) * factor;
        if (WIDTH == 1 || length - i >= WIDTH) store(y + i, v);
        else store_some(y + i, v, length - i);
    }
}

KERNEL normalize_rows(global const IN_TYPE *restrict x, global OUT_TYPE *restrict y, const uint length,
                      const float epsilon, const grid work) {
    local float shares[2 * GROUP_SIZE];
#if THREADS_PER_ROW == 1
    FOR_OUTER(row, work) normalize_row(x + row * length, y + row * length, length, epsilon, 0, shares);
#else
    // Work-items past the last row get an empty one, since every work-item must reach the barriers.
    const uint row = get_global_id(0) / THREADS_PER_ROW, real = row < work.outers, start = real * row * length;
    normalize_row(x + start, y + start, real * length, epsilon, get_global_id(0) % THREADS_PER_ROW, shares);
#endif
}
