// A tensor as lines along one axis. `outer` counts over the axes before that one, and `inner` over those after it.
typedef struct {
    uint offset;
    int outer, step, inner;  // strides
} line_layout;

FUNCTION uint element_at(line_layout lines, uint outer, uint position, uint inner) {
    return lines.offset + outer * lines.outer + position * lines.step + inner * lines.inner;
}
