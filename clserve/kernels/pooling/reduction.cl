// The ways to reduce elements to one value. Integers are summed exactly, and rounded half to even.
#include "include/common.cl"
#include "include/storage.cl"
#if HAS_PTX
#include "include/permute.cl"
#endif

#define MAX 0
#define MIN 1  // of floats
#define SUM 2
#define PRODUCT 3
#define MEAN 4
#define ROOT_MEAN_SQUARE 5
#define DIVIDES (REDUCTION >= MEAN)

#if REDUCTION == PRODUCT
#define IDENTITY 1
#define COMBINE(total, v) ((total) * (v))
#elif REDUCTION == MIN
#define IDENTITY INFINITY
#define COMBINE(total, v) (((v) < (total)) | ((v) != (v)) ? (v) : (total))
#elif REDUCTION != MAX
#define IDENTITY 0
#define COMBINE(total, v) ((total) + (v))
#elif defined(HALF_PAIRS)
#define IDENTITY 0xFC00FC00u  // minus infinity, twice
#elif INTEGERS
#define IDENTITY SMALLEST
#define COMBINE(total, v) max(total, v)
#else
#define IDENTITY (-INFINITY)
#define COMBINE(total, v) (((v) > (total)) | ((v) != (v)) ? (v) : (total))
#endif
#define TERM(v) (REDUCTION == ROOT_MEAN_SQUARE ? (v) * (v) : (v))

#if HAS_PTX && REDUCTION == MAX && !INTEGERS && !DOUBLES
// One instruction in place of three, which decides whether a GPU keeps up with its memory.
FUNCTION VALUE combine_one(VALUE total, VALUE v) {
#ifdef HALF_PAIRS  // each value is the bits of two halves, which need no converting
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(total) : "r"(v));
#else
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(total) : "f"(v));
#endif
    return total;
}
FUNCTION values combine(values total, values v) {
    lanes a = {total}, b = {v};
    UNROLL for (int i = 0; i < WIDTH; i++) a.lane[i] = combine_one(a.lane[i], b.lane[i]);
    return a.all;
}
#elif IS_CPU && REDUCTION == MAX && !INTEGERS && !DOUBLES && WIDTH > 1
// A CPU's maximum keeps a NaN total, and a true comparison is all ones, which is a NaN.
FUNCTION float combine_one(float total, float v) { return COMBINE(total, v); }
FUNCTION values combine(values total, values v) {
    return VECTOR(as_float)(VECTOR(as_int)(v > total ? v : total) | (v != v));
}
#else
FUNCTION VALUE combine_one(VALUE total, VALUE v) { return COMBINE(total, v); }
FUNCTION values combine(values total, values v) { return COMBINE(total, v); }
#endif
FUNCTION values term(values v) { return TERM(v); }
FUNCTION VALUE term_one(VALUE v) { return TERM(v); }

// The stored element that changes no total.
#if IN_IS_HALF && REDUCTION == MAX
#define NOTHING 0xFC00  // minus infinity
#elif IN_IS_HALF && REDUCTION == MIN
#define NOTHING 0x7C00
#elif IN_IS_HALF && REDUCTION == PRODUCT
#define NOTHING 0x3C00
#else
#define NOTHING IDENTITY
#endif

#define WORDS_4 uint
#define WORDS_8 uint2
#define WORDS_16 uint4

FUNCTION int byte_of(uint word, int index) {
#if HAS_PTX  // one instruction in place of a shift and a mask
    const uint extension = (IN_TYPE)-1 < 0 ? 8 + index : 4;
    return as_int(permute(word, 0, extension * 0x1110 + index));
#else
    return (IN_TYPE)(word >> index * 8);
#endif
}

// The elements at `from` if they are real, else `other`. A GPU predicates so short a branch, so that all of a
// work-item's loads are in flight at once.
FUNCTION values load_if(bool real, global const IN_TYPE *from, IN_TYPE other) {
#if !IS_CPU && WIDTH >= 4
    if (sizeof(IN_TYPE) == 1) {  // as words, or the compiler would select each byte by itself
        const PASTE(WORDS_, WIDTH) others = (uchar)other * 0x01010101u;
        const union { PASTE(WORDS_, WIDTH) all; uint word[WIDTH / 4]; } v = {
            real ? *(global const PASTE(WORDS_, WIDTH) *)from : others};
        lanes result;
        UNROLL for (int i = 0; i < WIDTH; i++) result.lane[i] = byte_of(v.word[i / 4], i % 4);
        return result.all;
    }
#endif
    return widen(real ? READ(IN_TYPE, from) : (VECTOR(IN_TYPE))other);
}

FUNCTION VALUE finish_one(VALUE total, VALUE count) {
#if !DIVIDES
    return total;
#elif !INTEGERS
    return REDUCTION == MEAN ? total / count : sqrt(total / count);
#elif FEW_BYTES && REDUCTION == MEAN
    // The first sum rounds to 2^-10, which makes a tie exact and no other mean one. The second rounds half to even.
    const float mean = (float)total * (1.0f / (float)count) + 0x1.8p13f;
    return as_int(mean + (0x1.8p23f - 0x1.8p13f)) - as_int(0x1.8p23f);
#else
    // A float estimate is off by far less than a half, so one exact comparison settles the rounding.
    const float mean = (float)total * (1.0f / (float)count);
    const VALUE below = floor(REDUCTION == MEAN ? mean : sqrt(mean)), twice_halfway = 2 * below + 1;
    if (REDUCTION == MEAN) return below + (2 * total + (below & 1) > count * twice_halfway);
    return min(below + (4 * total + (below & 1) > count * twice_halfway * twice_halfway), (VALUE)LARGEST);
#endif
}

FUNCTION values finish(values total, values count) {
#if !DIVIDES
    return total;
#elif !INTEGERS
#if OUT_IS_HALF
    const values mean = fast_divide(total, count);
#else
    const values mean = total / count;
#endif
    return REDUCTION == MEAN ? mean : sqrt(mean);
#else
    lanes totals = {total};
    const lanes counts = {count};
    UNROLL for (int i = 0; i < WIDTH; i++) totals.lane[i] = finish_one(totals.lane[i], counts.lane[i]);
    return totals.all;
#endif
}
