// The two products of attention_tensor_core.cl, for `parts` x 16 keys of a block. Their first factor is in registers.

#if WARPGROUPS
// Hopper: four warps read a block together, and so take a quarter of the bandwidth of local memory.
#define EIGHT(c, i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3]), \
                    "+f"(c[i + 1][0]), "+f"(c[i + 1][1]), "+f"(c[i + 1][2]), "+f"(c[i + 1][3])
#define WGMMA(columns, operands, adds, transposed) \
    HOPPER("{.reg .pred adds; setp.ne.u32 adds, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" columns "k16.f32.f16.f16 " \
           "{%0, %1, %2, %3, %4, %5, %6, %7" operands ", adds, 1, 1, " transposed ";}")
#define FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds)
#define MULTIPLY(transposed) \
    if (columns == 64) \
        asm volatile(WGMMA("64", ", %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, " \
                                 "%26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36", "%37", transposed) \
                     : EIGHT(c, 0), EIGHT(c, 2), EIGHT(c, 4), EIGHT(c, 6) : FACTORS); \
    else if (columns == 32) \
        asm volatile(WGMMA("32", ", %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20", "%21", transposed) \
                     : EIGHT(c, 0), EIGHT(c, 2) : FACTORS); \
    else asm volatile(WGMMA("16", "}, {%8, %9, %10, %11}, %12", "%13", transposed) : EIGHT(c, 0) : FACTORS);
// Keeps the compiler from moving a use of these registers across a fence or a wait.
#define PIN(c, count) UNROLL for (int i = 0; i < (count); i += 2) asm volatile("" : EIGHT(c, i))

// For 16, 32 or 64 columns.
FUNCTION void multiply(float (*c)[4], const uint *a, ulong block, uint offset, const int columns, const bool is_values,
                       uint adds) {
    const ulong b = block + (offset >> 4);
    if (is_values) { MULTIPLY("1") } else { MULTIPLY("0") }
}

FUNCTION void multiply_keys(float scores[KEYS / 8][4], uint queries[DEPTH / 16][4], uint block, const int parts) {
    PIN(scores, 2 * parts);
    asm volatile(HOPPER("wgmma.fence.sync.aligned;") ::: "memory");
    UNROLL for (int d = 0; d < (HEAD + 15) / 16; d++)
        multiply(scores, queries[d], descriptor(block, PANEL * 16), in_block(0, 2 * d), parts * 16, false, d);
    asm volatile(HOPPER("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;") ::: "memory");
    PIN(scores, 2 * parts);
}

FUNCTION void multiply_values(float out[CHUNKS][4], uint weights[KEYS / 16][4], uint block, const int parts) {
    UNROLL for (int n = 0; n < parts; n++) SETTLE(weights[n]);
    PIN(out, CHUNKS);
    asm volatile(HOPPER("wgmma.fence.sync.aligned;") ::: "memory");
    UNROLL for (int n = 0; n < parts; n++)
        UNROLL for (int chunk = 0; chunk * 8 < VALUE_HEAD; chunk += PANEL)
            multiply(out + chunk, weights[n], descriptor(block, PANEL * 16), in_block(n * 16, chunk), PANEL * 8, true, 1);
    asm volatile(HOPPER("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;") ::: "memory");
    PIN(out, CHUNKS);
}

#else
FUNCTION void multiply_keys(float scores[KEYS / 8][4], uint queries[DEPTH / 16][4], uint block, const int parts) {
    const uint lane = get_local_id(0) % 32;
    UNROLL for (int i = 0; i < parts * 8; i++) scores[i / 4][i % 4] = 0;
    UNROLL for (int d = 0; d < (HEAD + 15) / 16; d++)
        UNROLL for (int n = 0; n < parts; n++) {
            uint b[4];
            LDMATRIX("", b, block + in_block(lane % 8 + lane / 16 * 8, 2 * d + lane / 8 % 2) + in_block(n * 16, 0));
            UNROLL for (int i = 0; i < 2; i++) multiply_add(scores[2 * n + i], queries[d], b + 2 * i);
        }
}

FUNCTION void multiply_values(float out[CHUNKS][4], uint weights[KEYS / 16][4], uint block, const int parts) {
    const uint lane = get_local_id(0) % 32;
    UNROLL for (int n = 0; n < parts; n++)
        UNROLL for (int d = 0; d < (VALUE_HEAD + 15) / 16; d++) {
            uint b[4];
            LDMATRIX(".trans", b, block + in_block(lane % 16, 2 * d + lane / 16) + in_block(n * 16, 0));
            UNROLL for (int i = 0; i < 2; i++) multiply_add(out[2 * d + i], weights[n], b + 2 * i);
        }
}
#endif
