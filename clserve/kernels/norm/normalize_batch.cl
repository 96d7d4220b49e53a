// Batch normalisation and activation of NHWC pixels, from statistics in the form that moments.cl gives.
#include "include/common.cl"
#include "include/storage.cl"
#include "include/epilogue.cl"

KERNEL normalize_batch(global const float *restrict x, global const float *restrict statistics,
                       global const float *restrict gamma_beta, const float eps, EPILOGUE_PARAMETERS,
                       global OUT_TYPE *restrict y,
#if TRAINING_OUTPUTS
                       global OUT_TYPE *restrict normalised, global float *restrict means, global float *restrict inv_stds,
#endif
                       const grid work) {
    const uint channels = work.inners.size * WIDTH;
    FOR_OUTER(pixel, work) FOR_INNER(vector, work) {
        const uint channel = vector * WIDTH, at = pixel * channels + channel;
        const floats pivot = load(statistics + channel), shift = load(statistics + channels + channel);
        const floats inv_std = 1.0f / sqrt(load(statistics + 2 * channels + channel) + eps);
        const floats v = (load(x + at) - pivot - shift) * inv_std;
        const floats scaled = v * load(gamma_beta + channel) + load(gamma_beta + channels + channel);
        store(y + at, apply_epilogue(scaled, pixel, channel, WIDTH, true, 0.0f, EPILOGUE));
#if TRAINING_OUTPUTS
        store(normalised + at, v);
        if (pixel == 0) {
            WRITE(float, pivot + shift, means + channel);
            WRITE(float, inv_std, inv_stds + channel);
        }
#endif
    }
}
