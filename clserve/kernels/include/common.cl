// Index arithmetic for every kernel. The planner keeps each tensor under 2^31 elements, so offsets are 32-bit.

#define UNROLL _Pragma("unroll")
#define PASTE_NOW(a, b) a##b
#define PASTE(a, b) PASTE_NOW(a, b)
#define FUNCTION static inline __attribute__((always_inline))
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void

// On AMD's CPUs PoCL cannot inline its built-in functions, and each call spills every vector register.
// So inner loops use none: not these, nor vload, vstore or convert.
#if IS_CPU
#undef min
#undef max
#define min(a, b) ((b) < (a) ? (b) : (a))
#define max(a, b) ((a) < (b) ? (b) : (a))
#endif
#define UNALIGNED(type, address) ((global struct __attribute__((packed, may_alias)) { type v; } *)(address))->v

#define LINE 16  // floats in a CPU's cache line

// OpenCL's own prefetch() does nothing on CPUs. Any address is allowed.
#if defined(__x86_64__) || defined(__aarch64__)
#define PREFETCH(address) __builtin_prefetch((const void *)(size_t)(address))
#else
#define PREFETCH(address)
#endif

typedef struct {
    uint size, multiplier, shift;
} divisor;

// Exact for n below 2^31.
FUNCTION uint divide(uint n, divisor d) { return ((uint)((ulong)n * d.multiplier >> 32) + n) >> d.shift; }

// Returns the remainder, which is the position on the fastest axis, and leaves the quotient in *index.
FUNCTION uint divmod(uint *index, divisor axis) {
    const uint rest = divide(*index, axis), position = *index - rest * axis.size;
    *index = rest;
    return position;
}

// Whether 0 <= position < size.
FUNCTION bool within(int position, uint size) { return (uint)position < size; }

// Where a tensor's rows lie in its buffer, which may hold other tensors' channels between them.
typedef struct {
    uint offset, pitch;
} row_layout;

// Two nested loops. A CPU's work-item runs a share of the outer one; a GPU's runs one step of the inner one.
typedef struct {
    uint outers;
    divisor inners;
} grid;

#if IS_CPU
#define SHARE_START(g, item) (uint)((ulong)(g).outers * (item) / get_global_size(0))
#define FOR_OUTER(i, g) \
    for (uint i = SHARE_START(g, get_global_id(0)), i##_end = SHARE_START(g, get_global_id(0) + 1); i < i##_end; i++)
#define FOR_INNER(i, g) for (uint i = 0; i < (g).inners.size; i++)
#else
#define OWN_OUTER(g) divide(get_global_id(0), (g).inners)
#define FOR_OUTER(i, g) for (uint i = OWN_OUTER(g), i##_due = i < (g).outers; i##_due; i##_due = 0)
#define FOR_INNER(i, g) \
    for (uint i = (uint)get_global_id(0) - OWN_OUTER(g) * (g).inners.size, i##_due = 1; i##_due; i##_due = 0)
#endif
