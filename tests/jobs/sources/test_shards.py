"""WebDataset shards: their samples, their faults, how often they are read, and resuming."""

import gzip
import io
import subprocess
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from clserve import InputError
from clserve.jobs.sources.shards import headers, spool
from clserve.jobs.storage import LocalPath
from tests.jobs.samples import COPY, assert_results, chw, encoded, failures, pixels, results, shard, write
from tests.jobs.sources.records import HOOK, TEXT, kept, next_change_time, opened, read

PETS = {
    "cat7.jpg": "A",
    "cat7.txt": "a cat",
    "cat7.cls": "007",
    "dog.json": '{"a": 1}',
    "dog.PNG": "B",
    "dog.txt": "犬",
}


@pytest.fixture
def source(tmp_path):
    def source(members, **fields):
        content = members if isinstance(members, bytes) else shard(members)
        return opened(write(tmp_path / "in", {"00001.tar": content}), **fields)

    return source


def by_id(source):
    values = [str(each) if isinstance(each, Exception) else each for each in read(source)]
    return dict(zip([name.removeprefix("00001.tar/") for name in source.ids.to_pylist()], values, strict=True))


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_sample_has_an_image_and_text_columns(source, form):
    pets = source(shard(PETS, format=form), keep_columns="CLS,json")
    assert (pets.ids.to_pylist(), read(pets)) == (["00001.tar/cat7", "00001.tar/dog"], [b"A", b"B"])
    assert kept(pets) == [{"CLS": "007", "json": None}, {"CLS": None, "json": '{"a": 1}'}]


def test_a_tokenizer_gets_the_text_and_a_hook_every_column(source):
    assert by_id(source(PETS | {"x.txt": " \n"}, **TEXT)) == {
        "cat7": "a cat",
        "dog": "犬",
        "x": "its .txt member is empty",
    }
    assert by_id(source(PETS, **HOOK))["cat7"] == {"data": b"A", "txt": "a cat", "json": None, "cls": "007"}
    without_images = source({"a.txt": "one", "b.json": "2"}, **HOOK)
    assert (without_images.holds, [row["txt"] or row["json"] for row in read(without_images)]) == ("rows", ["one", "2"])


def test_a_folder_that_tar_packed_gives_its_samples_in_any_order(source, tmp_path):
    long = "猫" * 60
    files = [
        "b.txt",
        "v1.0/a.jpg",
        f"{long}.jpg",
        "b.seg.png",
        "b.jpg",
        "v1.0/a.txt",
        "._b.jpg",
        ".DS_Store",
        "LICENSE",
    ]
    folder = write(tmp_path / "loose", {name: name.encode() for name in files})
    names = ["./v1.0", *(f"./{name}" for name in files)]
    packed = source(subprocess.check_output(["tar", "-c", "--no-recursion", *names], cwd=folder), keep_columns="txt")
    assert by_id(packed) == {key: f"{key}.jpg".encode() for key in ("v1.0/a", long, "b")}
    assert kept(packed) == [{"txt": "v1.0/a.txt"}, {"txt": None}, {"txt": "b.txt"}]


def test_a_faulty_sample_fails_alone(source, monkeypatch):
    monkeypatch.setattr(headers, "MAX_MEMBER_BYTES", 10)
    (link := tarfile.TarInfo("link.jpg")).type, link.linkname = tarfile.SYMTYPE, "good.jpg"
    members = [("twice.jpg", "1"), ("large.jpg", "x" * 11), ("good.jpg", "x" * 10), ("good.npy", "x" * 11)]
    members += [("lone.txt", "a"), ("twice.jpg", "2"), ("latin.jpg", "1"), ("latin.txt", b"\xe9")]
    assert by_id(source(link.tobuf() + shard(members), keep_columns="txt")) == {
        "link": "its image is a link or a sparse file. Pack the shard with tar --dereference --hard-dereference",
        "twice": "the shard has more than one image with this key, which is a member's name up to its first dot",
        "large": "its image is larger than the limit of 256 MB",
        "good": b"x" * 10,
        "lone": "the sample has no image",
        "latin": "its .txt member is not UTF-8 text",
    }


WHOLE = shard({"a.jpg": "A", "b.jpg": "B", "c.jpg": "C"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[:1600], "is truncated, in or after the member 'b.jpg'"),
        (WHOLE[:2048], "is truncated"),
        (WHOLE[:1024] + b"x" + WHOLE[1025:], "is damaged, or joined to another, after the member 'a.jpg'"),
        (WHOLE + WHOLE, "joined to another"),
        (gzip.compress(WHOLE), "is compressed"),
        (b"<html>Not found</html>", "is not a tar file"),
        (b"", "is not a tar file"),
        (shard({"x" * (2 << 20): ""}), "a header has 2,097,"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shard_that_is_not_whole_is_refused_by_name(source, content, message):
    with pytest.raises(InputError, match=rf"00001\.tar: it .*{message}"):
        source(content)


@pytest.mark.parametrize(
    ("members", "fields", "message"),
    [
        ({"a.txt": "a"}, {}, "no sample .* has an image. For their text, give --tokenizer"),
        ({"a.jpg": "a"}, TEXT, r"no sample .* has a \.txt member"),
        (PETS, {"keep_columns": "caption"}, "a shard has no column 'caption'"),
        (PETS, {"id_column": "txt"}, "has the id SHARD/KEY"),
    ],
)
def test_options_that_do_not_fit_are_refused(source, members, fields, message):
    with pytest.raises(InputError, match=message):
        source(members, **fields)


def test_a_shard_that_is_rewritten_while_the_job_runs_gives_no_wrong_sample(source, tmp_path):
    pets = source(PETS)
    next_change_time(file := tmp_path / "in/00001.tar")
    file.write_bytes(shard(PETS | {"cat7.jpg": "Z"}))
    assert ["changed or went away" in str(each) for each in read(pets)] == [True, True]


IMAGES = {f"{number // 8}.tar/{number}": pixels(number) for number in range(24)}


def save_shards(folder, images=IMAGES, padding=b""):
    for name in {key.partition("/")[0] for key in images}:
        own = {key.partition("/")[2]: image for key, image in images.items() if key.startswith(name)}
        members = [[(f"{key}.png", encoded(image) + padding), (f"{key}.cls", key)] for key, image in own.items()]
        write(folder, {name: shard([member for sample in members for member in sample])})
    return folder


@pytest.fixture
def bytes_read(monkeypatch):
    """By each shard's name."""
    counts, real = Counter(), LocalPath.open

    class CountingFile(io.FileIO):
        def read(self, size=-1):
            counts[Path(self.name).name] += len(content := super().read(size))
            return content

    monkeypatch.setattr(
        LocalPath,
        "open",
        lambda path: (CountingFile if path.name.endswith(".tar") else real)(
            path.path if path.name.endswith(".tar") else path
        ),
    )
    monkeypatch.setattr(LocalPath, "fingerprint", lambda _: None)  # a fixed 256 KB, which is much of so small a shard
    return counts


@pytest.mark.parametrize("spooled", [None, 0, 2, 3], ids=["local", "none spooled", "some spooled", "all spooled"])
def test_each_shard_is_read_about_once_and_not_at_all_once_it_is_done(
    run, tmp_path, out, bytes_read, monkeypatch, spooled
):
    folder = save_shards(tmp_path / "in", padding=bytes(100_000))
    size = (folder / "0.tar").stat().st_size
    if spooled is not None:
        monkeypatch.setattr("clserve.jobs.sources.shards.source.LocalPath", type(None))
        monkeypatch.setattr(spool, "MAX_BYTES", spooled * size)
    run(COPY, folder, keep_columns="cls", batch_size=5)
    assert_results(results(out), chw(IMAGES))
    assert results(out, "cls") == {key: key.partition("/")[2] for key in IMAGES}
    assert max(bytes_read.values()) < 1.25 * size  # with the sample that planning tries
    bytes_read.clear()
    assert run(COPY, folder, keep_columns="cls").already_done == len(IMAGES)
    assert bytes_read.total() < 110_000


def test_a_limit_reads_only_the_shards_that_it_needs_and_a_later_run_does_the_rest(
    run, tmp_path, out, bytes_read, caplog
):
    folder = save_shards(tmp_path / "in")
    assert (run(COPY, folder, limit=9).done, set(bytes_read)) == (9, {"0.tar", "1.tar"})
    assert set(results(out)) == set(list(IMAGES)[:9])
    assert run(COPY, folder).done == 15
    assert run(COPY, folder, limit=2).done == 0
    (out / "_shards").unlink()
    assert run(COPY, folder, limit=2).done == 0
    assert "no longer there" not in caplog.text
    assert_results(results(out), chw(IMAGES))


def test_resuming_does_new_and_failed_samples_and_notices_changed_ones(run, tmp_path, out):
    folder = save_shards(tmp_path / "in")
    write(folder, {"3.tar": shard({"24.png": "junk"})})
    assert (run(COPY, folder).done, list(failures(out))) == (24, ["3.tar/24"])
    images = {"0.tar/new": pixels(98), "3.tar/24": pixels(24)} | IMAGES  # every offset in 0.tar moves
    summary = run(COPY, save_shards(folder, images))
    assert (summary.done, summary.already_done, failures(out)) == (2, 24, {})
    next_change_time(folder / "1.tar")
    images["1.tar/9"] = pixels(99)
    with pytest.raises(InputError, match=r"1 of the inputs changed .* '1\.tar/9'"):
        run(COPY, save_shards(folder, images))
    assert run(COPY, folder, redo_changed=True).done == 1
    assert_results(results(out), chw(images))


def test_a_damaged_index_is_made_again(run, tmp_path, out):
    folder = save_shards(tmp_path / "in")
    run(COPY, folder)
    (damaged := np.fromfile(out / "_shards", np.uint8))[-40] ^= 1
    index = (out / "_shards").read_bytes()
    damaged.tofile(out / "_shards")
    assert (run(COPY, folder).already_done, (out / "_shards").read_bytes()) == (len(IMAGES), index)
