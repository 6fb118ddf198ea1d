import csv
import gzip
import io
import json
import lzma
import os
import re
import tracemalloc

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfexport.data.readers import cells, text_decoding
from tfexport.data.readers.opening import open_dataset
from tfexport.data.readers.selection import Selection
from tfexport.errors import InputError

TEXTS = ["Hello, world", 'He said "no"; twice', "  你好 café 🤦\u2028"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
MARKED = [row | {"mark": 1} for row in ROWS]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": " there"}]


def table(delimiter=",", header=("id", "text"), rows=ROWS):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header, *(row.values() for row in rows)])
    return out.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


FILES = {
    "lines.txt": "\n".join(TEXTS),
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "case.CSV": table(header=("ID", "Text ")),
    "excel.csv": "sep=;\n" + table(";") + ";\n;\n",
    "title.csv": "Our corpus,\nExported on Monday\n,\n" + table(),
    "one-column.csv": 'text\nHello, world\n"He said ""no""; twice"\n' + TEXTS[2],
    "title-and-one-column.csv": "Our corpus\n\ntext\n" + "\n".join(TEXTS),
    "title-with-a-comma.csv": "Reviews, in English\n" + table(),
    "notes.csv": "Exported;Monday\n\n" + table(";", ("id", "text", "mark"), MARKED),
    "spaced.csv": re.sub(r"(?m)^(\w+),", r"\1, ", table().replace(TEXTS[2], f'"{TEXTS[2]}"')),
    "list.jsonl": json.dumps(ROWS),
    "rows.jsonl": json_lines(ROWS),
    "case.jsonl": json_lines([{"TEXT": text} for text in [*TEXTS, None, ""]]),
    "strings.jsonl": json_lines(TEXTS),
    "lines.json": json_lines(ROWS),
    "list.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "columns.json": json.dumps({"id": [0, 1, 2], "text": TEXTS}),
    "pandas.json": json.dumps({"text": dict(enumerate(TEXTS))}),
}
SAVINGS = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n\n \n")).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_to_save_a_file_reads_the_same(read, name):
    assert {way: read(name, save(FILES[name])) for way, save in SAVINGS.items()} == dict.fromkeys(
        SAVINGS, TEXTS
    )


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one\nGröße\n"),
        ("a.csv", "id;text\n1;one\n2;Größe\n"),
        ("a.jsonl", '"one"\n"Größe"\n'),
        ("a.json", '[\n"one",\n"Größe"]'),
    ],
)
def test_another_encoding_is_asked_for_and_never_guessed(read, name, content, encoding):
    with pytest.raises(InputError, match=rf"Line [123] of {name} .* with --encoding"):
        read(name, content.encode(encoding))
    assert read(name, content.encode(encoding), encoding=encoding) == ["one", "Größe"]


def test_one_bad_byte_garbles_no_other_line(read):
    content = "".join(f"café {i}\n" for i in range(300)).encode() + b"broken \xff row\n"
    assert read("a.txt", content, limit=300) == [f"café {i}" for i in range(300)]
    with pytest.raises(InputError, match=r"Line 301 of a\.txt is not UTF-8"):
        read("a.txt", content)


def test_line_ends_and_characters_that_span_chunks(read, monkeypatch):
    monkeypatch.setattr(text_decoding, "_CHUNK_BYTES", 1)
    for save in SAVINGS.values():
        assert read("a.csv", save(FILES["commas.csv"])) == TEXTS


SHAREGPT = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]


def test_excels_unicode_text_is_a_table_with_a_delimiter(read):
    content = table("\t").replace("\n", "\r\n").encode("utf-16")
    assert read("a.txt", content, delimiter="tab") == TEXTS


def test_rows_with_a_role_are_no_conversation(read):
    rows = [{"role": "dev", "content": "a", "text": "x"}, {"role": "ops", "text": "y"}]
    assert (
        read("a.json", json.dumps(rows)) == read("a.json", json.dumps({"data": rows})) == ["x", "y"]
    )


def test_strings_that_numpy_wrote_are_not_joined():
    assert cells.parse_cell("['a', 'b']", "documents", "Line 2") == ["a", "b"]
    with pytest.raises(InputError, match="not valid JSON"):
        cells.parse_cell("['a' 'b']", "documents", "Line 2")


def test_sharegpt(read):
    assert read("a.jsonl", json_lines([{"id": 1, "conversations": SHAREGPT}])) == ["hiyo"]


@pytest.mark.parametrize("pattern", ["", "**/*.*l*"])
def test_a_folder_or_a_glob_gives_its_files_in_order(tmp_path, pattern):
    (tmp_path / "b").mkdir()
    (tmp_path / "a.jsonl").write_text('"one"\n')
    (tmp_path / "b/c.jsonl.xz").write_bytes(lzma.compress(b'{"text": "two"}'))
    (tmp_path / "notes.docx").write_text("three")
    with open_dataset(str(tmp_path / pattern), Selection()) as corpus:
        assert list(corpus.texts) == ["one", "two"]
    assert any("notes.docx" in notice for notice in corpus.notices) == (not pattern)


def test_a_folder_with_a_card_gives_what_its_files_give(tmp_path):
    (tmp_path / "README.md").write_text("# Reviews")
    (tmp_path / "train.csv").write_text("id,text\n1,NA\n2,null\n3,007\n")
    (tmp_path / "test.jsonl").write_text('"held out"\n')
    for selection, texts in [
        (Selection(), ["held out", "NA", "null", "007"]),
        (Selection(split="train"), ["NA", "null", "007"]),
    ]:
        with open_dataset(str(tmp_path), selection) as corpus:
            assert list(corpus.texts) == texts
        # `datasets` finds splits only among files of one format.
        (tmp_path / "test.jsonl").unlink(missing_ok=True)


def test_a_folder_that_datasets_saved(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path)
    with open_dataset(str(tmp_path), Selection()) as corpus:
        assert list(corpus.texts) == TEXTS


def test_parquet(read):
    assert read("a.parquet", [*ROWS, {"id": 3, "text": None}]) == TEXTS


def test_a_cell_may_span_lines(read):
    assert read("a.csv", 'id,text\r\n1,"a\r\n\r\nb"\r\n') == ["a\n\nb"]


def test_the_only_column_needs_no_name(read):
    assert read("a.csv", "word\nsome\nmore\n") == ["some", "more"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json_lines([{"messages": CHAT}])),
        ("a.jsonl", json_lines([CHAT])),
        ("a.json", json.dumps({"messages": CHAT})),
        ("a.json", json.dumps({"messages": CHAT, "tags": ["x", "y"]})),
        ("a.parquet", [{"id": 1, "Messages": CHAT}]),
        ("a.csv", table(header=("id", "messages"), rows=[{0: 1, 1: json.dumps(CHAT)}])),
        ("a.csv", table(header=("id", "messages"), rows=[{0: 1, 1: repr(CHAT)}])),
        (
            "a.jsonl",
            '{"messages": [{"content": [{"type": "image"}, {"text": "Hi"}]}, {"content": null}, '
            '{"tool_calls": []}, {"content": " there"}]}',
        ),
    ],
)
def test_messages_are_joined_with_nothing_between(read, name, content):
    assert read(name, content) == ["Hi there"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_an_ambiguous_file_lists_its_columns_and_column_chooses(read, name):
    rows = [{"question": "Why?", "answer": "So."}]
    content = {"a.jsonl": json_lines(rows), "a.csv": table(";", rows[0], rows)}.get(name, rows)
    with pytest.raises(InputError, match=r"'question', 'answer'\. Choose one with --column"):
        read(name, content)
    with pytest.raises(InputError, match=r"no column 'reply'\. Its columns are 'question'"):
        read(name, content, column="reply")
    assert read(name, content, column="Answer") == ["So."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\n" * 50_000 + "café".encode("cp1252"), "Line 50001 .* --encoding"),
        ("a.txt", "a\nbc".encode("utf-16")[:-1], "Line 2 of a.txt is not UTF-8"),
        ("a.tsv", 'id\ttext\n1\t"say \\"hi\\" now"\n', "Line 2 of a.tsv has a quote"),
        ("a.json", '{"posts": [{"content": "a"}, {"content": "b"}]}', "save that list alone"),
        ("a.tsv", "id,text\n1,a\n2,b\n", "Line 1 of a.tsv has another separator.* --delimiter"),
        ("a.tsv", 'text\n"a\nb\nc"\n', "Line 2 of a.tsv opens a quote"),
        ("a.jsonl", '["a", "b"]\n["c"]\n', "Line 1 of a.jsonl has a list"),
        ("a.txt", b"a line\n" + b"of words " * 9 + b"c\0d", "Line 2 of a.txt holds a NUL"),
        ("a.txt", "\n \n", "a.txt holds no text"),
        ("a.csv", "", "a.csv holds no text"),
        ("a.csv", "id,text\n1,a\n\n2,b,c\n", "Line 4 of a.csv has 3 cells, and the header 2"),
        ("a.csv", "Title\nid,text,n\n1,a\n2,b,3\n", "Line 3 of a.csv has 2 of the header's 3"),
        ("a.csv", "id,text\n1,a\n2\n", "Line 3 of a.csv has 1 of the header's 2 cells"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "Line 3 of a.csv has a quote"),
        ("a.csv", "text,text\na,b\n", "more than one column 'text'"),
        ("a.csv", 'messages\n"[{oops"\n', "Line 2 of a.csv is not valid JSON under"),
        ("a.csv", b"PK\3\4....", "a.csv is a workbook"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', "Line 3 .* not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', "Line 2 .* Unterminated string"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "Line 2 .* no 'text', only 'body'"),
        ("a.jsonl", '{"id": "a"}\n{"id": "b", "text": "c"}', "Line 1 .* has only 'id'"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}\n', "Line 2 of a.jsonl has a number"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "Line 1 .* half of a character"),
        ("a.jsonl", '{"messages": [{"body": "a"}]}\n', "Line 1 .* no text under 'content'"),
        (
            "a.json",
            '[\n{"text": "a"},\n{text: "b"}\n]',
            "a.json is not valid JSON from row [23] on",
        ),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "a.json is not valid JSON from row [23] on"),
        ("a.json", "[" * 100_000, "a.json is not valid JSON"),
        ("a.parquet", "text\na\n", "Cannot read a.parquet as Parquet"),
        ("a.parquet", [{"text": 1.5}], "Row 1 of a.parquet has a number"),
        ("a.txt.gz", gzip.compress(b"a\n" * 99)[:-9], "Cannot read a.txt.gz: .* copy it again"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_bad_file_gets_its_cause_and_line(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_options_that_a_file_has_no_use_for(read):
    with pytest.raises(InputError, match="no configs or splits"):
        read("a.txt", "a", split="test")
    with pytest.raises(InputError, match="no encoding 'ansi2'"):
        read("a.txt", "a", encoding="ansi2")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp500"])
@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "id,text\n1,a\n"), ("a.jsonl", '{"text": "a"}\n')]
)
def test_a_wrong_encoding_is_named_as_the_cause(read, name, content, encoding):
    with pytest.raises(InputError, match=rf"(read as|is not) {encoding}.* with --encoding"):
        read(name, content, encoding=encoding)
    with pytest.raises(InputError, match="Give one character"):
        read("a.csv", "a", delimiter="ab")
    with pytest.raises(InputError, match="has no columns"):
        read("a.txt", "a", column="text")


def test_limit_counts_texts_and_reads_no_further(read):
    assert read("a.jsonl", '"a"\n""\n"b"\n{broken\n', limit=2) == ["a", "b"]


def test_a_row_has_a_bound(read, monkeypatch):
    monkeypatch.setattr(text_decoding, "LONGEST_ROW", 100)
    with pytest.raises(InputError, match=r"Line 2 of a\.txt has over 100 characters"):
        read("a.txt", "a\n" + "b" * 200)


def test_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, "a\r\nb".encode("utf-16"))
    os.close(writer)
    with open_dataset(f"/dev/fd/{reader}", Selection()) as corpus:
        assert corpus.share_done(1) is None and list(corpus.texts) == ["a", "b"]
    os.close(reader)


others = st.one_of(st.none(), st.booleans(), st.floats(), st.text(), st.lists(st.integers()))


@given(
    st.lists(st.fixed_dictionaries({"other": others, "text": st.text()})),
    st.sampled_from([None, 1]),
)
def test_json_reads_as_python_wrote_it(tmp_path, rows, indent):
    (path := tmp_path / "a.json").write_text(json.dumps([*rows, {"text": "end"}], indent=indent))
    with open_dataset(str(path), Selection()) as corpus:
        assert list(corpus.texts) == [x["text"] for x in rows if x["text"].strip()] + ["end"]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv", "a.txt"])
def test_a_file_is_not_held_in_memory(tmp_path, name):
    rows = [{"id": number, "text": "word " * 1000} for number in range(1000)]
    formats = {"a.json": json.dumps, "a.jsonl": json_lines}
    (path := tmp_path / name).write_text(formats.get(name, lambda rows: table(rows=rows))(rows))
    tracemalloc.start()
    try:
        with open_dataset(str(path), Selection()) as corpus:
            assert corpus.share_done(0) < 0.1
            assert sum(1 for _ in corpus.texts) >= len(rows)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()
