"""Measures a decoder's peak memory in a new process.

Stopping `tracemalloc` can crash Python while a native thread takes the GIL, as those of the tests' shared Ray do.
"""

import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

from clserve import InputError
from clserve.images.decoder import ImageDecoder
from clserve.images.geometry import Geometry


def decode_with_peak(content, warm_up):
    """The pixels or the `InputError`, and the peak bytes. `warm_up` is decoded first, so that imports do not count."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, content, warm_up).result()


def _measure(content, warm_up):
    decode = ImageDecoder(Geometry(), "bilinear", max_pixels=10**6)
    decode({"data": warm_up})
    tracemalloc.start()
    try:
        outcome = decode({"data": content})
    except InputError as error:
        outcome = error
    return outcome, tracemalloc.get_traced_memory()[1]
