"""Images as users bring them, and preprocessing as torchvision does it."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from clserve import InputError
from clserve.jobs.decoding import ArrayDecoder, ImageDecoder
from tests.jobs.samples import encoded, pixels

PIXELS = pixels(0, 12, 16)
GREY = PIXELS[..., 0]
FLAT = np.full((16, 16, 3), (200, 100, 50), np.uint8)


def decode(content, resize=None, crop=None, max_pixels=10**6, interpolation="bilinear", channels=3):
    return ImageDecoder(resize, crop, interpolation, max_pixels, channels)(content)


def rgb(grey):
    return np.stack([grey] * 3, axis=-1)


def palette():
    image = Image.fromarray(GREY % 16).convert("P")
    image.putpalette(PIXELS[0].tobytes())
    return image


CASES = {
    **{kind: (encoded(PIXELS, kind, lossless=True), PIXELS) for kind in ("PNG", "WEBP", "TIFF", "BMP", "PPM")},
    "GIF": (encoded(palette(), "GIF"), PIXELS[0][GREY % 16]),
    "animated": (encoded(palette(), "GIF", save_all=True, append_images=[palette().rotate(180)]), PIXELS[0][GREY % 16]),
    "grey": (encoded(GREY), rgb(GREY)),
    "black and white": (encoded(GREY > 127), rgb((GREY > 127) * 255)),
    "palette": (encoded(palette(), transparency=bytes(range(16))), PIXELS[0][GREY % 16]),
    "alpha": (encoded(np.dstack([PIXELS, GREY])), PIXELS),
    "grey with alpha": (encoded(PIXELS[..., :2].copy()), rgb(GREY)),
    "CMYK": (encoded(Image.fromarray(PIXELS).convert("CMYK"), "TIFF"), PIXELS),
    **{f"16-bit {kind}": (encoded(GREY.astype(np.uint16) * 257, kind), rgb(GREY)) for kind in ("PNG", "TIFF", "PPM")},
    "16-bit big-endian": (encoded((GREY.astype(np.uint16) * 257 - (GREY > 0)).astype(">u2"), "TIFF"), rgb(GREY)),
    "float": (encoded(GREY / np.float32(255), "TIFF"), rgb(GREY)),
}


@pytest.mark.parametrize("case", CASES)
def test_every_form_of_image_gives_its_rgb_pixels(case):
    content, expected = CASES[case]
    found = decode(content)
    assert found.dtype == np.uint8
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"exif": b"Exif\0\0not tags"}])
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpegs_keep_their_colours(mode, options):
    found = decode(encoded(Image.fromarray(FLAT).convert(mode), "JPEG", quality=100, **options))
    np.testing.assert_allclose(found, FLAT, atol=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(kind, orientation):
    upright = Image.fromarray(decode(encoded(PIXELS, kind)))
    upright.getexif()[0x0112] = orientation
    content = encoded(PIXELS, kind, exif=upright.getexif())
    np.testing.assert_array_equal(decode(content), ImageOps.exif_transpose(upright))


# The sizes and corners are those that torchvision's Resize and CenterCrop choose.
@pytest.mark.parametrize(
    ("size", "resize", "resized", "crop", "corner"),
    [
        ((375, 500), 256, (256, 341), 224, (16, 58)),
        ((500, 333), 256, (384, 256), 224, (80, 16)),
        ((100, 134), 256, (256, 343), 224, (16, 60)),
        ((30, 20), (15, 41), (15, 41), (10, 30), (2, 6)),
    ],
)
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_resize_and_crop(size, resize, resized, crop, corner, interpolation):
    image = pixels(1, *size)
    whole = np.asarray(Image.fromarray(image).resize(resized[::-1], Image.Resampling[interpolation.upper()]))
    (top, left), (height, width) = corner, np.broadcast_to(crop, 2)
    np.testing.assert_array_equal(decode(encoded(image), resize, interpolation=interpolation), whole)
    found = decode(encoded(image), resize, crop, interpolation=interpolation)
    np.testing.assert_array_equal(found, whole[top : top + height, left : left + width])


def test_a_crop_larger_than_the_image_pads_it_with_the_odd_cell_last():
    np.testing.assert_array_equal(decode(encoded(PIXELS), crop=15), np.pad(PIXELS[:, :15], ((1, 2), (0, 0), (0, 0))))


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)) + chunk(b"IDAT")
    )


@pytest.mark.parametrize("side", [1001, 60000])
def test_an_image_past_the_limit_is_refused_before_it_is_decoded(side, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(InputError, match="--max-pixels 1000000"):
        decode(png_header(side, side))
    assert limit == Image.MAX_IMAGE_PIXELS


def test_the_limit_holds_for_the_resized_image_too():
    assert decode(encoded(PIXELS), max_pixels=12 * 16).shape == (12, 16, 3)
    with pytest.raises(InputError, match="resized to 256x256000"):
        decode(encoded(pixels(0, 1, 1000)), resize=256)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not an image"),
        (encoded(pixels(0, 64, 64), "JPEG")[:-900], "truncated"),
        (encoded(pixels(0, 64, 64))[:-900], "truncated"),
        (encoded(GREY.astype(np.float32), "TIFF"), "outside 0 to 1"),
    ],
    ids=["empty", "a page", "PostScript", "half a JPEG", "half a PNG", "floats of another scale"],
)
def test_what_is_not_a_whole_image_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        decode(content)


@pytest.mark.parametrize("stored", [(3, 2, 2), (1, 3, 2, 2), (12,)])
def test_an_array_may_be_a_batch_of_one_or_flat(stored):
    row = ArrayDecoder({"x": (3, 2, 2)}, False)(np.arange(12, dtype=">f8").reshape(stored))
    assert row.dtype == np.float32
    np.testing.assert_array_equal(row, np.arange(12).reshape(3, 2, 2))
