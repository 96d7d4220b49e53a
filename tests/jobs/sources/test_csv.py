"""A CSV as programs and spreadsheets save it gives the clean file's rows, or a message with the cause."""

import csv
import io
import random

import pytest

from clserve import InputError
from clserve.jobs.sources.tables import lines
from tests.jobs.sources.records import HOOK, TEXT, kept, opened, read

ROWS = [["007", "one, two; three\0"], ["1e3", 'a "quoted"\nline break'], ["NA", "café\t猫"], ["2020-01-02", " null "]]


def written(rows=ROWS, header=("url", "text"), **dialect):
    csv.writer(file := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return file.getvalue()


@pytest.fixture
def table(tmp_path):
    def table(content, name="t.csv", **fields):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return opened(tmp_path / name, **fields or TEXT | {"input_column": "text", "keep_columns": "url"})

    return table


def rows_of(source):
    assert source.ids.to_pylist() == list(range(len(source)))
    return [[row["url"], text] for row, text in zip(kept(source), read(source), strict=True)]


SAVED = {
    "clean": written(),
    "semicolons": written(delimiter=";"),
    "tabs": written(delimiter="\t"),
    "bars": written(delimiter="|"),
    "all quoted": written(delimiter=";", quoting=csv.QUOTE_ALL),
    "CRLF": written(lineterminator="\r\n"),
    "CR": written(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "no last line end": written()[:-1],
    "BOM": written(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "UTF-16": written(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "UTF-16, big-endian": f"\ufeff{written()}".encode("utf-16-be"),
    "sep= line": f"\ufeffsep=;\r\n{written(delimiter=';')}",
    "letter case and spaces": written(header=[" URL", "Text "]),
    "empty rows": f"\n,\n{written([[], ROWS[0], ['', ''], ['', '', ''], [' ', ''], *ROWS[1:], ['', '']])}\n\n",
    "quoted empty rows": written([["", ""], *ROWS], quoting=csv.QUOTE_ALL),
    "empty columns": written([["", *row, "", ""] for row in ROWS], ["", "url", "text", "", ""]),
    "commas in a name": written([[*row, "1,5"] for row in ROWS], ["url", "text", "a, b, c, d"], delimiter=";"),
}


@pytest.mark.parametrize("block_bytes", [7, 1 << 20])
@pytest.mark.parametrize("form", SAVED)
def test_each_way_of_saving_gives_the_same_rows_as_text(table, monkeypatch, form, block_bytes):
    monkeypatch.setattr(lines, "_BLOCK_BYTES", block_bytes)
    assert rows_of(table(SAVED[form])) == ROWS


@pytest.mark.parametrize("seed", range(8))
def test_any_text_comes_back_wherever_the_blocks_end(table, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(lines, "_BLOCK_BYTES", chance.randint(1, 200))
    rows = [
        ["".join(chance.sample("x" + "".join(chance.choices('a,;\t"\r\n \\😀\ufeff', k=6)), 7)) for _ in "12"]
        for _ in range(60)
    ]
    text = written(rows, delimiter=",;\t|"[seed % 4], lineterminator="\r\n")
    source = table(text.encode(chance.choice(["utf-8", "utf-16"])))
    assert rows_of(source) == rows
    assert read(source, [3, 41, 42]) == [rows[number][1] for number in (3, 41, 42)]


def test_a_tsv_may_have_quotes_as_they_are(table):
    rows = [["a", '"No," she said'], ["b", '"open'], ["c", '5" nails']]
    assert rows_of(table("url\ttext\n" + "".join(f"{url}\t{text}\n" for url, text in rows), "t.tsv")) == rows


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_quotes_that_pair_up_by_chance_do_not_swallow_a_tsvs_rows(table, end):
    body = f'{end}a\t"open{end}b\tplain{end}c\t5"{end}'
    with pytest.raises(InputError, match=r"t\.tsv.*quotes join several lines .* from 'a.t\"open"):
        table(f"url\ttext{body}", "t.tsv")
    assert rows_of(table(f'"url"\ttext{body}', "t.tsv")) == [["a", f"open{end}b\tplain{end}c\t5"]]
    rows = [["a", '"open'], ["b", "plain"], ["c", '5"'], ["d", '"No," she said']]
    assert rows_of(table(f'url\ttext{body}d\t"No," she said', "t.tsv")) == rows


def test_in_a_single_column_commas_are_text_and_only_quotes_make_an_empty_one(table):
    source = table('Text\none, two\n\n""\n"a\nb"\n', **TEXT)
    assert list(map(str, read(source))) == ["one, two", "the column 'text' is empty", "a\nb"]


def test_files_may_differ_in_their_form_and_column_order(tmp_path):
    (tmp_path / "a.csv").write_text("url,text\n1,a\n")
    (tmp_path / "b.csv").write_text("")
    (tmp_path / "c.csv").write_text("url,text\n")
    (tmp_path / "d.TSV").write_text("TEXT\tother\tUrl\nb\t\t2\n", "utf-16")
    assert rows_of(opened(tmp_path, keep_columns="url", **TEXT)) == [["1", "a"], ["2", "b"]]


def test_ids_stay_text(table):
    assert table("id,text\n007,a\n7,b\n", id_column="ID", **TEXT).ids.to_pylist() == ["007", "7"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("url,text\r\n1,a\r\n2,café\r\n".encode("cp1252"), "line 3 is not UTF-8 text. Save the file as UTF-8"),
        ('url,text\n1,"a\nb"\n2,c,d\n', "line 4 has 3 fields, but the header has 2.* Put quotes around"),
        ("url;text\n1;a\n2\n", "line 3 has 1 field, but the header has 2"),
        ('url,text\n1,a\n2,"b\n3,c\n', "line 3 has a quote that is never closed"),
        ('url,text\n1,"a\n2,"b"\n', "line 2 has text after a closing quote"),
        ("Reviews\n\nurl;text\n1;a\n", "line 1 seems to be a title, 'Reviews'"),
        ("Reviews,\nurl,text\n1,a\n", "line 1 seems to be a title"),
        ("url,body\n1,a\n", "has no column 'text'"),
        ("url,Text,TEXT\n1,a,b\n", "2 columns that 'text' could mean"),
        ("url,text,text\n1,a,b\n", "2 columns that 'text' could mean"),
        ("url,text\n", "has no rows"),
        ("", "has no rows"),
        (b"PK\3\4\x14\0", "it is a workbook"),
        ("x" * 200_000, "its header, is longer than the limit of 127 KB"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_file_that_cannot_be_read_for_sure_is_refused_with_the_cause(table, content, message):
    with pytest.raises(InputError, match=rf"t\.csv.*{message}"):
        table(content)


@pytest.mark.parametrize(
    ("content", "fields", "message"),
    [
        ("a.jpg,cat\nb.jpg,dog\n", HOOK, "'a.jpg', so it is no header"),
        ("Reviews;;\nurl;text;stars\n1;a;5\n", HOOK, "seems to be a title"),
        ("The first sentence\nThe second\n", TEXT, "name the column"),
    ],
)
def test_a_first_line_that_is_no_header_is_not_taken_for_one(table, content, fields, message):
    with pytest.raises(InputError, match=message):
        table(content, **fields)


@pytest.mark.parametrize(
    ("name", "row"), [("t.csv", "text\n{}\n"), ("t.csv", 'text\n"{}"\n'), ("t.jsonl", '\n{{"text":"{}"}}\n')]
)
def test_a_line_may_be_as_long_as_the_limit_and_no_longer(table, monkeypatch, name, row):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", limit := 1 << 20)
    text = "x" * (limit - len(row.format("").splitlines()[1]))
    assert read(table(row.format(text), name, **TEXT)) == [text]
    with pytest.raises(InputError, match="line 2 is longer than the limit of 1 MB"):
        table(row.format(f"{text}x"), name, **TEXT)
