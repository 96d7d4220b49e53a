// y = epilogue(x w) in float16 on Hopper. Groups are persistent: each goes through tiles of 128 x TILE_N results.
//
// One producer warp keeps STAGES steps of 64 products in flight through the tensor memory accelerator (TMA), also across
// tiles. Two consumer warpgroups multiply 64 rows each with wgmma. Weights are [tile][step][TILE_N][128 swizzled bytes],
// with every 32 columns ordered so that a work-item's accumulators are 8 adjacent results. WIDTH is 8.
#define PTX_CLAMP
#define APPROXIMATE_ERF
#include "include/common.cl"
#include "include/storage.cl"
#include "include/epilogue.cl"
#include "include/ptx.cl"

#define TILE_M 128
#define CONSUMERS 256
#define INPUT_BYTES (TILE_M * 128)
#define WEIGHT_BYTES (TILE_N * 128)
#define STAGE_BYTES (INPUT_BYTES + WEIGHT_BYTES)
#define MAP_BYTES 128

typedef struct {
    uint rows, depth, columns;
    row_layout in, out;
    uint steps, tiles;
    divisor column_tiles;
} geometry;

// Every wait is short, so one that is not is a fault. It then ends the kernel instead of hanging the GPU.
FUNCTION void await(uint barrier, uint parity) {
    ROLLED for (uint tries = 0, done = 0; !done; tries++) {
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                     : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
        if (tries > 1 << 22) asm volatile("trap;");
    }
}

FUNCTION void release(uint barrier) {
    if (get_local_id(0) % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// OpenCL has no call that makes a tensor map, so a warp writes one in local memory, and publishes it at `map`.
FUNCTION void make_tensor_map(global uchar *map, local uint *draft, global const IN_TYPE *x, const geometry g) {
#define SET(field, width, rest) HOPPER("tensormap.replace.tile." field ".shared::cta.b1024." width " [%0], " rest ";") "\n"
    const uint lane = get_local_id(0) % 32, address = (uint)(size_t)draft;
    draft[lane] = 0;
    sync_warp();
    if (lane == 0)
        asm volatile(SET("global_address", "b64", "%1") SET("rank", "b32", "1") SET("elemtype", "b32", "6")
                     SET("global_dim", "b32", "0, %2") SET("global_dim", "b32", "1, %3") SET("global_stride", "b64", "0, %4")
                     SET("box_dim", "b32", "0, 64") SET("box_dim", "b32", "1, 128") SET("element_stride", "b32", "0, 1")
                     SET("element_stride", "b32", "1, 1") SET("interleave_layout", "b32", "0")
                     SET("swizzle_mode", "b32", "3") SET("fill_mode", "b32", "0")
                     ::"r"(address), "l"(x), "r"(g.depth), "r"(g.rows), "l"(2UL * g.in.pitch) : "memory");
    sync_warp();
    asm volatile(HOPPER("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned "
                        "[%0], [%1], 128;") "\n"
                 HOPPER("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;") "\n"
                 HOPPER("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;") "\n"
                 ::"l"(map), "r"(address) : "memory");
}

// TMA fills in zeros past the input's last row and column.
FUNCTION void produce(uint stages, uint full, uint empty, global const uchar *map, global const uchar *weights,
                      const geometry g) {
    uint slot = 0, parity = 1;
    ROLLED for (uint tile = get_group_id(0); tile < g.tiles; tile += get_num_groups(0)) {
        uint row_tile = tile;
        global const uchar *from = weights + (size_t)divmod(&row_tile, g.column_tiles) * g.steps * WEIGHT_BYTES;
        ROLLED for (uint step = 0; step < g.steps; step++, from += WEIGHT_BYTES) {
            const uint to = stages + slot * STAGE_BYTES, filled = full + 8 * slot;
            await(empty + 8 * slot, parity);
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(filled), "n"(STAGE_BYTES)
                         : "memory");
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                         "[%0], [%1, {%2, %3}], [%4];"
                         ::"r"(to), "l"(map), "r"(step * 64), "r"(row_tile * TILE_M), "r"(filled) : "memory");
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                         ::"r"(to + INPUT_BYTES), "l"(from), "n"(WEIGHT_BYTES), "r"(filled) : "memory");
            if (++slot == STAGES) slot = 0, parity ^= 1;
        }
    }
}

#define COLUMN(n) (first_column + (n) * 32 + lane % 4 * 8)
#define RESIDUAL(n, lower) (residual + (2 * (n) + (lower)) * CONSUMERS + item)
#define PREFETCH_TO_L2(i, stored, widened, type, step, rank) \
    if (step && rank && i != STAGED) asm volatile("prefetch.global.L2 [%0];" ::"l"(OPERAND_AT(i, step, rank)));

KERNEL tma_gemm(global const IN_TYPE *restrict x, global OUT_TYPE *restrict y, global const uchar *restrict weights,
                global const float *restrict scales, global const float *restrict biases, global uchar *maps,
                const geometry g, EPILOGUE_PARAMETERS) {
    local uchar memory[STAGES * STAGE_BYTES + MAP_BYTES + 16 * STAGES] __attribute__((aligned(1024)));
    local ushort8 residual[STAGED >= 0 ? TILE_N / 16 * CONSUMERS : 1];  // each work-item reads only what it fetched
    RETURN_UNLESS_PATCHED();
    const uint stages = (uint)(size_t)memory, item = get_local_id(0), lane = item % 32;
    const uint full = stages + STAGES * STAGE_BYTES + MAP_BYTES, empty = full + 8 * STAGES;  // a barrier for each stage
    if (item < STAGES) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full + 8 * item) : "memory");
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty + 8 * item), "n"(CONSUMERS / 32) : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint warp = uniform_warp();
    if (warp >= CONSUMERS / 32) {
        global uchar *map = maps + get_group_id(0) * MAP_BYTES;
        make_tensor_map(map, (local uint *)(memory + STAGES * STAGE_BYTES), x + g.in.offset, g);
        if (lane == 0) produce(stages, full, empty, map, weights, g);
        return;
    }

    float acc[1][TILE_N / 8][4];
    uint slot = 0, parity = 0;
    ROLLED for (uint tile = get_group_id(0); tile < g.tiles; tile += get_num_groups(0)) {
        uint row_tile = tile, previous = 0;
        const uint first_column = divmod(&row_tile, g.column_tiles) * TILE_N;

        // What the epilogue reads is prefetched now, so that it does not wait for it afterwards.
        if (item < TILE_N / 32) {
            asm volatile("prefetch.global.L1 [%0];" ::"l"(scales + first_column + item * 32));
            asm volatile("prefetch.global.L1 [%0];" ::"l"(biases + first_column + item * 32));
        }
        UNROLL for (uint i = 0; i < TILE_N; i += 64) {
            const uint row = row_tile * TILE_M + item / 2, channel = first_column + i + item % 2 * 32;
            if (row < g.rows && channel < g.columns) { OPERANDS(PREFETCH_TO_L2) }
        }
        const uint first_row = row_tile * TILE_M + warp * 16 + lane / 4;
#if STAGED >= 0
        UNROLL for (int lower = 0; lower < 2; lower++) {
            const uint start = operand_row(e.layouts[STAGED], 1, min(first_row + lower * 8, g.rows - 1));
            UNROLL for (int n = 0; n < TILE_N / 32; n++)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((uint)(size_t)RESIDUAL(n, lower)),
                             "l"(PASTE(operand, STAGED) + (start + min(COLUMN(n), g.columns - WIDTH))) : "memory");
        }
#endif

        ROLLED for (uint step = 0; step < g.steps; step++) {
            const uint from = stages + slot * STAGE_BYTES;
            const ulong inputs = descriptor(from + warp / 4 * 64 * 128, 128), filters = descriptor(from + INPUT_BYTES, 128);
            await(full + 8 * slot, parity);
            asm volatile(HOPPER("wgmma.fence.sync.aligned;") : ACCUMULATORS :: "memory");
            UNROLL for (int k = 0; k < 4; k++)
                asm volatile(HOPPER("{.reg .pred adds; setp.ne.u32 adds, " THIRD_INPUT ", 0; wgmma.mma_async.sync.aligned."
                                    SHAPE "k16.f32.f16.f16 " REGISTERS ", adds, 1, 1, 0, 0;}")
                             : ACCUMULATORS : "l"(inputs + 2 * k), "l"(filters + 2 * k), "r"(step + k));
            asm volatile(HOPPER("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;") ::: "memory");
            if (step > 0) release(empty + 8 * previous);
            previous = slot;
            if (++slot == STAGES) slot = 0, parity ^= 1;
        }
        asm volatile(HOPPER("wgmma.wait_group.sync.aligned 0;") : ACCUMULATORS :: "memory");
        release(empty + 8 * previous);
        if (STAGED >= 0) asm volatile("cp.async.wait_all;" ::: "memory");

        // Loads are clamped instead of skipped, so that no branch keeps them from being issued early.
        UNROLL for (int n = 0; n < TILE_N / 32; n++) {
            const uint column = COLUMN(n), channel = min(column, g.columns - WIDTH);
            const floats scale = READ(float, scales + column), bias = READ(float, biases + column);
            UNROLL for (int lower = 0; lower < 2; lower++) {
                const uint row = first_row + lower * 8;
                lanes sums;
                UNROLL for (int i = 0; i < 8; i++) sums.lane[i] = acc[0][n * 4 + i / 2][lower * 2 + i % 2];
                const floats v = apply_epilogue(sums.all * scale + bias, min(row, g.rows - 1), channel, WIDTH, true,
                                                STAGED >= 0 ? widen(*RESIDUAL(n, lower)) : 0.0f, EPILOGUE);
                global OUT_TYPE *to = y + (g.out.offset + row * g.out.pitch + column);
#if OUT_IS_HALF
                const uint4 halves = {as_halves(v.s0, v.s1), as_halves(v.s2, v.s3), as_halves(v.s4, v.s5), as_halves(v.s6, v.s7)};
                if (row < g.rows && column < g.columns) *(global uint4 *)to = halves;
#else
                if (row < g.rows && column < g.columns) store(to, v);
#endif
            }
        }
    }
}
