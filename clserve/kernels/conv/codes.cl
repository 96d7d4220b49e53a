// WIDTH 8-bit codes to floats and back, on NVIDIA. Those that are read are signed if STAGED_SHIFT is 128.
#include "include/permute.cl"

// Adding this to a small whole number leaves that number in the low bits, for less than a conversion costs.
#define WHOLE 0x1.8p23f

typedef union {
#if WIDTH == 16
    uint4 all;
#else
    uint2 all;
#endif
    uint word[WIDTH / 4];
} bytes;

FUNCTION floats unpacked(const bytes codes) {
    float_lanes v;
    UNROLL for (int i = 0; i < WIDTH; i++) {
        const uint word = codes.word[i / 4] ^ STAGED_SHIFT * 0x01010101u;
        v.lane[i] = as_float(permute(word, as_uint(WHOLE), 0x7650 + i % 4)) - (WHOLE + STAGED_SHIFT);
    }
    return v.all;
}

FUNCTION bytes packed(floats whole_numbers) {
    const union { floats all; uint lane[WIDTH]; } v = {whole_numbers + WHOLE};
    bytes codes;
    UNROLL for (int i = 0; i < WIDTH; i += 4)
        codes.word[i / 4] = permute(permute(v.lane[i], v.lane[i + 1], 0x40), permute(v.lane[i + 2], v.lane[i + 3], 0x40), 0x5410);
    return codes;
}
