"""Finding a table's header, delimiter and quotes, with no row lost on the way."""

import re

import pytest

from tfexport.data.readers.opening import RowReader
from tfexport.data.readers.selection import Selection
from tfexport.data.readers.sources import sources_of
from tfexport.errors import InputError

SURVEY = 'Made on:,Monday,,\n,,,\nNo,Asked,Said,Mark\n1,Why?,"So\nit is",4\n2,How?,,1\n3,,678,2\n'


@pytest.mark.parametrize(
    ("content", "selection", "texts", "notice"),
    [
        ('Line\n"One, two"\nthree\n', {}, ["One, two", "three"], "'Line', is taken"),
        ("Line\nOne, two\nOne, three\n", {}, ["One, two", "One, three"], "'Line', is taken"),
        ("Line\nOne, two\ntext\n", {"column": "Line"}, ["One, two", "text"], "^$"),
        ("Our corpus\ntext\na\n", {"column": "text"}, ["a"], "1 line above"),
        ("Price\n1,5\n2,5\n", {"column": "Price"}, ["1,5", "2,5"], "^$"),
        ("Line\nText, or sound\nYes, fine\n", {}, ["Text, or sound", "Yes, fine"], "'Line', is"),
        ("Exported,Monday,\nid,text,n\n1,a,2\n", {"column": "text"}, ["a"], "1 line above"),
        ("Exported,Monday\n\nid,text\n1,a\n", {}, ["a"], "1 line above"),
        ("Made,Monday,Ann\n\nid,text,n,m\n1,a,2,3\n", {"column": "text"}, ["a"], "1 line above"),
        ("Report,,Q3\n,,\nid,text,n\n1,a,2\n", {}, ["a"], "1 line above"),
        ("\ufeffid,text\n1,café\n", {"encoding": "cp1252"}, ["café"], "^$"),
        ("id:text\n1:a,b\n", {"delimiter": ":"}, ["a,b"], "^$"),
        ("A first row\nA second\n", {}, ["A second"], "'A first row', is taken.*--no-header"),
        ("A first row\nA second\n", {"has_header": False}, ["A first row", "A second"], "^$"),
        ("1;a\n2;text\n", {"has_header": False, "column": "2"}, ["a", "text"], "^$"),
        (",Remark\n0,text\n1,fine\n", {}, ["text", "fine"], "is taken as the header"),
        ('No,"Own\nwords",Mark\n1,fine,3\n', {"column": "own words"}, ["fine"], "^$"),
        (SURVEY, {"column": "Said"}, ["So\nit is", "678"], "1 line above.*Left out 1 row.*Line 6"),
        ("id,text\n1,a\nid,text\n2,b\n", {}, ["a", "b"], "Line 3 .* repeats the header"),
        ("id,text\n1,a\n,\n\n2,b\n", {}, ["a", "b"], "Left out 1 row.*Line 3"),
        ('text\na\n""\n\nb\n', {}, ["a", "b"], "Left out 2 rows.*Line 3"),
        ("text\na +AGE- ~{<:~} \x1b$B$3\x1b(B\n", {}, ["a +AGE- ~{<:~} \x1b$B$3\x1b(B"], "^$"),
    ],
    ids=lambda value: "",
)
def test_no_row_of_a_table_is_lost_without_a_notice(read, content, selection, texts, notice):
    assert read("a.csv", content, **selection) == texts
    assert re.search(notice, " ".join(read.notices))


@pytest.mark.parametrize(
    ("name", "content", "offer"),
    [
        ("a.csv", SURVEY, "'Made on:', 'Monday'"),
        ("a.csv", "Ware;Preis;Gewicht\nBirne;1,11;0,21\nMilch;2,1;0,2\n", "'Ware', 'Preis', 'Gew"),
        ("a.csv", "id,type,body,\n1,image,A cat,\n2,text,Hi,check\n3,text,Bye,\n", "'id', 'type'"),
        ("a.csv", "kind,body\ntext,Hello\n", "'kind', 'body'"),
        ("a.csv", "kind, body\ntext, Hello\n", "'kind', 'body'"),
        ("a.csv", "kind,body\nimage,a\n\ntext,Hello\n", "'kind', 'body'"),
        ("a.csv", 'id,body\n1,"a\n\ntext\nb"\n', "'id', 'body'"),
        ("a.csv", "id,body\n1,a;text;b\n2,c\n", "'id', 'body'"),
        ("a.csv", "id;note\n1;Hi\n2;Call, text, or mail\n3;Yes, fine, thanks\n", "'id', 'note'"),
        ("a.csv", "id;note\n1;Hi\n2;call,text,mail\n3;red,green,blue\n", "'id', 'note'"),
        ("a.csv", "kind,body\nimage,a\n\ntext,Hi\nimage,b\n", "Line 4 has such a name"),
        ("a.csv", "kind,body\n\ntext,Hi\n\nimage,b\n", "Line 3 has such a name"),
        ("a.csv", "review\ngood\nbad\n\ntext\nfine\n", "between 'review' and 'text'"),
        ("a.csv", "word\ntext\nmore\n", "between 'word' and 'text'"),
        ("a.csv", "Our corpus\nid,body\n1,a\n", "between 'Our corpus' and one of 'id', 'body'"),
        ("a.csv", "Our corpus,\nid,body\n1,a\n", "between 'Our corpus' and one of 'id', 'body'"),
        ("a.json", '{"title": "T", "body": "B", "tags": ["x", "y"]}', "'title', 'body', 'tags'"),
        ("a.json", '{"count": 1, "rows": [{"text": "a"}]}', "'count', 'rows'"),
    ],
    ids=lambda value: "",
)
def test_no_data_is_taken_for_the_columns(read, name, content, offer):
    with pytest.raises(InputError, match=re.escape(offer)) as failure:
        read(name, content)
    assert "--column" in str(failure.value)


def test_quotes_between_tabs_are_text_unless_they_quote_a_cell(read):
    texts = ['"We leave, at seven.', "Bring; a coat.", 'It will rain."', '"No," he said', '"open']
    assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{x}\n" for x in [*texts, "end"])) == [
        *texts,
        "end",
    ]
    assert read("a.tsv", 'id\ttext\n1\t"two\nlines"\n2\t"a\tb"\n') == ["two\nlines", "a\tb"]
    assert read("a.tsv", 'id\ttext\n1\t"def f():\n\treturn 1"\n') == ["def f():\n\treturn 1"]
    assert read("a.tsv", "a,b,c\td\n1,2,3\t4\n", column="d") == ["4"]


def test_an_open_quote_fails_only_its_own_line(tmp_path):
    (path := tmp_path / "a.csv").write_text('id,text\n1,"a\n2,b\n3,"c"\n4,"d\n5,e\n')
    rows = RowReader(sources_of(str(path), Selection(), print), Selection(), print).rows()
    found = [row.main.get("text") or row.error[:6] for _, row in rows]
    assert found == ["Line 2", "b", "c", "Line 5", "e"]
