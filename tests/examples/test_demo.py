import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from examples.demo_parts.photos import HEIGHT, WIDTH, read_folder, sample_photos
from tests.support.photos import photo

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"
STRAYS = ["cut-short.jpg", "empty.png", "notes.txt"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One photo in many forms, among the other things that collect in a folder."""
    folder = tmp_path_factory.mktemp("my photos")
    cat = Image.fromarray(photo("chelsea"))
    cat.save(folder / "plain.png")
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    cat.transpose(Image.Transpose.ROTATE_90).save(folder / "sideways.JPG", exif=sideways)
    cat.convert("CMYK").save(folder / "cmyk.jpg")
    cat.convert("P", dither=Image.Dither.NONE, palette=Image.Palette.ADAPTIVE).save(folder / "palette.gif")
    cat.resize((2255, 1500)).save(folder / "large.jpg")
    cat.convert("L").save(folder / "grey.png")
    Image.fromarray(np.asarray(cat.convert("L")).astype(np.uint16) * 257).save(folder / "deep.png")
    Image.new("RGBA", (1, 1)).save(folder / "clear.png")
    (folder / "trip").mkdir()
    cat.save(folder / "trip" / "猫.webp")
    cat.save(folder / f"a{'-long' * 30}-name.bmp")

    (folder / "cut-short.jpg").write_bytes((folder / "large.jpg").read_bytes()[:5000])
    (folder / "empty.png").touch()
    (folder / "notes.txt").write_text("Not a photo.")
    (folder / ".DS_Store").touch()
    (folder / "dangling.png").symlink_to("nowhere")
    return folder


def run_demo(*arguments, cwd):
    environment = os.environ | {"RAY_ADDRESS": "local"}
    command = [sys.executable, DEMO, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)


def test_every_form_of_a_photo_is_read_upright_and_in_its_own_colours(folder):
    photos, skipped = read_folder(folder, limit=100)
    pixels = {photo.name: photo.pixels.astype(float) for photo in photos}
    assert skipped == STRAYS
    for name in ("sideways.JPG", "cmyk.jpg", "palette.gif", "large.jpg", "trip/猫.webp"):
        assert np.abs(pixels[name] - pixels["plain.png"]).mean() < 4, name  # what lossy formats cost, of 255
    assert np.corrcoef(pixels["deep.png"].ravel(), pixels["grey.png"].ravel())[0, 1] > 0.999
    assert (pixels["clear.png"] == 255).all()


def test_photos_have_one_shape_and_stop_at_the_limit(folder):
    photos, _ = read_folder(folder, limit=3)
    assert len(photos) == 3
    assert {(p.pixels.shape, p.pixels.dtype.name) for p in photos + sample_photos()} == {((HEIGHT, WIDTH, 3), "uint8")}


@pytest.mark.full
def test_the_demo_reports_on_a_folder_and_draws_it(folder, tmp_path):
    done = run_demo(folder, "--batches=3", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    report = dict(line.split(maxsplit=1) for line in done.stdout.splitlines())
    assert report["Photos"].startswith("10 from")
    assert report["Skipped"].startswith(", ".join(STRAYS))
    assert report["Layers"] == "Pad > ConvBN > MaxPool > Deconv"
    assert re.search(r"\((CPU|GPU)\)", report["Device"])
    assert "photos/s" in report["Throughput"]
    assert " ms " in report["Latency"]
    assert 0 < float(report["Error"].split()[0]) < 1e-5
    assert "3/3" in done.stderr, "the progress bar must have reached its end"

    with Image.open(tmp_path / "demo-output" / "contact-sheet.png") as sheet:
        below_the_headings = np.asarray(sheet)[200:]
    for column in np.array_split(below_the_headings, 5, axis=1):
        assert len(np.unique(column.reshape(-1, 3) @ [1 << 16, 1 << 8, 1])) > 1000, "each layer must show a picture"


@pytest.mark.parametrize(("name", "complaint"), [("missing", "is not a folder"), (".", "holds no readable photo")])
def test_a_folder_without_photos_is_explained(tmp_path, name, complaint):
    done = run_demo(name, cwd=tmp_path)
    assert done.returncode == 1
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr
