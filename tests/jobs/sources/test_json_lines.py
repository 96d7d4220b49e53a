"""JSON Lines: the types of its columns, and the lines that are refused."""

import pyarrow as pa
import pytest

from clserve import InputError
from clserve.jobs.sources.tables import lines
from tests.jobs.sources.records import HOOK, TEXT, kept, opened, read


@pytest.fixture(params=[1, 1 << 20], ids=["short blocks", "one block"])
def table(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK_BYTES", request.param)

    def table(content, **fields):
        (tmp_path / "t.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
        return opened(tmp_path / "t.jsonl", **fields or TEXT)

    return table


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_bom_line_ends_empty_lines_and_spaces_change_nothing(table, encoding, end):
    source = table(
        '\r\n{"Text": "a\u2028b"}\r\n \r\n  {"n": 1, "Text": "\\ud83d\\ude00\\n"} '.replace("\r\n", end).encode(
            encoding
        )
    )
    assert (source.ids.to_pylist(), read(source)) == ([0, 1], ["a\u2028b", "😀\n"])


def test_a_column_has_one_type_that_holds_all_its_values(table):
    first = '{"text": "a", "n": 1, "x": 1, "day": "2020-01-02", "tags": [], "meta": {"at": "2020-01-02"}}'
    last = '{"text": "b", "n": 9007199254740993, "x": 0.5, "tags": ["c"], "meta": {"ok": true}, "late": "007"}'
    source = table(f"{first}\n{last}\n", keep_columns="n,x,day,tags,meta,late", **TEXT)
    meta = pa.struct({"at": pa.string(), "ok": pa.bool_()})
    assert source.kept_schema.types == [pa.int64(), pa.float64(), pa.string(), pa.list_(pa.string()), meta, pa.string()]
    assert [list(row.values()) for row in kept(source)] == [
        [1, 1.0, "2020-01-02", [], {"at": "2020-01-02", "ok": None}, None],
        [9007199254740993, 0.5, None, ["c"], {"at": None, "ok": True}, "007"],
    ]


def test_a_line_without_its_text_fails_alone(table):
    assert list(map(str, read(table('{}\n{"text": "a"}\n')))) == ["the column 'text' is empty", "a"]


def test_a_file_may_lack_a_key_that_another_has(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "n": null}\n')
    (tmp_path / "b.ndjson").write_text('{"text": "b", "n": 1, "url": "u"}\n')
    assert kept(opened(tmp_path, keep_columns="n,url", **TEXT)) == [{"n": None, "url": None}, {"n": 1, "url": "u"}]


def test_nan_is_a_number_among_floats_and_otherwise_a_missing_value(table):
    source = table('{"text": NaN}\n{"text": "a", "x": NaN, "n": NaN}\n{"text": "b", "x": -Infinity, "n": 1}', **HOOK)
    assert [str(list(row.values())) for row in read(source)][1:] == ["['a', nan, None]", "['b', -inf, 1]"]
    assert read(source)[0]["text"] is None


def test_a_large_integer_is_never_rounded(table):
    content = f'{{"n": {2**53 + 1}}}\n{{"n": 0.5}}\n'
    with pytest.raises(InputError, match=f"mixes types|{2**53 + 1} is outside of the range"):
        raise read(table(content, **HOOK))[0]


def test_lists_of_numbers_are_arrays(table):
    assert [row.tolist() for row in read(table('{"x": [[1, 2]]}\n{"x": [[3, 4.5]]}', input_column="x"))] == [
        [[1, 2]],
        [[3, 4.5]],
    ]


@pytest.mark.parametrize(
    "values", [(1, '"x"'), (1, 2**64 + 1), ("[1]", '["x"]'), ("[1]", f"[{2**64 + 1}]"), (1, "true"), (1, 2**63)]
)
def test_a_column_that_no_type_holds_matters_only_if_it_is_read(table, values):
    content = "".join(f'{{"text": "a", "other": {value}}}\n' for value in values)
    assert read(table(content)) == ["a", "a"]
    for fields in (HOOK, TEXT | {"keep_columns": "other"}):
        with pytest.raises(InputError, match=r"the column 'other' .* mixes types"):
            table(content, **fields)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "is not a whole JSON object"),
        (b"{'text': 'a'}", "is not a whole JSON object"),
        (b'{"text": "a"}{"text": "b"}', "is not a whole JSON object: Extra data"),
        (b'{\n"text": "a"\n}', "is not a whole JSON object"),
        (b'[\n{"text": "a"}]', "is not a JSON object"),
        (b"null", "is not a JSON object"),
        (b'{"text": "\\ud83d"}', "has half of a surrogate pair"),
        (b'{"text": "caf\xe9"}', "is not UTF-8 text"),
        (b'{"text": ' + b"[" * 200_000 + b"]" * 200_000 + b"}", "is not a whole JSON object"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_line_is_refused_by_its_number(table, line, message):
    with pytest.raises(InputError, match=rf"t\.jsonl: line 3 {message}"):
        table(b'{"text": "a"}\n\n' + line + b'\n{"text": "z"}\n')
