"""The page of an inspection, in a browser. The report is made up, so no model is loaded."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import browser
from tfexport.tools.inspection import markup, wording
from tfexport.tools.inspection.labels import labels
from tfexport.tools.inspection.report import InspectedText, Inspection, Neighbour, Token

HOSTILE = "<img src=x onerror=alert(1)>\"'"
ALIKE = [f"a photograph of a {animal} on a beach at sunset" for animal in ("cat", "dog")]
HEBREW = ["שלום", "עולם"]
# The lowest contrast of a cell's number with its shade, as WCAG defines it.
CONTRAST = """cells => {
  const pen = document.createElement('canvas').getContext('2d');
  const light = colour => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(
      v => v <= 10 ? v / 3294.6 : ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  return Math.min(...cells.map(getComputedStyle).map(style => {
    const ratio = light(style.color) / light(style.backgroundColor);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def entry(text, pieces=("a",), flags=()):
    near = [Neighbour(1, piece, 0.5) for piece in HEBREW]
    tokens = [Token(i, piece, near, piece == "[UNK]") for i, piece in enumerate(pieces)]
    return InspectedText(
        text, [*text.lower().encode()], [*pieces], tokens, [1.0], 1.0, 0.5, [*flags]
    )


LONG = entry("a " * 40 + "☃ a", [*"a" * 40, "[UNK]", "a"], ["partly_unknown"])


def page_of(count, *first):
    """The words lie on a line, and the gaps between them shrink. The flagged one is last.

    The words `first` all lie at the line's start.
    """
    texts = [*first, *ALIKE, HOSTILE, "x" * 300, *HEBREW]
    texts += [f"word {i}" for i in range(count - len(texts) - 1)]
    words, places = [*map(entry, texts), LONG], np.sqrt(np.arange(count))
    places[: len(first)] = 0
    distances = abs(places[:, None] - places)
    matrices = distances.tolist(), (1 - distances / 10).tolist()
    return markup.page(Inspection(HOSTILE, "bert", 512, [], entry("[UNK]"), [], words, *matrices))


def test_labels_keep_the_place_where_texts_part():
    cat, dog, short = labels([*ALIKE, "cat"])
    assert "cat" in cat and "dog" in dog and short == "'cat'"
    texts = [f"{'a' * 20}{x}{'b' * 20}{y}" for x in "12" for y in "12"]
    assert len(set(labels(texts))) == 4 and max(map(len, labels(texts))) <= 24


@pytest.mark.parametrize("length", [18, 32, 60])
def test_sentences_that_differ_in_the_middle_keep_the_words_that_differ(length):
    frame = "On the morning of the last day of the long summer, the {} sat on the {} and slept on"
    choices = [(animal, place) for animal in ("cat", "dog") for place in ("mat", "rug")]
    made = labels([frame.format(*words) for words in choices], length)
    assert all(a in label and b in label for (a, b), label in zip(choices, made, strict=True))


def test_a_long_text_shows_its_unknown_token_and_counts_what_is_left_out():
    assert wording.pieces(LONG) == "'a' " * 24 + "… 16 more pieces … '[UNK]' … 1 more piece …"


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as started:
        yield started


@pytest.fixture
def page(chromium):
    return chromium.new_page(viewport={"width": 1280, "height": 800}, has_touch=True)


@pytest.mark.slow
def test_the_tables_headings_stay_in_view(page):
    page.set_content(page_of(100))
    rows = page.locator(".tfx-entries").first.locator("tr")
    rows.nth(60).scroll_into_view_if_needed()
    expect(rows.first.locator("th").first).to_be_in_viewport(ratio=0.9)


@pytest.mark.slow
def test_words_with_equal_ids_are_listed_apart_from_the_nearest_pairs(page):
    page.set_content(page_of(10, "cat", "Cat", "CAT"))
    expect(page.get_by_label("Words with the same ids")).to_contain_text("'cat' 'Cat' 'CAT'")
    pairs = page.get_by_label("Nearest pairs").inner_text()
    assert "Cat" not in pairs and "CAT" not in pairs and f"{3 - 8**0.5:.4f}" in pairs


@pytest.mark.slow
def test_a_heat_maps_values_are_reached_by_touch_and_by_keyboard(page):
    page.set_content(page_of(30))
    box, reading = page.locator(".tfx-heat").first, page.locator(".tfx-reading").first
    box.locator("tr").nth(10).locator("td").nth(16).tap()
    expect(reading).to_have_text("'word 3' and 'word 10': 1.0000")
    box.focus()
    for key in ["ArrowRight"] * 9 + ["ArrowDown", "ArrowUp"]:
        page.keyboard.press(key)
    expect(reading).to_have_text("'word 3' and 'word 19': 2.0000")


@pytest.mark.slow
def test_the_page(page):
    page.set_content(page_of(100))
    expect(page.locator("img")).to_have_count(0)
    expect(page.get_by_label("Flagged words")).to_be_in_viewport()
    nearest = page.get_by_label("Nearest pairs").locator("tr").nth(1)
    expect(nearest).to_be_in_viewport()
    expect(nearest).to_contain_text(f"{99**0.5 - 98**0.5:.4f}")
    first = page.locator(".tfx-entries tr").nth(1)
    expect(first.locator(".flagged")).to_have_text("'[UNK]'")
    expect(first).to_contain_text("16 more pieces")
    # A neighbour's cosine follows it, and the next neighbour follows that.
    one, two = (near.bounding_box() for near in first.locator(".near").all()[:2])
    piece = first.locator(".near code").first.bounding_box()
    assert piece["x"] == pytest.approx(one["x"], abs=1) and one["x"] < two["x"]

    box = page.locator(".tfx-heat").first
    assert box.evaluate("b => b.scrollWidth <= b.clientWidth && b.offsetHeight < innerHeight")
    expect(box.locator("th").first).to_have_attribute("title", f"'{ALIKE[0]}'")
    page.set_viewport_size({"width": 320, "height": 640})
    box.evaluate("b => { b.scrollIntoView(); b.scrollTo(1e4, 1e4); }")
    for scope in ("col", "row"):
        expect(box.locator(f"th[scope={scope}]").last).to_be_in_viewport(ratio=0.9)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320

    page.set_content(page_of(12))
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.locator("td[style]").evaluate_all(CONTRAST) >= 4.5
