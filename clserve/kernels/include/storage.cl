// Reads IN_TYPE and writes OUT_TYPE, WIDTH elements at a time, as numbers of the types VALUE and OUT_VALUE.
// Halves are stored as their bits. On a GPU, a vector's address must be a multiple of its size.

#if WIDTH == 1
#define VECTOR(type) type
#define READ(type, from) (*(from))
#define WRITE(type, v, to) (*(to) = (v))
#else
#define VECTOR(type) PASTE(type, WIDTH)
#if IS_CPU
#define READ(type, from) UNALIGNED(VECTOR(type), from)
#define WRITE(type, value, to) (UNALIGNED(VECTOR(type), to) = (value))
#else
#define READ(type, from) (*(global const VECTOR(type) *)(from))
#define WRITE(type, v, to) (*(global VECTOR(type) *)(to) = (v))
#endif
#endif

#if WIDTH == 1
#define CONVERT(type, v) ((type)(v))
#elif IS_CPU && defined(__clang__)
#define CONVERT(type, v) __builtin_convertvector(v, VECTOR(type))
#else
#define CONVERT(type, v) VECTOR(PASTE(convert_, type))(v)
#endif

#ifndef OUT_VALUE
#define OUT_VALUE VALUE
#endif

typedef VECTOR(VALUE) values;
typedef VECTOR(OUT_VALUE) out_values;
typedef VECTOR(float) floats;

// Where the last bits do not count. Programs are built with IEEE division, which is slow on a GPU.
#ifdef __NV_CL_C_VERSION
#define fast_divide(a, b) native_divide((floats)(a), b)  // within 2 ulp there; other vendors promise nothing
#else
#define fast_divide(a, b) ((a) / (b))
#endif

typedef union {
    values all;
    VALUE lane[WIDTH];
} lanes;

typedef union {
    floats all;
    float lane[WIDTH];
} float_lanes;

FUNCTION VALUE widen_one(const IN_TYPE stored) {
#if IN_IS_HALF
    return vload_half(0, (const half *)&stored);
#else
    return stored;
#endif
}

FUNCTION values widen(const VECTOR(IN_TYPE) stored) {
#if IN_IS_HALF
    return VECTOR(vload_half)(0, (const half *)&stored);
#else
    return CONVERT(VALUE, stored);
#endif
}

FUNCTION VALUE load_one(global const IN_TYPE *from) { return widen_one(*from); }
FUNCTION values load(global const IN_TYPE *from) { return widen(READ(IN_TYPE, from)); }

FUNCTION void store_one(global OUT_TYPE *to, OUT_VALUE v) {
#if OUT_IS_HALF
    vstore_half_rte(v, 0, (global half *)to);
#else
    *to = v;
#endif
}

FUNCTION VECTOR(OUT_TYPE) narrow(out_values v) {
#if OUT_IS_HALF
    VECTOR(ushort) stored;
    PASTE(VECTOR(vstore_half), _rte)(v, 0, (half *)&stored);
    return stored;
#else
    return CONVERT(OUT_TYPE, v);
#endif
}

FUNCTION void store(global OUT_TYPE *to, out_values v) { WRITE(OUT_TYPE, narrow(v), to); }

// Stores the first `count` lanes, at any alignment.
FUNCTION void store_some(global OUT_TYPE *to, out_values v, int count) {
    const union { out_values all; OUT_VALUE lane[WIDTH]; } split = {v};
    UNROLL for (int i = 0; i < WIDTH; i++)
        if (i < count) store_one(to + i, split.lane[i]);
}
