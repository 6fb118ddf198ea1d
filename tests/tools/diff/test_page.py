"""The page of `diff --html` in a browser. The web app shows the same fragments."""

from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.support import browser, pairs, texts
from tests.support.browser import contrast, style, watched
from tfexport.tools.diff import markup

pytestmark = pytest.mark.slow

PROSE = " ".join([word for word in texts.prose()[:2000].split() if word.isascii()][:120])


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as started:
        yield started


@pytest.fixture
def opened(chromium, sides, tmp_path):
    """Opens the page of some texts, and afterwards checks that it made no fault."""
    all_faults = []

    def open_page(*rows, show=10):
        report = pairs.report(*sides, rows, show)
        (file := tmp_path / "diff.html").write_text(markup.page(report), "utf-8")
        page, faults = watched(chromium, file.as_uri())
        all_faults.append(faults)
        return page

    yield open_page
    assert not any(all_faults)


def test_the_page_of_html_stands_alone_in_both_themes(opened):
    page = opened(PROSE, pairs.HOSTILE, "אבג דה", "see مرحب", "The return value\n" * 60, show=4)
    spans = [page.locator(f".tfx-groups .{k}_split") for k in ("student", "teacher", "both")]
    assert len({style(span, "borderBottomStyle") for span in spans}) == 3
    for theme in "light", "dark":
        page.emulate_media(color_scheme=theme)
        assert all(contrast(style(s, "color"), style(s, "backgroundColor")) > 7 for s in spans)
    expect(page.locator(".tfx-legend .one_sided")).to_be_visible()

    for number, letters in (3, "אבגדה"), (4, "مرحب"):
        page.locator(f"#text-{number} summary").click()
        for text in page.locator(f"#text-{number} .tfx-text").all():
            places = browser.lefts(text, letters)
            assert places == sorted(set(places), reverse=True)

    page.set_viewport_size({"width": 320, "height": 700})
    assert browser.overflowing(page, "html, .tfx-cards section") == []
    page.get_by_role("link", name="Show text 5").click()
    expect(page.locator("#text-5 h2")).to_be_in_viewport()
    # Tab scrolls to a group that is out of sight, under a pointer that rests on the text.
    text = page.locator("#text-5 .tfx-groups .tfx-text")
    text.hover()
    text.locator("[tabindex]").nth(-2).evaluate("e => e.focus({preventScroll: true})")
    page.keyboard.press("Tab")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert text.evaluate("e => e.scrollTop") > 0
    tip, group = page.get_by_role("tooltip").bounding_box(), page.locator(":focus").bounding_box()
    assert abs(tip["y"] - group["y"]) < tip["height"] + group["height"]


@pytest.mark.parametrize(("words", "digits"), [("سنة {} م", "١٩٨٤"), ("سال {} بود", "۱۳۶۴")])
def test_a_number_in_right_to_left_text_reads_from_the_left(opened, words, digits):
    page = opened(words.format(digits))
    page.locator("summary").click()
    assert page.locator(".tfx-tokens [data-tokens]").count() >= len(digits)
    for text in page.locator(".tfx-text").all():
        places = browser.lefts(text, digits)
        assert places == sorted(set(places))


def test_joined_emoji_get_one_mark_each(opened):
    signs = ["👨\u200d👩\u200d👧", "👍🏽", "🇳🇴", "1\ufe0f\u20e3"]
    page = opened("".join(signs))
    page.locator("summary").click()
    marked = page.locator(".tfx-tokens .tfx-text").first.locator("[data-tokens]")
    assert marked.all_text_contents() == signs
    # The student has a token for each byte of these.
    counts = [int(span.get_attribute("data-tokens")) for span in marked.all()]
    assert counts == [len(sign.encode()) for sign in signs]
    boxes = [span.bounding_box() for span in marked.all()]
    assert all(left["x"] + left["width"] <= right["x"] for left, right in pairwise(boxes))


def test_a_long_text_is_whole_and_has_elements_only_where_it_is_seen(opened):
    text = "".join(f"The value {number}\n" for number in range(9000))
    box = opened(text).locator(".tfx-groups .tfx-text").first
    blocks = box.locator("> div")
    expect(blocks.last.locator("span")).to_have_count(0)
    box.evaluate("e => e.scrollTo(0, e.scrollHeight)")
    expect(blocks.last.locator("span").first).to_be_attached()
    expect(blocks.nth(1).locator("span")).to_have_count(0)
    assert box.locator("span").count() < 2000
    assert box.text_content() == text
