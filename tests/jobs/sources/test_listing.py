"""Which files INPUT stands for."""

import os

import pytest

from clserve import InputError
from clserve.jobs.sources.listing import list_files
from tests.jobs.samples import write

PHOTOS = ["A.JPG", "a b/x.jpeg", "café/x.jpeg", "猫/深い/[1].Png", "_first.webp"]
HIDDEN = [".DS_Store", "._A.JPG", "a b/Thumbs.db", "__MACOSX/café/x.jpeg", ".cache/x.png"]


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "in [1]", dict.fromkeys(PHOTOS + HIDDEN, b"x"))


def names(given):
    return sorted(list_files(given if isinstance(given, tuple) else str(given)).stat_hashes)


def test_a_folder_gives_its_images_at_any_depth_and_no_hidden_files(folder, caplog):
    assert names(folder) == names(f"{folder}/") == names(f"file://{folder}") == sorted(PHOTOS)
    assert not caplog.text


def test_other_files_are_left_out_with_a_warning(folder, caplog):
    write(folder, dict.fromkeys(["labels.npy", "1.HEIC", "2.heic", "README"], b"x"))
    assert names(folder) == sorted(PHOTOS)
    assert all(words in caplog.text for words in ("2 .heic", "1 .npy", "1 without an extension"))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.JPG", ["A.JPG"]),
        ("*/x.jpeg", ["a b/x.jpeg", "café/x.jpeg"]),
        ("**/*.P?g", ["猫/深い/[1].Png"]),
        ("猫/**", ["深い/[1].Png"]),
        ("猫/深い/[1].Png", ["[1].Png"]),
    ],
)
def test_globs(folder, pattern, expected):
    assert names(folder / pattern) == expected


def test_links_are_followed_but_not_round_a_loop(folder, tmp_path):
    (folder / "more").symlink_to(write(tmp_path / "elsewhere", {"y.png": b"x"}))
    (folder / "café" / "up").symlink_to(folder)
    (folder / "broken.png").symlink_to("nowhere")
    assert names(folder) == sorted([*PHOTOS, "more/y.png", "broken.png"])


def test_an_output_among_the_inputs_is_not_input_unless_it_is_named(folder):
    write(folder / "out", dict.fromkeys(["_job.json", "part-1.parquet", "_images/a.png", "_images/b.png"], b"x"))
    assert names(folder) == names(folder / "**") == sorted(PHOTOS)
    assert names(folder / "out") == ["part-1.parquet"]
    assert names(folder / "out/_images") == ["a.png", "b.png"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_list_may_have_a_bom_any_line_ends_blank_lines_quotes_and_repeats(folder, encoding, newline):
    lines = ["café/x.jpeg", "", f'"{folder}/A.JPG"', "  ", "a b/x.jpeg ", "café/x.jpeg", "gone.jpg", ""]
    (folder / "List.TXT").write_bytes(newline.join(lines).encode(encoding))
    stat_hashes = list_files(str(folder / "List.TXT")).stat_hashes
    found = {"café/x.jpeg": True, f"{folder}/A.JPG": True, "a b/x.jpeg": True, "gone.jpg": False}
    assert {name: bool(stat_hash) for name, stat_hash in stat_hashes.items()} == found


def test_a_list_may_be_relative_to_the_working_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    (tmp_path / "list.txt").write_text("A.JPG\n")
    assert (
        list_files(str(tmp_path / "list.txt")).stat_hashes["A.JPG"] == list_files(("A.JPG",)).stat_hashes["A.JPG"] != 0
    )


def test_a_stat_hash_changes_even_if_size_and_time_are_restored(folder):
    before, times = list_files(str(folder)).stat_hashes["A.JPG"], (folder / "A.JPG").stat()
    while (folder / "A.JPG").stat().st_ctime_ns == times.st_ctime_ns:
        (folder / "A.JPG").write_bytes(b"y")
    os.utime(folder / "A.JPG", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert list_files(str(folder)).stat_hashes["A.JPG"] != before


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("nowhere", "does not exist"),
        ("nowhere/*.jpg", "does not exist"),
        ("*.bmp", "matches no file"),
        ("notes", "only other files: 1 .doc"),
        ("notes/a.doc", "is not an image"),
        ("empty.txt", "names no file"),
        ("mixed.txt", "only local paths, or only s3://"),
    ],
)
def test_an_input_without_files_says_why(folder, given, message):
    write(folder, {"notes/a.doc": b"", "empty.txt": b"\n", "mixed.txt": b"A.JPG\ns3://bucket/b.jpg"})
    with pytest.raises(InputError, match=message):
        names(folder / given)
