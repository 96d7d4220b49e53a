"""Sizes and offsets, as the libraries that models are trained with choose them."""

import numpy as np
import pytest
from PIL import Image

from clserve import InputError
from clserve.images.decoder import ImageDecoder
from clserve.images.geometry import Geometry
from tests.jobs.samples import COPY, assert_results, chw, encoded, pixels, results, write

SIZES = np.random.default_rng(0).integers(20, 3000, (5000, 2)).tolist()


def decode(data, **fields):
    return ImageDecoder(Geometry(**fields), "bilinear", 10**6)({"data": data})


@pytest.mark.parametrize(
    ("fields", "size", "resized", "corner"),
    [
        ({"resize": 800, "max_side": 1333}, (480, 640), (800, 1066), (0, 0)),
        ({"resize": 800, "max_side": 1333}, (1000, 333), (1333, 444), (0, 0)),
        ({"max_side": 100}, (333, 1000), (33, 100), (0, 0)),
        ({"max_side": 100}, (30, 90), (30, 90), (0, 0)),
        ({"max_side": 100}, (1, 1000), (1, 100), (0, 0)),
        ({"resize": 50, "max_side": 100}, (1000, 1), (100, 1), (0, 0)),
        ({"resize": (100, 200), "max_side": 100}, (7, 7), (50, 100), (0, 0)),
        ({"crop": 10}, (13, 7), (13, 7), (2, -1)),
        ({"crop": 10, "crop_offset": "floor"}, (13, 7), (13, 7), (1, -2)),
        ({"letterbox": 640}, (1080, 810), (640, 480), (0, -80)),
        ({"letterbox": 640}, (333, 500), (426, 640), (-107, 0)),
        ({"letterbox": 640}, (427, 640), (427, 640), (-106, 0)),
    ],
)
def test_sizes_and_corners(fields, size, resized, corner):
    steps = Geometry(**fields).of(*size)
    assert (steps.resized, steps.corner) == (resized, corner)


@pytest.mark.full
def test_sizes_and_crops_equal_those_of_transformers_and_torchvision():
    from torchvision.transforms import functional
    from transformers import image_transforms

    for size in [*SIZES, (800, 1334), (444, 1334)]:
        assert Geometry(800, max_side=1333).of(*size).size == image_transforms.get_size_with_aspect_ratio(
            size, 800, 1333
        )
    for height, width in np.ndindex(9, 9):
        image = pixels(0, height + 6, width + 6)
        floored = image_transforms.center_crop(image, (10, 11), input_data_format="channels_last")
        np.testing.assert_array_equal(decode(encoded(image), crop=(10, 11), crop_offset="floor"), floored)
        rounded = functional.center_crop(Image.fromarray(image), (10, 11))
        np.testing.assert_array_equal(decode(encoded(image), crop=(10, 11)), rounded)


def test_a_letterbox_is_grey_with_the_odd_pixel_last(run, tmp_path, out):
    images = {"wide.png": pixels(0, 7, 10), "tall.png": pixels(1, 20, 8)}
    run(COPY, write(tmp_path / "in", images), letterbox=10)
    tall = np.asarray(Image.fromarray(images["tall.png"]).resize((4, 10), Image.Resampling.BILINEAR))
    expected = {
        "wide.png": np.pad(images["wide.png"], ((1, 2), (0, 0), (0, 0)), constant_values=114),
        "tall.png": np.pad(tall, ((0, 0), (3, 3), (0, 0)), constant_values=114),
    }
    assert_results(results(out), chw(expected))
    with pytest.raises(InputError, match="letterbox was 10, and is 12"):
        run(COPY, tmp_path / "in", letterbox=12)


def test_the_row_gets_the_upright_size():
    exif = Image.Exif()
    exif[0x0112] = 6
    row = {"data": encoded(pixels(0, 8, 10), exif=exif)}
    ImageDecoder(Geometry(crop=4), "bilinear", 10**6)(row)
    assert (row["width"], row["height"]) == (8, 10)


@pytest.mark.parametrize("array", [pixels(0), pixels(0)[..., 0], pixels(0)[..., 0].astype(np.uint16) * 257])
def test_a_pillow_image_gives_the_pixels_of_its_file(array):
    fields = {"resize": 6, "crop": 7}
    np.testing.assert_array_equal(decode(Image.fromarray(array), **fields), decode(encoded(array), **fields))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_large_image_is_copied_whole(channels):
    array = np.random.default_rng(0).integers(0, 256, (1500, 1501, channels), np.uint8)
    decoder = ImageDecoder(Geometry(), "bilinear", 10**7, channels)
    np.testing.assert_array_equal(decoder({"data": Image.fromarray(array.squeeze())}), array, strict=True)
