import json
from html.parser import HTMLParser

from tests.support import pairs
from tfexport.tools.diff import markup
from tfexport.tools.targets import open_side


class Parsed(HTMLParser):
    """The tags, and each text block's spans as their attributes and text."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.tips, self.blocks, self._span = [], [], [], None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes := dict(attributes)))
        if "data-tips" in attributes:
            self.tips.append(json.loads(attributes["data-tips"])["tips"])
            self.blocks.append([])
        elif "data-elements" in attributes:
            # The page's script puts these in the place of the block's plain text.
            drawn = Parsed(f"""<div data-tips='{{"tips": []}}'>{attributes["data-elements"]}""")
            self.tags += drawn.tags
            self.blocks[-1] += drawn.blocks[0]
        elif "data-tip" in attributes or attributes.get("class") == "dropped":
            self.blocks[-1].append(span := attributes | {"text": ""})
            self._span = span

    def handle_endtag(self, tag):
        self._span = None if tag == "span" else self._span

    def handle_data(self, data):
        if self._span:
            self._span["text"] += data

    @property
    def texts(self):
        return ["".join(span["text"] for span in block) for block in self.blocks]


def test_each_group_has_its_kind_and_both_sides_tokens(sides):
    text = "The return value of a function, when it is called\n\twith no argument"
    references = pairs.byte_level(**pairs.STUDENT), pairs.byte_level(**pairs.TEACHER)
    encodings = [reference.encode(text) for reference in references]
    page = Parsed(markup.page(pairs.report(*sides, [text])))
    groups = pairs.naive_groups(*references, text)
    for span, (data, *members) in zip(page.blocks[0], groups, strict=True):
        assert (span["text"], span["class"]) == (data.decode(), pairs.naive_kind(*members))
        assert page.tips[0][int(span["data-tip"])] == [
            [len(at), [one.tokens[i] for i in at], [one.ids[i] for i in at]]
            for one, at in zip(encodings, members, strict=True)
        ]
    for block, encoding in zip(page.blocks[1:], encodings, strict=True):
        assert [span["class"] for span in block] == (["even", "odd"] * 99)[: len(encoding.ids)]


def test_a_character_that_is_split_is_shown_whole_with_its_count(sides):
    page = Parsed(markup.page(pairs.report(*sides, ["𐍈"])))
    assert page.texts == ["𐍈"] * 3
    assert [block[0]["data-tokens"] for block in page.blocks[1:]] == ["4", "4"]


def test_markup_and_escapes_in_texts_pieces_and_names_stay_text(sides, tmp_path):
    tokenizer = pairs.word_piece()
    tokenizer.add_special_tokens([pairs.HOSTILE])
    teacher = open_side(pairs.saved(tokenizer, tmp_path / "<img src=x>.json"))
    rows = [pairs.HOSTILE, pairs.HOSTILE + " hello\u202e\r \n"]
    html = markup.page(pairs.report(sides[0], teacher, rows), pairs.HOSTILE, [pairs.HOSTILE])
    page, shown = Parsed(html), pairs.HOSTILE.replace("\x1b", "\\x1b")
    assert page.texts == [shown] * 3 + [shown + " hello\\u202e\\r \n"] * 3
    assert page.tips[0][0][1][1] == [shown]
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "link")] == ["script"]
    names = {name for _, attributes in page.tags for name in attributes}
    assert not names & {"src", "onerror"} and not set("\x1b\r\u202e") & set(html)
    assert {a["href"] for _, a in page.tags if "href" in a} == {"#text-1", "#text-2"}


def test_the_page_adds_each_text_that_disagrees_most_once(sides):
    rows = ["The return value", "a", "b", "of a function", "c", "when it is called"]
    made = pairs.report(*sides, rows, show=2)
    worst = [text.number for text in made.totals.summary().worst_texts]
    assert sorted(worst) == [1, 4, 6]
    page = Parsed(markup.page(made))
    numbers = [1, 2, *(number for number in worst if number > 2)]
    assert [a["id"] for tag, a in page.tags if tag == "article"] == [f"text-{n}" for n in numbers]
    assert page.texts[::3] == [rows[number - 1] for number in numbers]


def test_a_huge_text_is_cut_at_a_character_and_says_so(sides):
    made = pairs.report(*sides, ["a" + "你" * 70_000])
    html = markup.text_view(made, made.shown[0])
    assert Parsed(html).texts == ["a" + "你" * 66_667]
    assert "200,000 of 210,001 bytes" in html
