"""What a table's columns give: text, images by path, a hook's fields and kept values."""

import datetime
import json
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clserve import InputError
from clserve.jobs.sources.source import checksum
from tests.jobs.samples import COPY, assert_results, chw, encoded, failures, photos, pixels, results, write
from tests.jobs.sources.records import HOOK, TEXT, kept, next_change_time, opened, read, records

BERT = ("input_ids", "attention_mask")


def save(file, **columns):
    file.parent.mkdir(exist_ok=True)
    table = pa.table(columns)
    if file.suffix == ".parquet":
        pq.write_table(table, file, row_group_size=3)
    elif file.suffix == ".csv":
        table.to_pandas().to_csv(file, index=False)
    else:
        file.write_text("".join(f"{json.dumps(row)}\n" for row in table.to_pylist()))
    return file


@pytest.fixture(params=["parquet", "csv", "jsonl"])
def file(request, tmp_path):
    return tmp_path / f"in/t.{request.param}"


@pytest.fixture
def parquet(tmp_path):
    return tmp_path / "t.parquet"


def test_with_a_tokenizer_strings_are_text_and_an_empty_one_fails_alone(file):
    source = opened(save(file, url=list("abcde"), Text=["one", "", None, " \n", "猫"]), BERT, **TEXT)
    assert (source.holds, source.kept_schema) == ("text", None)
    assert list(map(str, read(source))) == ["one", *["the column 'text' is empty"] * 3, "猫"]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("text", ["one", 2], "'text' of .* mixes types"),
        ("text", [None, None], "'text' of .* is null, and not strings"),
        ("Text", [["one"], ["two"]], "'text' of .* is list<item: string>, and not strings"),
        ("body", ["one", 2], "name the column"),
    ],
)
def test_no_other_column_is_taken_for_text_that_cannot_be_read(tmp_path, name, values, message):
    (file := tmp_path / "t.jsonl").write_text("".join(f"{json.dumps({'url': 'a', name: each})}\n" for each in values))
    with pytest.raises(InputError, match=message):
        opened(file, BERT, **TEXT)
    assert read(opened(file, BERT, input_column="url", **TEXT)) == ["a", "a"]


def test_a_kept_column_that_parquet_cannot_hold_is_refused_before_the_job(tmp_path):
    (file := tmp_path / "t.jsonl").write_text('{"text": "a", "meta": {}}\n')
    with pytest.raises(InputError, match="'meta' cannot be kept, since Parquet cannot hold an object without keys"):
        opened(file, BERT, keep_columns="meta", **TEXT)
    file.write_text(file.read_text() + '{"text": "b", "meta": {"n": 1}}\n')
    assert kept(opened(file, BERT, keep_columns="meta", **TEXT)) == [{"meta": {"n": None}}, {"meta": {"n": 1}}]


def test_a_model_of_text_on_images_asks_for_text(tmp_path):
    with pytest.raises(InputError, match="Give it a table or shards of text"):
        opened(write(tmp_path, photos(1)), BERT, **TEXT)


def test_two_columns_are_a_pair_in_the_order_given(file):
    source = opened(save(file, a=["x"], q=["y"]), BERT, input_column="Q,a", **TEXT)
    assert read(source) == [{"data": "y", "pair": "x"}]


def test_token_ids_stay_arrays_beside_text(parquet):
    source = opened(save(parquet, text=["a"], attention_mask=[[1]], input_ids=[[7]]), BERT, **TEXT)
    assert (source.holds, read(source)) == ("arrays", [{"input_ids": [7], "attention_mask": [1]}])


@pytest.mark.parametrize(
    ("inputs", "fields", "message"),
    [
        ("x", {"input_column": "a"}, "not the paths of images, such as 'Good value.'. For text, give --tokenizer"),
        (BERT, {"input_column": "a"}, "For text, give --tokenizer"),
        (BERT, {"input_column": "a,url"}, "For text, give --tokenizer"),
        (BERT, TEXT, "name the column to run the model on"),
        (BERT, TEXT | {"input_column": "a,a,a"}, "or two for a pair"),
        (BERT, TEXT | {"input_column": "Nn"}, r"2 columns that 'Nn' could mean: \['nn', 'NN'\]"),
        (BERT, TEXT | {"input_column": "a", "keep_columns": "urls"}, "no column 'urls'. Did you mean 'url'"),
        ("x", {"input_column": "url"}, "'https://example.com/a.jpg': expected a local path or s3://"),
        ("x", {"input_column": "nn"}, "names no file that exists. The first would be .*/in/a.jpg"),
    ],
)
def test_a_wrong_choice_of_columns_says_why(file, inputs, fields, message):
    save(file, a=["Good value."], url=["https://example.com/a.jpg"], nn=["a.jpg"], NN=["b"])
    with pytest.raises(InputError, match=message):
        opened(file, inputs, **fields)


def test_paths_start_at_each_tables_folder_and_a_missing_file_fails_alone(run, file, tmp_path, out):
    images = photos(3)
    write(tmp_path, {"in/a/0.png": images["0000.png"], "in/b/0.png": images["0001.png"], "far": images["0002.png"]})
    save(file, file_name=["a/0.png", "gone.png", "", "ftp://host/x.png"], name=["0000.png", "gone", "none", "url"])
    save(other := file.parent / "b" / file.name, Name=["0001.png", "0002.png"], File_Name=["0.png", f"{tmp_path}/far"])
    run(COPY, [file, other], id_column="name")
    assert_results(results(out), chw(images))
    reasons = {"gone": "'gone.png' cannot be read: No such file", "none": "is empty", "url": "starts with ftp://"}
    assert {name: reasons[name] in error for name, error in failures(out).items()} == dict.fromkeys(reasons, True)


@pytest.mark.parametrize("as_struct", [False, True])
def test_a_changed_image_behind_an_unchanged_table_is_noticed(run, parquet, tmp_path, out, as_struct, caplog):
    images = photos(5)
    write(tmp_path, images)
    structs = [{"bytes": encoded(images[name]) if name < "0004" else None, "path": name} for name in images]
    run(COPY, save(parquet, image=structs if as_struct else list(images)))
    next_change_time(last := tmp_path / "0004.png")
    last.touch()
    assert run(COPY, parquet).already_done == 5
    last.unlink()
    assert run(COPY, parquet).already_done == 5
    assert "Keeping the results of 1 input that" in caplog.text
    write(tmp_path, {"0004.png": pixels(9)})
    with pytest.raises(InputError, match=r"1 of the inputs changed .* such as 4"):
        run(COPY, parquet)
    assert run(COPY, parquet, redo_changed=True).done == 1
    assert_results(results(out), chw(dict(enumerate([*list(images.values())[:4], pixels(9)]))))


def test_resuming_does_added_rows_and_notices_changed_ones_whatever_the_headers_letter_case(run, file, out):
    def number(row):
        return np.full((1, 1, 1), int(row["n"]) * int(row.get("SIGN")), np.float32)

    def run_over(values):
        if file.exists():
            next_change_time(file)
        return run(COPY, save(file, N=values, Sign=["-1"] * len(values)), preprocess=number)

    assert run_over(["1", "2"]).done == 2
    assert run_over(["1", "2", "3"]).done == 1
    with pytest.raises(InputError, match=r"1 of the inputs changed .* such as 1"):
        run_over(["1", "7", "3"])
    assert results(out) == {0: [[[-1]]], 1: [[[-2]]], 2: [[[-3]]]}


def test_a_hook_gets_plain_values_and_arrays_that_it_may_write_to(parquet):
    day, image = datetime.date(2020, 1, 2), {"bytes": b"x", "path": None}
    save(parquet, n=[1, None], x=[[[1.5]], [[1.0], []]], tags=[["a"], None], day=[day] * 2, image=[image] * 2)
    source = opened(parquet, BERT, **HOOK)
    first, second = read(source)
    assert source.holds == "rows"
    assert first == {"n": 1, "x": [[1.5]], "tags": ["a"], "day": day, "image": image}
    assert (type(first["n"]), first["x"].shape, first["x"].flags.writeable) == (int, (1, 1), True)
    assert second == {"n": None, "x": [[1.0], []], "tags": None, "day": day, "image": image}
    assert read(opened(parquet, input_column="N", **HOOK)) == [{"N": 1}, {"N": None}]


def test_kept_columns_have_a_type_that_holds_every_files(tmp_path):
    when = pa.array([1], pa.timestamp("ns", "UTC"))
    save(tmp_path / "a.parquet", text=["a"], n=pa.array([1], pa.int8()), Note=[None], when=when, width=[3])
    save(tmp_path / "b.parquet", text=["b"], n=[300], note=["x"], when=when, width=["wide"])
    source = opened(tmp_path, keep_columns="when,height,note,n", **TEXT)
    assert source.kept_schema == pa.schema({"when": when.type, "note": pa.string(), "n": pa.int64()})
    assert all(record.kept.schema == source.kept_schema for record in records(source))
    assert [(row["note"], row["n"]) for row in kept(source)] == [(None, 1), ("x", 300)]
    with pytest.raises(InputError, match="'width' cannot be kept, since it is int64 and string"):
        opened(tmp_path, keep_columns="width", **TEXT)


def test_files_have_only_their_size_to_keep(tmp_path):
    assert opened(write(tmp_path, photos(1)), keep_columns="width,height").kept_schema is None
    with pytest.raises(InputError, match="no column 'url'"):
        opened(tmp_path, keep_columns="url")


@pytest.mark.parametrize("fields", [HOOK, TEXT | {"input_column": "a,b", "keep_columns": "n,x,when"}])
def test_a_checksum_tells_every_difference_between_rows(parquet, fields):
    base = {"a": "ab", "b": "c", "n": 1, "x": [1.0], "when": datetime.datetime(2020, 1, 1)}
    changes = [{"a": "a", "b": "bc"}, {"b": "d"}, {"n": 2}, {"n": None}, {"x": [2.0]}, {"x": None}, {"when": None}]
    pq.write_table(pa.Table.from_pylist([base | change for change in [{}, *changes, {}]]), parquet)
    *checksums, again = map(checksum, records(opened(parquet, **fields)))
    assert (len(set(checksums)), again) == (1 + len(changes), checksums[0])


def test_checksums_of_images_and_arrays_are_those_that_outputs_hold(parquet):
    save(parquet, image=[b"abc"], x=[[1.0]])
    assert checksum(*records(opened(parquet, input_column="image"))) == zlib.crc32(b"abc")
    assert checksum(*records(opened(parquet))) == zlib.crc32(b"<f8(1,)" + np.ones(1).tobytes())
