"""The device's pixels against Pillow's."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clserve.images.decoder import ImageDecoder
from clserve.images.geometry import Geometry
from tests.kernels.image.decoding import SMALL, assert_equals_host, assert_host_verdicts
from tests.support.guarded import LAYOUTS, THOROUGHNESS, examples, guarded_session
from tests.support.jpegs import exif_of, from_cjpeg, mutated, picture, saved, sound_files

SAMPLINGS = "1x1", "2x1", "1x2", "2x2", "2x2,1x2,1x2", "1x2,1x2,1x2", "1x1,2x2,2x1"
sides = st.integers(1, 20) | st.integers(1, 150)
sizes = st.integers(1, 70) | st.tuples(st.integers(1, 70), st.integers(1, 70))


@pytest.fixture(scope="module", params=["native", "gpu"])
def runner(request):
    return guarded_session(request.param)


@st.composite
def jpegs(draw):
    image = picture(draw(st.integers(0, 99)), draw(sides), draw(sides), draw(st.sampled_from([0, 5, 40])))
    quality, orientation, interval = (
        draw(st.integers(10, 100)),
        draw(st.integers(1, 8)),
        draw(st.sampled_from([0, 1, 5])),
    )
    colours, is_optimised = draw(st.sampled_from(["ycbcr", "ycbcr", "grayscale", "rgb"])), draw(st.booleans())
    if draw(st.booleans()):  # below a quality of 25, its tables have 16 bits
        options = f"-quality {quality} -sample {draw(st.sampled_from(SAMPLINGS))} -restart {interval}B"
        options += " -optimize" * is_optimised + f" -{colours}" * (colours != "ycbcr")
        return from_cjpeg(image, *options.split(), orientation=orientation)
    options = {"keep_rgb": True} if colours == "rgb" else {"subsampling": draw(st.integers(0, 2))}
    options |= {"quality": quality, "optimize": is_optimised, "restart_marker_blocks": interval}
    return saved(image.convert("L" if colours == "grayscale" else "RGB"), exif=exif_of(orientation), **options)


geometries = (
    st.tuples(st.none() | sizes, sizes, st.sampled_from(["round", "floor"])).map(lambda fields: Geometry(*fields))
    | st.tuples(sides, sides).map(Geometry)
    | st.integers(1, 70).map(lambda side: Geometry(letterbox=side))
)
methods, channels = st.sampled_from(["bilinear", "bicubic", "nearest"]), st.sampled_from([3, 3, 1])
decoders = st.builds(ImageDecoder, geometries, methods, st.just(1 << 24), channels)


@examples(60)
@given(st.lists(jpegs(), min_size=1, max_size=6), decoders, st.sampled_from(LAYOUTS))
def test_any_mix_of_jpegs_has_pillows_pixels(runner, files, decoder, layout):
    rows = [{"data": file} for file in files]
    for row in rows:
        decoder(row)
    for position in assert_equals_host(runner, decoder, files, layout):
        assert rows[position]["height"] > 100 * rows[position]["width"]


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_pixel_of_the_smallest_sizes(runner, sampling):
    sizes = itertools.product([1, 2, 3, 16, 17], [1, 2, 3, 4, 5, 6, 17])
    files = [from_cjpeg(picture(0, *size, grain=60), "-sample", sampling) for size in sizes]
    assert not assert_equals_host(runner, SMALL._replace(geometry=Geometry(crop=17)), files)


def test_real_photos_whole_and_resized(runner):
    files = [path.read_bytes() for path in sorted(Path(skimage.data.data_dir).glob("*.jpg"))]
    assert len(files) >= 3
    for geometry in (Geometry(crop=1420), Geometry(256, 224)):
        assert not assert_equals_host(runner, ImageDecoder(geometry, "bicubic", 1 << 24), files)


def test_scans_that_are_slow_to_fall_into_step(runner):
    flat = Image.new("RGB", (2000, 1200), "white")
    stripes = Image.fromarray(np.tile(np.asarray(picture(0, 16, 16, 60)), (30, 30, 1)))
    files = [saved(image, quality=100, optimize=each) for image in (flat, stripes) for each in (False, True)]
    assert not assert_equals_host(runner, SMALL._replace(max_pixels=1 << 24), files)


@pytest.mark.full
def test_fifty_megapixels_beside_one(runner):
    files = [saved(picture(0, 1, 1)), saved(picture(1, 768, 1024).resize((8192, 6144)), exif=exif_of(8))]
    assert not assert_equals_host(runner, ImageDecoder(Geometry(256, 224), "bilinear", 10**8), files)


def test_what_follows_the_image_is_ignored(runner):
    first, second, *_ = sound_files()
    assert not assert_equals_host(runner, SMALL, [first + second, first + b"\0\xff" * 3000, second + b"\xff\xd9"])


def test_other_files_share_the_batch(runner):
    image = picture(0, 40, 50)
    others = [saved(image, "PNG"), saved(image, progressive=True), saved(image.convert("CMYK")), saved(image, "WEBP")]
    others += [from_cjpeg(image, "-sample", "4x1"), from_cjpeg(image, "-arithmetic"), saved(picture(0, 303, 3))]
    files = [file for other in others for file in (other, saved(image))]
    for layout in LAYOUTS:
        assert assert_equals_host(runner, SMALL, files, layout) == list(range(0, len(files), 2))


def test_a_batch_is_split_to_fit_the_memory(runner, monkeypatch):
    monkeypatch.setattr("clserve.runtime.decoding.decoder.memory_for", lambda _: 200_000)
    files = [*sound_files() * 3, saved(picture(0, 300, 300)), *sound_files()]
    assert assert_equals_host(runner, SMALL, files) == [15]


@pytest.mark.parametrize("seed", range(3 * THOROUGHNESS))
def test_a_damaged_file_has_the_hosts_pixels_or_its_error(runner, seed):
    random, sound = np.random.default_rng(seed), sound_files()
    files = [mutated(random, file) for file in sound * 40]
    assert len(sound) + 20 < assert_host_verdicts(runner, files + sound) < len(files)
