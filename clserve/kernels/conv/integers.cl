// What a convolution of 8-bit integers adds to conv.cl. Its sums are those of (input - its zero point) times
// (weight - its zero point), and wrap in 32 bits. Weights are stored signed. `padding` repeats the input's zero point.
//
// A kernel that widens its factors subtracts the zero points from them. One with DOT_PRODUCTS multiplies them as they
// are. Then `offsets` has the input zero point's share of each sum, and `window_sums` gives the weight zero point's.
#define WEIGHT_TYPE char
#define CENTRED(input) ((input) - (int)padding[0])

#if DOT_PRODUCTS && DYNAMIC_ZERO
#define FIRST_SUM(phase, at) (READ(int, offsets + (phase) * g.phase_offsets + (at)) * (padding[0] + INPUT_SHIFT))
#else
#define FIRST_SUM(phase, at) READ(int, offsets + (phase) * g.phase_offsets + (at))
#endif

#if WEIGHT_ZEROS
#define WIDENED_WEIGHTS(weights, at) (CONVERT(int, weights) - READ(int, weight_zeros + (at)))
#define WITHOUT_WEIGHT_ZEROS(sum, at, pixel, group) \
    ((sum) - READ(int, weight_zeros + (at)) * window_sums[(pixel) * (g.out_channels / g.group_outputs) + (group)])
#else
#define WIDENED_WEIGHTS(weights, at) CONVERT(int, weights)
#define WITHOUT_WEIGHT_ZEROS(sum, at, pixel, group) (sum)
#endif

#if STORES_SUMS  // their bits pass through the epilogue, which does nothing
#define AFFINE(sum, scale, bias) VECTOR(as_float)(sum)
#else
#define AFFINE(sum, scale, bias) (CONVERT(float, sum) * (scale) + (bias))
#endif
