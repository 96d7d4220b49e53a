// The index of the LARGEST or smallest value along one axis of a dense tensor. NaN wins, as in NumPy.
#include "include/common.cl"
#include "include/storage.cl"

FUNCTION bool beats(VALUE a, VALUE b) { return (LARGEST ? a > b : a < b) || (a != a && b == b); }

KERNEL arg_reduce(global const IN_TYPE *restrict x, global long *restrict y, const uint length, const divisor inner,
              const uint take_last, const grid work) {
    FOR_OUTER(index, work) {
        uint outer = index;
        global const IN_TYPE *from = x + divmod(&outer, inner);
        from += outer * length * inner.size;
        VALUE best = load_one(from);
        uint place = 0;
        for (uint i = 1; i < length; i++) {
            const VALUE v = load_one(from + i * inner.size);
            if (take_last ? !beats(best, v) : beats(v, best)) {
                best = v;
                place = i;
            }
        }
        y[index] = place;
    }
}
