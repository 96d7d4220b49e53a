// Softmax, its logarithm, layer norm or RMS norm, of each row of `length` adjacent elements. There are three passes:
// for the row's centre (the maximum or the mean), for its spread about that, and to write it.
// A row is shared by the lanes of a CPU's vector, or by THREADS_PER_ROW of a GPU's work-items. With KEPT, each of those
// reads its vectors once, and keeps them in registers.
#include "include/common.cl"
#include "include/storage.cl"
#include "include/epilogue.cl"
#if SHUFFLES
#include "include/ptx.cl"
#endif

#define SOFTMAX 0
#define LOG_SOFTMAX 1
#define LAYER_NORM 2
#define RMS_NORM 3
#define IS_NORM (KIND >= LAYER_NORM)

#if KEPT
#define FOR_ELEMENTS(i) \
    UNROLL for (uint j = 0, i = thread * WIDTH; j < KEPT; j++, i += THREADS_PER_ROW * WIDTH) if (i < length)
#define ELEMENTS(i, otherwise) kept[j]
#else
#define FOR_ELEMENTS(i) for (uint i = thread * WIDTH; i < length; i += THREADS_PER_ROW * WIDTH)
#define ELEMENTS(i, otherwise) load_or(x + i, length - i, otherwise)
#endif

FUNCTION floats load_or(global const IN_TYPE *from, uint count, float otherwise) {
    if (!IS_CPU || count >= WIDTH) return load(from);
    lanes v = {(floats)otherwise};
    for (uint i = 0; i < count; i++) v.lane[i] = load_one(from + i);
    return v.all;
}

#define COMBINE(a, b) (is_maximum ? op_maximum(a, b) : (a) + (b))

FUNCTION float row_total(floats share, bool is_maximum, local float *shares) {
    lanes split = {share};
    UNROLL for (int apart = WIDTH / 2; apart > 0; apart /= 2)
        UNROLL for (int i = 0; i < apart; i++) split.lane[i] = COMBINE(split.lane[i], split.lane[i + apart]);
    float total = split.lane[0];
#if SHUFFLES
    UNROLL for (int apart = THREADS_PER_ROW / 2; apart > 0; apart /= 2) {
        const float other = shuffle_xor(total, apart);
        total = COMBINE(total, other);
    }
#elif THREADS_PER_ROW > 1
    const uint item = get_local_id(0), first = item / THREADS_PER_ROW * THREADS_PER_ROW;
    shares[item] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    total = shares[first];
    UNROLL for (int i = 1; i < THREADS_PER_ROW; i++) total = COMBINE(total, shares[first + i]);
#endif
    return total;
}

FUNCTION void normalize_row(global const IN_TYPE *x, global OUT_TYPE *y, uint row, uint length, float epsilon,
                            uint thread, local float *shares, EPILOGUE_PARAMETERS) {
    x += row * length;
    y += row * length;
#if KEPT
    floats kept[KEPT];
    FOR_ELEMENTS(i) kept[j] = load(x + i);
#endif
    const float nothing = IS_NORM ? 0.0f : -INFINITY;
    floats share = nothing;
    float centre = 0;
    if (KIND != RMS_NORM) {
        // About a pivot, a constant row's mean is exact. Else a small epsilon would amplify its rounding error.
        const float pivot = IS_NORM && length ? load_one(x) : 0.0f;
        FOR_ELEMENTS(i) {
            const floats v = ELEMENTS(i, IS_NORM ? pivot : nothing);
            share = IS_NORM ? share + (v - pivot) : op_maximum(share, v);
        }
        centre = pivot + row_total(share, !IS_NORM, shares) / (IS_NORM ? length : 1);
    }

    // For the logarithm the peaks are counted apart: beside their ones, a small rest would be lost.
    floats peaks = share = 0;
    FOR_ELEMENTS(i) {
        const floats distance = ELEMENTS(i, IS_NORM ? centre : nothing) - centre;
        const floats is_peak = distance == 0.0f ? (floats)(KIND == LOG_SOFTMAX) : 0.0f;
        peaks += is_peak;
        share += IS_NORM ? distance * distance : op_exp(distance) * (1.0f - is_peak);
    }
    const float spread = row_total(share, false, shares + GROUP_SIZE);
#if KIND == LOG_SOFTMAX
    const float factor = log1p(spread + (row_total(peaks, false, shares) - 1.0f));
#else
    const float factor = 1.0f / (IS_NORM ? sqrt(spread / length + epsilon) : spread);
#endif

    FOR_ELEMENTS(i) {
        const floats distance = ELEMENTS(i, centre) - centre;
        const floats v = KIND == LOG_SOFTMAX ? distance - factor : (IS_NORM ? distance : op_exp(distance)) * factor;
        if (!IS_CPU || length - i >= WIDTH) store(y + i, apply_epilogue(v, row, i, WIDTH, true, 0.0f, EPILOGUE));
        else store_some(y + i, apply_epilogue(v, row, i, length - i, false, 0.0f, EPILOGUE), length - i);
    }
}

KERNEL normalize_rows(global const IN_TYPE *restrict x, global OUT_TYPE *restrict y, const uint length,
                      const float epsilon, EPILOGUE_PARAMETERS, const grid work) {
    local float shares[2 * GROUP_SIZE];
#if THREADS_PER_ROW == 1
    FOR_OUTER(row, work) normalize_row(x, y, row, length, epsilon, 0, shares, EPILOGUE);
#else
    // Work-items past the last row get an empty one, since all must reach the barriers.
    const uint row = get_global_id(0) / THREADS_PER_ROW, thread = get_global_id(0) % THREADS_PER_ROW;
    normalize_row(x, y, row, row < work.outers ? length : 0, epsilon, thread, shares, EPILOGUE);
#endif
}
