"""Runs the decoder's kernels on any device, and tells what they left to the host."""

from dataclasses import replace
from unittest import mock

import numpy as np

from clserve import InputError, ops
from clserve.images.decoder import ImageDecoder
from clserve.images.encoded import EncodedImages, UnreadableImages
from clserve.images.geometry import Geometry
from tests.support.guarded import in_layout

SMALL = ImageDecoder(Geometry((21, 24)), "bilinear", 1 << 20)


def on_device(runner, decoder, files, layout="NHWC"):
    """The pixels, and the positions of the files that the host decoded."""
    images = replace(EncodedImages.read(decoder, files, defers=True), is_forced=True)
    runner.engine.prepare(ops.DecodeImage(), images, layout)  # with the first-use check
    with mock.patch.object(
        EncodedImages, "decode_on_host", autospec=True, side_effect=EncodedImages.decode_on_host
    ) as spy:
        pixels = runner.run(ops.DecodeImage(), images, layout)
    return pixels, sorted([*images.pixels, *(row for call in spy.call_args_list for row in call.args[1]["row"])])


def assert_equals_host(runner, decoder, files, layout="NHWC"):
    """Returns the positions of the files that the host decoded."""
    pixels, on_host = on_device(runner, decoder, files, layout)
    expected = np.stack([decoder({"data": file}) for file in files]).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(pixels, in_layout(expected, layout))
    return on_host


def assert_host_verdicts(runner, files, decoder=SMALL):
    """Each file gets the host's pixels or the host's error. Returns how many the device decoded."""
    verdicts = {}
    for file in files:
        try:
            decoder({"data": file})
        except InputError as error:
            verdicts[file] = str(error)
    while True:
        try:
            on_host = assert_equals_host(runner, decoder, files)
            break
        except UnreadableImages as error:
            reasons = error.reasons
        assert reasons == {position: verdicts.get(files[position]) for position in reasons}
        files = [file for position, file in enumerate(files) if position not in reasons]
    assert not verdicts.keys() & set(files)
    return len(files) - len(on_host)
