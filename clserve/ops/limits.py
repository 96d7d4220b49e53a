"""Limits on what an op may ask for. They lie above real use, and are checked before anything is allocated."""

MAX_RANK = 8
MAX_PAD = 2**24  # elements that `Pad` adds or crops on one side of an axis
MAX_WINDOW = 2**16  # along one axis: kernel size, stride, dilation, padding, and the span of a dilated window
MAX_WINDOW_ELEMENTS = 2**24
MAX_DECONV_STRIDE = 256
MAX_PIXELS = 100_000_000  # of an encoded image, and by default of a job's
MAX_NESTING = 32
MAX_LAYERS = 10_000
