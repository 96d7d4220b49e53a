"""Which files of a mixed folder or list are the input."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clserve import InputError
from tests.jobs.samples import shard, write
from tests.jobs.sources.records import HOOK, TEXT, opened


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


SHARDS = {f"{number}.tar": shard({"k.jpg": "A", "k.txt": "a"}) for number in "01"}
LABELS = {"labels.csv": b"name,file,text\nn,a.jpg,t\n", "more.csv": b"", "x.jsonl": b"{}"}
IMAGE = {"a.jpg": b"A"}


@pytest.mark.parametrize(
    ("files", "fields", "ids"),
    [
        (IMAGE | LABELS | SHARDS, {}, ["a.jpg"]),
        (IMAGE | LABELS | SHARDS, HOOK | {"keep_columns": "width"}, ["a.jpg"]),
        ({"a.npy": b""} | LABELS | SHARDS, {}, ["a.npy"]),
        ({"t.parquet": parquet(x=[[1]])} | LABELS | SHARDS, {}, [0]),
        ({"_t/0.parquet": b"", "a.parquet": parquet(x=[]), "t.parquet": parquet(x=[[1]])} | SHARDS, {}, [0]),
        ({"0.parquet": parquet(url=["u"], width=[1]), "0_stats.json": b"{}"} | SHARDS, {}, ["0.tar/k", "1.tar/k"]),
        (LABELS | SHARDS, {}, ["0.tar/k", "1.tar/k"]),
        (IMAGE | LABELS | SHARDS, {"keep_columns": "txt"}, ["0.tar/k", "1.tar/k"]),
        (IMAGE | LABELS | SHARDS, {"id_column": "name"}, ["n"]),
        (IMAGE | LABELS, {"keep_columns": "name"}, [0]),
        (IMAGE | LABELS, TEXT, [0]),
    ],
)
def test_labels_and_archives_are_the_input_only_if_nothing_else_fits_the_options(tmp_path, files, fields, ids):
    assert opened(write(tmp_path, files), **fields).ids.to_pylist() == ids


def test_a_list_of_images_without_extensions_may_have_other_files_in_it(tmp_path):
    names = ["labels.csv", "photo", "x.tar.gz"]
    write(tmp_path, dict.fromkeys(names, b"x") | {"list.txt": "\n".join(names).encode()})
    source = opened(tmp_path / "list.txt")
    assert (source.holds, source.ids.to_pylist()) == ("images", names)


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tgz", "a.jsonl.zst", "a.csv.gz"])
def test_compressed_files_are_refused_with_advice(tmp_path, name):
    write(tmp_path, {name: b"x"})
    for given in (tmp_path, tmp_path / name, [tmp_path / name]):
        with pytest.raises(InputError, match=r"is compressed.* decompress it first"):
            opened(given)
