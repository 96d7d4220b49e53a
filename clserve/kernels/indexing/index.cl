// Turns an index into a position on an axis of `size` elements. A negative index counts from the end.
// An index outside the axis takes its nearest end, so that no batch can reach foreign memory.
// With CHECKED it is reported too, in the kernel's `bad_index`.
// Where several are outside, any one of them is.
#if CHECKED
#define POSITION(index, size) checked_position(index, size, bad_index, check)
#else
#define POSITION clamped_position
#endif

FUNCTION uint clamped_position(long index, long size) {
    return min(max(index < 0 ? index + size : index, 0L), size - 1);
}

FUNCTION uint checked_position(long index, long size, global long *bad_index, int check) {
    if (index < -size || index >= size) {
        bad_index[0] = check;
        bad_index[1] = index;
    }
    return clamped_position(index, size);
}
