"""JPEGs of every kind, and ways to damage them."""

import io
import shutil
import subprocess

import numpy as np
from PIL import ExifTags, Image

from tests.support.needs import require


def picture(seed, height, width, grain=12):
    """Smooth colours with hard edges and grain. Without grain, it has flat areas too."""
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    pixels = np.asarray(smooth) + random.normal(0, grain, (height, width, 3))
    pixels[height // 3 : height // 2, width // 4 :] = random.choice([0, 255], 3)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def exif_of(orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def saved(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def from_cjpeg(image, *options, orientation=1):
    require(shutil.which("cjpeg"), "needs cjpeg, from Debian's package libjpeg-turbo-progs")
    file = subprocess.run(["cjpeg", *options], input=saved(image, "PPM"), capture_output=True, check=True).stdout
    exif = exif_of(orientation)
    return file[:2] + b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif + file[2:]


def sound_files():
    """Small ones that differ in every part of a header."""
    return [
        saved(picture(0, 40, 56), quality=90),
        saved(picture(1, 33, 21), subsampling="4:4:4", optimize=True, exif=exif_of(6)),
        saved(picture(2, 48, 50), subsampling="4:2:2", restart_marker_blocks=2),
        saved(picture(3, 30, 41).convert("L"), quality=100, restart_marker_rows=1),
        saved(picture(4, 24, 24), keep_rgb=True, qtables=[[300] + [7] * 63]),
    ]


def mutated(random, file):
    """With one kind of damage, chosen by `random`."""
    data, scan = bytearray(file), file.index(b"\xff\xda")

    def after(*markers):
        return 2 + random.choice([at for at in range(scan + 1) if file[at] == 0xFF and file[at + 1] in markers])

    def in_scan():
        return random.integers(scan + 10, len(data))

    match random.integers(10):
        case 0:  # truncated
            data = data[: random.integers(len(data))] + b"\xff\xd9" * int(random.integers(2))
        case 1:
            for _ in range(random.integers(1, 4)):
                data[in_scan()] ^= 1 << random.integers(8)
        case 2:
            data[random.integers(scan + 14)] = random.choice([0, 1, 0x11, 0x22, 0xFF, random.integers(256)])
        case 3:  # a false size
            data[after(0xC0, 0xC1) + random.choice([3, 4, 4, 5, 6, 6])] ^= 1 << random.integers(5)
        case 4:  # a Huffman table's counts or symbols
            data[after(0xC4) + random.integers(2, 28)] ^= 1 << random.integers(8)
        case 5:  # a quantization table
            start = after(0xDB) + random.integers(3, 60)
            data[start : start + 6] = bytes([random.choice([0, 255])] * 6)
        case 6:  # a marker within the scan
            data[(at := in_scan()) : at] = 0xFF, random.choice([0xD0, 0xD1, 0xD8, 0xD9, 0xC4, 0x01, 0xFF])
        case 7:
            del data[(at := in_scan()) : at + random.integers(1, 40)]
        case 8:
            data[(at := in_scan()) : at] = random.choice([b"\x01", b"\xff\x00", b"\xaa"]) * int(random.integers(1, 600))
        case 9:  # components, their sampling, or the scan's header
            data[after(0xC0, 0xC1, 0xDA) + random.integers(1, 17)] = random.choice([0, 1, 2, 3, 0x12, 0x21, 0x22, 0x41])
    return bytes(data)
