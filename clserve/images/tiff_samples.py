"""What a TIFF's samples mean, by sections 3 to 6, 16, 18, 19, 21 and 23 of TIFF 6.0."""

import contextlib
import enum
from typing import NamedTuple

import numpy as np
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TiffPage

from clserve.errors import InputError
from clserve.images import to_eight_bits

_GREY = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
_MODES: dict[int, str] = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.PALETTE: "P",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
}
_KINDS: dict[int, str] = {
    SAMPLEFORMAT.UINT: "u",
    SAMPLEFORMAT.VOID: "u",
    SAMPLEFORMAT.INT: "i",
    SAMPLEFORMAT.IEEEFP: "f",
}
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA, 999)  # the last is CorelDRAW's unassociated alpha
_JPEG_YCBCR = {"YCbCrCoefficients": (0.299, 0.587, 0.114), "ReferenceBlackWhite": (0, 255, 128, 255, 128, 255)}


class SampleLayout(NamedTuple):
    photometric: int
    kind: str  # as in NumPy: "u", "i" or "f"
    bits: int
    colours: int  # the samples that make the picture, which come first
    alpha: int | None  # the index of the alpha sample
    associated: bool  # the colours are multiplied by alpha
    eight_bit_palette: bool  # some writers store 8 bits, although the standard says 16

    @property
    def nominal_colours(self) -> int:
        return Image.getmodebands(_MODES[self.photometric])


def sample_layout(page: TiffPage) -> SampleLayout:
    """Raises `InputError` unless the samples make a picture."""
    photometric, kind = _photometric(page), _kind(page)
    colours, samples = Image.getmodebands(_MODES[photometric]), page.samplesperpixel
    meaning = tag_name(PHOTOMETRIC, photometric)
    if samples < colours:
        raise InputError(f"it is tagged {meaning}, but has {samples} samples for each pixel")
    if photometric == PHOTOMETRIC.SEPARATED and (
        page.tags.valueof("InkSet", 1) != 1 or samples - len(page.extrasamples) > 4
    ):
        raise InputError("its inks are not CMYK")
    if kind != "u" and photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB):
        raise InputError(f"{meaning} is supported only with unsigned samples")
    if photometric == PHOTOMETRIC.PALETTE and page.colormap is None:
        raise InputError("it is tagged PALETTE, but has no colour map")

    extras = dict(zip(range(samples - 1, colours - 1, -1), reversed(page.extrasamples), strict=False))
    if photometric == PHOTOMETRIC.RGB and samples == 4 and not extras:
        extras = {3: EXTRASAMPLE.UNASSALPHA}
    alpha = min((index for index, extra in extras.items() if extra in _ALPHA), default=None)
    if photometric in _GREY:  # GDAL tags every multi-band image as grey, except 8-bit RGB
        colours = samples - (alpha is not None)
        if colours not in (1, 3) or alpha not in (None, colours):
            raise InputError(f"it has {samples} bands, and its tags do not say which are colours. Use .npy")
    associated = alpha is not None and extras[alpha] == EXTRASAMPLE.ASSOCALPHA
    eight_bit_palette = page.colormap is not None and bool(page.colormap.max() < 256)
    return SampleLayout(photometric, kind, page.bitspersample, colours, alpha, associated, eight_bit_palette)


def tag_name(names: type[enum.IntEnum], value: int) -> str:
    with contextlib.suppress(ValueError):
        return names(value).name
    return str(value)


def _photometric(page: TiffPage) -> int:
    if "PhotometricInterpretation" not in page.tags and page.photometric == 0 and page.bitspersample != 1:
        return PHOTOMETRIC.RGB if page.samplesperpixel in (3, 4) else PHOTOMETRIC.MINISBLACK  # as libtiff guesses
    if page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW):
        raise InputError("it holds a camera's raw sensor data. Develop it into an RGB image first")
    if page.photometric == PHOTOMETRIC.YCBCR and page.samplesperpixel == 1:
        return PHOTOMETRIC.MINISBLACK
    if page.photometric not in _MODES:
        raise InputError(f"its photometric interpretation, {tag_name(PHOTOMETRIC, page.photometric)}, is not supported")
    return page.photometric


def _kind(page: TiffPage) -> str:
    if not isinstance(page.bitspersample, int) or isinstance(page.sampleformat, tuple):
        raise InputError("its samples differ in depth or type")
    # Writers disagree on the byte order of 24 bits.
    if page.sampleformat not in _KINDS or page.dtype is None or page.bitspersample == 24:
        name = tag_name(SAMPLEFORMAT, page.sampleformat)
        raise InputError(f"its samples, {name} of {page.bitspersample} bits, are not supported")
    return _KINDS[page.sampleformat]


def to_image(samples: np.ndarray, layout: SampleLayout, page: TiffPage) -> Image.Image:
    """`samples` is height by width by samples. The mode is RGBX if RGB has a fourth band that is not alpha."""
    if layout.photometric == PHOTOMETRIC.YCBCR:
        _check_jpeg_ycbcr(page, layout)
    if layout.photometric == PHOTOMETRIC.CIELAB and layout.bits not in (8, 16):
        raise InputError(f"CIELAB is not supported with samples of {layout.bits} bits")
    if layout.photometric == PHOTOMETRIC.PALETTE:
        palette = np.reshape(np.asarray(page.colormap), (3, -1)).T >> (0 if layout.eight_bit_palette else 8)
        colours, mode = palette.astype(np.uint8).take(samples[..., 0], axis=0), "RGB"
    elif layout.photometric == PHOTOMETRIC.CIELAB and layout.bits == 16:
        chroma = np.rint(samples[..., 1:3].astype(np.int16) / 256).clip(-128, 127).astype(np.int8)  # signed
        colours, mode = np.dstack([to_eight_bits(samples[..., 0], 65535), chroma.view(np.uint8)]), "LAB"
    else:
        colours, mode = _scaled(samples[..., : layout.colours], layout), _MODES[layout.photometric]
        if layout.colours != layout.nominal_colours:
            mode = "RGB"
    alpha = None if layout.alpha is None else _scaled(samples[..., layout.alpha], layout)
    if alpha is not None and layout.associated:
        colours = _unassociated(colours, alpha[..., None])
    if layout.photometric == PHOTOMETRIC.MINISWHITE:
        colours = 255 - colours
    if layout.photometric == PHOTOMETRIC.RGB and samples.shape[-1] == 4 and alpha is None:
        colours, mode = np.dstack([colours, _scaled(samples[..., 3], layout)]), "RGBX"
    image = Image.frombytes(mode, (page.imagewidth, page.imagelength), colours.tobytes())
    if alpha is not None:
        image = image.convert("RGB")
        image.putalpha(Image.fromarray(alpha))
    return image


def _scaled(samples: np.ndarray, layout: SampleLayout) -> np.ndarray:
    if layout.kind == "f":
        return to_eight_bits(samples, white=1)
    if layout.kind == "i":  # Pillow writes 16-bit grey in signed 32 bits
        return to_eight_bits(samples, 65535 if (layout.bits, layout.colours) == (32, 1) else 2 ** (layout.bits - 1) - 1)
    if layout.bits == 8 or (layout.bits == 16 and layout.colours > 1):  # the high byte, as Pillow gives for colour
        return np.asarray(samples >> (layout.bits - 8), np.uint8)
    return to_eight_bits(samples, 2**layout.bits - 1)


def _unassociated(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Rounds as Pillow does."""
    divided = np.minimum(colours * np.uint16(255) // np.maximum(alpha, 1), 255)
    return np.where(alpha == 0, 0, divided).astype(np.uint8)


def _check_jpeg_ycbcr(page: TiffPage, layout: SampleLayout) -> None:
    """Pillow's conversion knows only JPEG's YCbCr."""
    if layout.bits != 8:
        raise InputError(f"YCBCR is not supported with samples of {layout.bits} bits")
    for name, expected in _JPEG_YCBCR.items():
        if (rationals := page.tags.valueof(name)) is not None:
            numerators, denominators = np.reshape(rationals, (-1, 2)).T
            if not np.allclose(numerators, denominators * expected, rtol=1e-3):
                raise InputError(f"its {name} differ from JPEG's, which is not supported in this layout")
