// Any convolution or deconvolution whose groups have one input channel, driven by the tap table.
// Each input channel feeds MULTIPLIER adjacent outputs. Weights are [tap][output channel].
#include "conv/conv.cl"

FUNCTION values load_for(global const IN_TYPE *pixel, uint channel) {
#if MULTIPLIER == 1
    return load(pixel + channel);
#else
    lanes inputs;
    UNROLL for (int i = 0; i < WIDTH; i++) inputs.lane[i] = load_one(pixel + (channel + i) / MULTIPLIER);
    return inputs.all;
#endif
}

KERNEL depthwise_taps(CONV_PARAMETERS(WEIGHT_TYPE), TABLE_PARAMETERS, const divisor phase_count, const grid work) {
    FOR_OUTER(index, work) {
        uint position = index;
        const uint phase_index = divmod(&position, phase_count);
        const int pixel = output_pixel(position, phase_index, g);
        if (pixel < 0) continue;
        const origin o = origin_of(position, g);
        const phase own = phases[phase_index];

        FOR_INNER(vector, work) {
            const uint channel = vector * WIDTH;
            values sum = FIRST_SUM(0, channel);
            for (int i = own.first; i < own.first + own.count; i++) {
                const tap t = taps[i];
                if (!reaches_input(o, t, g)) continue;
                const values input = CENTRED(load_for(x + (o.offset + tap_offset(t, g)), channel));
                sum = input * WIDENED_WEIGHTS(READ(WEIGHT_TYPE, weights + i * g.out_channels + channel), channel) + sum;
            }
            store(y + output_offset(pixel, g) + channel, FINISH(sum, channel, pixel, channel, WIDTH, true));
        }
    }
}
