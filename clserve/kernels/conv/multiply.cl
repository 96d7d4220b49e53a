// One step of pipeline.cl's reduction, for a warp's accumulators: start_step begins it, and finish_step awaits it,
// or with `but_one` the step before it.
// `inputs` and `filters` are the local addresses of the warp's first row and first column.

typedef VALUE warp_accumulators[WARP_M / 16][WARP_N / 8][4];

// 32 bytes of 16 rows.
FUNCTION void load_inputs(uint *to, uint inputs, uint byte) {
    const uint lane = get_local_id(0) % 32;
    LDMATRIX("", to, inputs + swizzled(lane % 16, byte + lane / 16 * 16));
    if (!TF32X3 && !QUANTIZED) round_to_tf32(to);
}

#if WARPGROUPS
// Hopper: four warps multiply 64 rows by all of the tile's columns, straight from local memory.
#define WGMMA(rest) HOPPER("wgmma.mma_async.sync.aligned." SHAPE rest)

#define MULTIPLY_TF32(a, weights, accumulates) \
    asm volatile(WGMMA("k8.f32.tf32.tf32 " REGISTERS ", " accumulates ", 1, 1;") \
                 : ACCUMULATORS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(weights))

#if TF32X3
// It starts the accumulators afresh, with the small products first. The tensor core itself drops an input's low bits.
FUNCTION void start_step(warp_accumulators acc, uint inputs, uint filters) {
    uint whole[4][4], finite[4][4], low[4][4];
    UNROLL for (int k = 0; k < 4; k++) {
        load_inputs(whole[k], inputs, k * 32);
        UNROLL for (int i = 0; i < 4; i++) {
            // An infinity takes part in the main product alone, or the others would turn it into a NaN.
            finite[k][i] = fabs(as_float(whole[k][i])) == INFINITY ? 0 : whole[k][i];
            low[k][i] = as_uint(as_float(finite[k][i]) - as_float(finite[k][i] & 0xFFFFE000));
        }
    }
    UNROLL for (int k = 0; k < 4; k++) { SETTLE(whole[k]); SETTLE(finite[k]); SETTLE(low[k]); }
    const ulong high_weights = descriptor(filters, 128), low_weights = descriptor(filters + TILE_N * 128, 128);
    asm volatile(HOPPER("wgmma.fence.sync.aligned;") : ACCUMULATORS :: "memory");
    MULTIPLY_TF32(low[0], high_weights, "0");
    UNROLL for (int k = 1; k < 4; k++) MULTIPLY_TF32(low[k], high_weights + 2 * k, "1");
    UNROLL for (int k = 0; k < 4; k++) MULTIPLY_TF32(finite[k], low_weights + 2 * k, "1");
    UNROLL for (int k = 0; k < 4; k++) MULTIPLY_TF32(whole[k], high_weights + 2 * k, "1");
    asm volatile(HOPPER("wgmma.commit_group.sync.aligned;") ::: "memory");
}
#else
#if QUANTIZED
#define FROM_LOCAL "k32.s32." INPUT_FORMAT ".s8 " REGISTERS ", 1;"
#elif IN_IS_HALF
#define FROM_LOCAL "k16.f32.f16.f16 " REGISTERS ", 1, 1, 1, 0, 0;"
#endif

FUNCTION void start_step(warp_accumulators acc, uint inputs, uint filters) {
#ifndef FROM_LOCAL
    uint a[4][4];
    UNROLL for (int k = 0; k < 4; k++) load_inputs(a[k], inputs, k * 32);
    UNROLL for (int k = 0; k < 4; k++) SETTLE(a[k]);
#endif
    asm volatile(HOPPER("wgmma.fence.sync.aligned;") : ACCUMULATORS :: "memory");
    UNROLL for (int k = 0; k < 4; k++)
#ifdef FROM_LOCAL
        asm volatile(WGMMA(FROM_LOCAL)
                     : ACCUMULATORS : "l"(descriptor(inputs - get_local_id(0) / 32 % 4 * 16 * 128, 128) + 2 * k),
                              "l"(descriptor(filters, 128) + 2 * k));
#else
        MULTIPLY_TF32(a[k], descriptor(filters, 128) + 2 * k, "1");
#endif
    asm volatile(HOPPER("wgmma.commit_group.sync.aligned;") ::: "memory");
}
#endif

FUNCTION void finish_step(warp_accumulators acc, uint inputs, uint filters, bool but_one) {
    if (but_one) asm volatile(HOPPER("wgmma.wait_group.sync.aligned 1;") ::: "memory");
    else asm volatile(HOPPER("wgmma.wait_group.sync.aligned 0;") : ACCUMULATORS :: "memory");
}

#else
FUNCTION void start_step(warp_accumulators acc, uint inputs, uint filters) {}

FUNCTION void finish_step(warp_accumulators acc, uint inputs, uint filters, bool but_one) {
    const uint lane = get_local_id(0) % 32;
    UNROLL for (int byte = 0; byte < 128; byte += 32) {
        uint a[WARP_M / 16][4], b[WARP_N / 16][4];
        UNROLL for (int m = 0; m < WARP_M / 16; m++) load_inputs(a[m], inputs + m * 16 * 128, byte);
        UNROLL for (int n = 0; n < WARP_N / 16; n++)
            LDMATRIX("", b[n], filters + n * 16 * 128 + swizzled(lane % 8 + lane / 16 * 8, byte + lane / 8 % 2 * 16));
        UNROLL for (int m = 0; m < WARP_M / 16; m++)
            UNROLL for (int n = 0; n < WARP_N / 8; n++) multiply_add(acc[m][n], a[m], b[n / 2] + n % 2 * 2);
    }
}
#endif
