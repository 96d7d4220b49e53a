// Convolution on NVIDIA's tensor cores (Ampere and later), as an implicit GEMM with inline PTX.
//
// A group computes TILE_M positions x TILE_N channels with WARPS_M x WARPS_N warps. A step is 128 bytes of the
// reduction for each position and channel, so fp16 and TF32 share all addressing. STAGES steps are in local
// memory or on their way there. The eight 16-byte chunks of a row are swizzled against bank conflicts.
// Weights are [step][channel][128 bytes]. The tap table has an entry for each COPY bytes. WIDTH is 2.
// With TF32X3, three TF32 products stand for one in fp32, and a tile's weights are followed by their low parts.
#define PTX_CLAMP
#define APPROXIMATE_ERF
#include "conv/conv.cl"
#include "include/ptx.cl"

#define WARP_M (TILE_M / WARPS_M)
#define WARP_N (TILE_N / WARPS_N)
#define ENTRIES (128 / COPY)
#define COPY_ROWS (GROUP_SIZE / ENTRIES)
#define WEIGHTS_AT (TILE_M * 128)
#define WEIGHT_ROWS (TF32X3 ? 2 * TILE_N : TILE_N)
#define STAGE_BYTES (WEIGHTS_AT + WEIGHT_ROWS * 128)
// A tile this large is alone on its multiprocessor, so it hides latency by starting a step before the last has ended.
// TF32 cannot: its inputs are in registers, which the next step would overwrite.
#define LAG (STAGES > 3 && IN_IS_HALF)
#define OUT_PITCH ((TILE_N + 8) * sizeof(OUT_TYPE))
#define LOCAL_BYTES (STAGES * STAGE_BYTES > TILE_M * OUT_PITCH ? STAGES * STAGE_BYTES : TILE_M * OUT_PITCH)

FUNCTION uint swizzled(uint row, uint byte) { return row * 128 + (byte ^ (row & 7) << 4); }

// Copies COPY bytes without waiting, or writes zeros, which are the padding.
FUNCTION void copy_input(uint to, global const IN_TYPE *from, bool real) {
#if COPY == 16
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
#else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(real ? 8 : 0) : "memory");
#endif
}

FUNCTION void copy_stage(uint stage, global const IN_TYPE *x, global const uint4 *weights, const origin *origins,
                         tap t, const geometry g) {
    const uint item = get_local_id(0), shift = tap_offset(t, g);
    const uint inputs_to = stage + swizzled(item / ENTRIES, item % ENTRIES * COPY);
    UNROLL for (int i = 0; i < TILE_M / COPY_ROWS; i++) {
        const bool real = reaches_input(origins[i], t, g);
        copy_input(inputs_to + i * COPY_ROWS * 128, x + (real ? origins[i].offset + shift : 0), real);
    }
    const uint weights_to = stage + WEIGHTS_AT + swizzled(item / 8, item % 8 * 16);
    UNROLL for (int i = 0; i < WEIGHT_ROWS * 8; i += GROUP_SIZE)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(weights_to + i * 16), "l"(weights + item + i)
                     : "memory");
}

#include "conv/multiply.cl"

#if ALIGNED_OUTPUT
typedef uint4 piece;
#define UNROLL_PIECES _Pragma("unroll 2")
#else
typedef OUT_TYPE piece;
#define UNROLL_PIECES _Pragma("unroll 8")
#endif
#define PIECES (uint)(TILE_N * sizeof(OUT_TYPE) / sizeof(piece))
#define FOR_PIECE_ROWS(i) UNROLL_PIECES for (uint i = 0; i < TILE_M; i += GROUP_SIZE / PIECES)

FUNCTION void fetch_piece(local uchar *to, global const OUT_TYPE *from) {
#if ALIGNED_OUTPUT
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((uint)(size_t)to), "l"(from) : "memory");
#else
    *(local piece *)to = *from;
#endif
}

FUNCTION float2 read_staged(local const uchar *from) {
#if OUT_IS_HALF
    const uint halves = *(local const uint *)from;
    return vload_half2(0, (const half *)&halves);
#else
    return *(local const float2 *)from;
#endif
}

FUNCTION void stage_result(local uchar *to, float2 result) {
#if OUT_IS_HALF
    *(local uint *)to = as_halves(result.x, result.y);
#else
    *(local float2 *)to = result;
#endif
}

KERNEL tensor_core(CONV_PARAMETERS(uint4), TABLE_PARAMETERS, const divisor channel_tiles, const divisor group_tiles,
                   const divisor phase_count) {
    local uchar memory[LOCAL_BYTES] __attribute__((aligned(1024)));
#if WARPGROUPS
    RETURN_UNLESS_PATCHED();
#endif
    const uint stages = (uint)(size_t)memory, item = get_local_id(0), lane = item % 32, warp = item / 32;
    const uint warp_row = warp % WARPS_M * WARP_M, warp_column = warp / WARPS_M * WARP_N;
    uint rest = get_group_id(0);
    const uint channel_tile = divmod(&rest, channel_tiles), phase_index = divmod(&rest, phase_count);
    const uint first = rest * TILE_M;
    uint group = channel_tile;
    const uint first_channel = divmod(&group, group_tiles) * TILE_N;
    const phase own = {TRANSPOSED ? phases[phase_index].first : 0, phases[phase_index].count};

    origin origins[TILE_M / COPY_ROWS];
    UNROLL for (int i = 0; i < TILE_M / COPY_ROWS; i++)
        origins[i] = origin_of(first + item / ENTRIES + i * COPY_ROWS, g);
    x += group * g.group_inputs;
    const uint step_weights = channel_tiles.size * WEIGHT_ROWS * 8;
    weights += own.first * step_weights + channel_tile * WEIGHT_ROWS * 8;
    // The table ends with a spare step, so the next tap can always be fetched one step early.
    taps += own.first * ENTRIES + item % ENTRIES;
    tap next = *taps;

    uint filling = 0, reading = 0;
    int unfetched = own.count;
#define FETCH_STEP() \
    if (unfetched-- > 0) { \
        copy_stage(stages + filling, x, weights, origins, next, g); \
        filling = filling == (STAGES - 1) * STAGE_BYTES ? 0 : filling + STAGE_BYTES; \
        weights += step_weights; \
        taps += ENTRIES; \
        next = *taps; \
    } \
    asm volatile("cp.async.commit_group;" ::: "memory");

    ROLLED for (int step = 1; step < STAGES - LAG; step++) { FETCH_STEP() }

    // What the epilogue reads is prefetched now, so that a short reduction does not wait for it afterwards.
    const uint piece_column = item % PIECES * (sizeof(piece) / sizeof(OUT_TYPE));
    const bool has_pieces = first_channel + piece_column < g.group_outputs;
    const uint start = group * g.group_outputs + first_channel + piece_column;
    if (item < TILE_N / 32) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(scales + channel_tile * TILE_N + item * 32));
        asm volatile("prefetch.global.L1 [%0];" ::"l"(biases + channel_tile * TILE_N + item * 32));
    }
#if STAGED >= 0
#define STAGED_AT(pixel) (PASTE(operand, STAGED) + (start + operand_row(e.layouts[STAGED], 1, pixel)))
    if (has_pieces && piece_column * sizeof(OUT_TYPE) % 64 == 0)
        FOR_PIECE_ROWS(i) {
            const int pixel = output_pixel(first + i + item / PIECES, phase_index, g);
            if (pixel >= 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(STAGED_AT(pixel)));
        }
#endif

    warp_accumulators acc = {0}, step_acc = {0};
    ROLLED for (int step = 0; step < own.count; step++) {
        const uint inputs = stages + reading + warp_row * 128;
        const uint filters = stages + reading + WEIGHTS_AT + warp_column * 128;
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2 - LAG) : "memory");
        publish_copies();
        barrier(CLK_LOCAL_MEM_FENCE);
        start_step(TF32X3 ? step_acc : acc, inputs, filters);
        FETCH_STEP()
        finish_step(TF32X3 ? step_acc : acc, inputs, filters, LAG);
        // A tensor core rounds towards zero, which over a long sum would pass the error limit of fp32.
        UNROLL for (int i = 0; TF32X3 && i < WARP_N / 2; i++) acc[0][i / 4][i % 4] += step_acc[0][i / 4][i % 4];
        reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
    }

    if (LAG) finish_step(acc, 0, 0, false);

    // The tile leaves through local memory, so that global stores are coalesced. A residual is staged there too.
    local uchar *pieces = memory + item / PIECES * OUT_PITCH + piece_column * sizeof(OUT_TYPE);
    barrier(CLK_LOCAL_MEM_FENCE);
#if STAGED >= 0
    FOR_PIECE_ROWS(i) {
        const int pixel = output_pixel(first + i + item / PIECES, phase_index, g);
        if (has_pieces && pixel >= 0) fetch_piece(pieces + i * OUT_PITCH, STAGED_AT(pixel));
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    UNROLL for (int n = 0; n < WARP_N / 8; n++) {
        const uint column = warp_column + n * 8 + lane % 4 * 2;
        UNROLL for (int m = 0; m < WARP_M / 8; m++) {
            const uint row = warp_row + m * 8 + lane / 4;
            local uchar *place = memory + row * OUT_PITCH + column * sizeof(OUT_TYPE);
            const float2 sum = (float2)(acc[m / 2][n][m % 2 * 2], acc[m / 2][n][m % 2 * 2 + 1]);
            const int pixel = output_pixel(first + row, phase_index, g);
            const int count = pixel < 0 ? 0 : g.group_outputs - first_channel - column;
            stage_result(place, apply_epilogue(SCALED(sum, channel_tile * TILE_N + column), pixel,
                                               group * g.group_outputs + first_channel + column, count, ALIGNED_OUTPUT,
                                               STAGED >= 0 ? read_staged(place) : 0.0f, EPILOGUE));
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    FOR_PIECE_ROWS(i) {
        const int pixel = output_pixel(first + i + item / PIECES, phase_index, g);
        if (has_pieces && pixel >= 0)
            *(global piece *)(y + (start + output_offset(pixel, g))) = *(local piece *)(pieces + i * OUT_PITCH);
    }
}
