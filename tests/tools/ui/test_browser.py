"""Both tabs, in one app and one browser."""

import json
import shutil
import socket
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import browser, commands, pairs, seeded, texts
from tests.support.browser import field, press, style, watched
from tfexport.errors import InputError
from tfexport.tools.ui import access, app
from tfexport.tools.ui.access import Settings
from tfexport.tools.ui.monitor import Visit

pytestmark = pytest.mark.slow

WORDS = [word for word in texts.prose()[:30_000].split() if word.isascii()]
ROWS = [" ".join(WORDS[start : start + 120]) for start in range(0, 25 * 120, 120)]
ENCODER = seeded.recorded()["bert_pairs"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def served():
    (port,) = commands.free_ports(1)
    with app.running(Settings("127.0.0.1"), port) as link:
        yield SimpleNamespace(link=link, url=link.partition("?")[0], port=port)


@pytest.fixture(scope="module")
def chromium(served):
    """After the app, which cannot start while Playwright's event loop runs in this thread."""
    with browser.chromium() as started:
        yield started


@pytest.fixture(scope="module")
def opened(chromium, served):
    return watched(chromium, served.link)


@pytest.fixture
def page(opened, pair_files):
    page, faults = opened
    page.get_by_role("tab", name="Diff").click()
    for label, value in zip(("Student", "Teacher", "Dataset"), (*pair_files, ""), strict=True):
        field(page, label).fill(value)
    yield page
    assert faults == []


@pytest.fixture(scope="module")
def other_page(chromium):
    """A second visitor's. The first test that needs the app there opens it."""
    return chromium.new_page()


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(seeded.write_folder(tmp_path_factory.mktemp("encoder"), ENCODER))


@pytest.fixture
def stuck():
    """The address of a server that takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}/v1/models/stuck:predict"


def submit(page, label, value):
    field(page, label).fill(value)
    field(page, label).press("Enter")


def status(page):
    return page.locator(".tfx-status:visible")


def heading(page):
    return page.locator(".tfx-heading:visible")


def paste(page, text):
    """Playwright's `fill` types a line at a time, which takes half a minute for 100 KB."""
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    field(page, "Your own text").clear()
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    page.keyboard.press("ControlOrMeta+V")


def check_hovering(page, text):
    """The first group of each kind shows the references' pieces and ids."""
    references = pairs.byte_level(**pairs.STUDENT), pairs.byte_level(**pairs.TEACHER)
    encodings = [reference.encode(text) for reference in references]
    groups = pairs.naive_groups(*references, text)
    firsts = {pairs.naive_kind(*members): members for _, *members in reversed(groups)}
    assert len(firsts) == 4
    for kind, members in firsts.items():
        page.locator(f".tfx-groups .{kind}").first.hover()
        wanted = [
            "".join(f"{one.tokens[i]}{one.ids[i]}" for i in at)
            for one, at in zip(encodings, members, strict=True)
        ]
        expect(page.get_by_role("tooltip")).to_have_text("Student{}Teacher{}".format(*wanted))
        expect(page.get_by_role("tooltip")).to_be_in_viewport(ratio=1)


def test_a_fresh_page_shows_no_pager_and_no_legend(page):
    expect(page.get_by_role("button", name="Load dataset")).to_be_visible()
    expect(page.get_by_role("button", name="Next")).to_be_hidden()
    expect(page.locator(".tfx-legend")).to_be_hidden()


def test_load_a_dataset_page_and_hover(page, tmp_path):
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- {config_name: a, data_files: a.txt}\n"
        "- {config_name: b, data_files: b.txt}\n---\n"
    )
    (tmp_path / "a.txt").write_text("Another config")
    (tmp_path / "b.txt").write_text("\n".join(ROWS))
    page.get_by_label("Dataset", exact=True).fill(str(tmp_path))
    field(page, "Split").fill("train")
    press(page, "Load dataset")
    expect(page.get_by_role("alert")).to_contain_text("'a', 'b'. Choose one with the Config field")
    field(page, "Split").clear()
    submit(page, "Config", "b")
    expect(page.get_by_text("Text 1 of 25")).to_be_visible()
    expect(heading(page).locator("dd").last).to_have_text(f"{tmp_path} config b")
    field(page, "Config").clear()
    expect(page.get_by_role("button", name="Previous")).to_be_disabled()
    submit(page, "Go to text", "99")
    expect(page.get_by_text("Text 25 of 25")).to_be_visible()
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    link = page.locator(".tfx-worst .number a").first
    link.click()
    expect(page.locator(".tfx-groups .tfx-text")).to_have_text(ROWS[int(link.inner_text()) - 1])
    submit(page, "Go to text", "2")
    expect(page.get_by_text("Text 2 of 25")).to_be_visible()
    for button, number in ("Next", 3), ("Next", 4), ("Previous", 3):
        press(page, button)
        expect(page.get_by_text(f"Text {number} of 25")).to_be_visible()
    expect(page.locator(".tfx-groups .tfx-text")).to_have_text(ROWS[2])
    check_hovering(page, ROWS[2])
    page.mouse.move(0, 0)
    page.locator(".tfx-groups [tabindex]").nth(1).focus()
    expect(page.get_by_role("tooltip")).to_be_visible()
    page.get_by_role("button", name="Next").dispatch_event("click")
    expect(page.get_by_text("Text 4 of 25")).to_be_visible()
    expect(page.get_by_role("tooltip")).to_be_hidden()
    press(page, "Previous")
    expect(page.get_by_text("Text 3 of 25")).to_be_visible()

    press(page, "Tokens side by side")
    counts = [
        f"{role}: {len(pairs.byte_level(**made).encode(ROWS[2]).ids)} tokens"
        for role, made in (("Student", pairs.STUDENT), ("Teacher", pairs.TEACHER))
    ]
    expect(page.locator(".tfx-tokens b")).to_have_text(counts)
    press(page, "Tokens side by side")
    # The chart's bars add up to one whole track.
    bars = [bar.bounding_box()["width"] for bar in page.locator(".tfx-track span").all()]
    assert sum(bars) == pytest.approx(
        page.locator(".tfx-track").first.bounding_box()["width"], abs=1
    )

    space = page.locator(".tfx-groups i")
    assert style(space, "content", "::before") == "none"
    page.get_by_label("Show white space").check()
    assert style(space, "content", "::before") == '"·"'

    page.set_viewport_size({"width": 320, "height": 700})
    assert browser.overflowing(page, "html, .tfx-cards section, .tfx-heading, #pager") == []
    page.set_viewport_size({"width": 1200, "height": 1400})


def test_notices_name_fields_that_mend_the_reading(page, tmp_path):
    (file := tmp_path / "rows.csv").write_text("déjà vu\nun café\nà côté\n", "cp1252")
    submit(page, "Dataset", str(file))
    expect(page.get_by_role("alert")).to_contain_text("encoding with the Encoding field")
    submit(page, "Encoding", "cp1252")
    expect(heading(page).get_by_role("note")).to_contain_text(["tick No header."])
    expect(page.get_by_label("Show white space")).to_be_checked()
    page.get_by_label("No header").check()
    submit(page, "Encoding", "cp1252")
    expect(page.locator(".tfx-groups .tfx-text")).to_have_text("déjà vu")
    submit(page, "Texts to read", "2")
    expect(heading(page).get_by_role("note")).to_contain_text(["Reading stopped after 2 texts."])
    submit(page, "Texts to read", "3")
    expect(status(page)).to_have_text("Compared 3 texts.")
    expect(heading(page)).not_to_contain_text("Reading stopped")
    submit(page, "Encoding", "utf-16")
    expect(page.get_by_role("alert")).to_contain_text("is not utf-16")
    page.get_by_label("No header").uncheck()
    field(page, "Encoding").clear()
    (file := tmp_path / "table.txt").write_text("id:text\n1:a, b\n")
    field(page, "Dataset").fill(str(file))
    submit(page, "Delimiter", ":")
    expect(page.locator(".tfx-groups .tfx-text")).to_have_text("a, b")
    field(page, "Delimiter").clear()


def test_a_stuck_address_can_be_stopped_or_replaced_and_blocks_nothing(
    page, stuck, pair_files, tmp_path
):
    field(page, "Your own text").fill("The return value")
    field(page, "Your own text").press("Control+Enter")
    expect(heading(page)).to_contain_text("Your own text")
    submit(page, "Teacher", stuck)
    expect(status(page)).to_have_text(f"Loading the teacher, {stuck}…")
    expect(page.locator(".tfx-heading, .tfx-groups, .tfx-summary")).to_have_count(0)
    press(page, "Stop")
    expect(status(page)).to_have_text("Stopped.")
    submit(page, "Teacher", stuck)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    submit(page, "Teacher", unloaded := str(shutil.copy(pair_files[1], tmp_path)))
    named = [f"{name} match original" for name in (pair_files[0], unloaded)]
    expect(heading(page).locator("dd")).to_have_text([*named, "Your own text"])
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()


def test_a_link_fills_the_fields_with_text_and_runs_nothing(page, other_page, pair_files):
    text = f"{pairs.HOSTILE}\n& #a=b + 100% שלום"
    field(page, "Your own text").fill(text)
    field(page, "Your own text").press("Shift+Enter")
    expect(page.locator(".tfx-groups")).to_contain_text("שלום")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("link", name="Copy a link").click()
    expect(page.locator(".tfx-share")).to_contain_text("Copied.")
    link = page.evaluate("navigator.clipboard.readText()")
    other_page.goto(f"{link}&student_match=<b>&limit=7&no_header=1")
    expect(field(other_page, "Your own text")).to_have_value(text)
    expect(field(other_page, "Student")).to_have_value(pair_files[0])
    expect(field(other_page, "Student's match")).to_have_value("default")
    expect(field(other_page, "Texts to read")).to_have_value("7")
    expect(other_page.get_by_label("No header")).to_be_checked()
    assert other_page.locator(".tfx-status, .tfx-heading, img[src=x]").count() == 0

    assert page.url == link
    submit(page, "Student", pair_files[1])
    expect(heading(page).locator("dd").first).to_contain_text(pair_files[1])
    assert "#" not in page.url


def test_an_upload_takes_the_datasets_place_and_its_markup_stays_text(page, tmp_path):
    rows = [json.dumps({"text": text}) for text in (pairs.HOSTILE, "")]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(rows), "utf-16")
    page.get_by_label("Dataset", exact=True).fill("./earlier")
    page.locator("#upload input[type=file]").set_input_files(file)
    expect(page.get_by_label("Dataset", exact=True)).to_have_value("")
    press(page, "Load dataset")
    shown = pairs.HOSTILE.replace("\x1b", "\\x1b")
    expect(page.locator(".tfx-groups .tfx-text")).to_have_text(shown)
    expect(heading(page)).to_contain_text("rows.jsonl uploaded")
    expect(heading(page)).to_contain_text("Left out 1 row with no text. The first is at Line 2 of")
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    for span in page.locator(".tfx-groups [data-tip]").all()[:4]:
        span.hover()
    assert page.locator(".tfx img, .tfx script").count() == 0
    page.get_by_label("Dataset", exact=True).fill("./later")
    expect(page.locator("#upload")).not_to_contain_text("rows")


def test_a_visitor_waits_in_sight_and_a_replaced_run_is_never_shown(
    page, other_page, served, pair_files, tmp_path, monkeypatch
):
    # Only the owner's link opens paths.
    other_page.goto(served.link)
    slow, later = (str(shutil.copy(pair_files[0], tmp_path / name)) for name in ("slow", "later"))
    gate, open_side = threading.Event(), access.open_side

    def held_back(name, match):
        assert name != slow or gate.wait(60)
        return open_side(name, match)

    for one in other_page, page:
        field(one, "Your own text").fill("The return value")
    submit(page, "Student", pair_files[0])
    expect(heading(page).locator("dd")).to_contain_text([*pair_files, "Your own text"])
    monkeypatch.setattr(access, "open_side", held_back)
    submit(page, "Student", slow)
    expect(status(page)).to_contain_text(f"Loading the student, {slow}")
    field(other_page, "Teacher").fill(pair_files[1])
    submit(other_page, "Student", later)
    expect(status(other_page)).to_contain_text("Waiting for an earlier run")
    submit(page, "Student", pair_files[0])
    expect(heading(page)).to_contain_text(pair_files[0])
    gate.set()
    expect(heading(other_page)).to_contain_text(later)
    expect(heading(page)).to_contain_text(pair_files[0])
    expect(status(page)).to_have_text("Compared 1 text.")


def test_the_later_click_counts_even_if_it_arrives_first(page, pair_files, monkeypatch):
    held, answers, stop_for = [], [], Visit.stop_for
    monkeypatch.setattr(Visit, "stop_for", lambda *a: answers.append(stop_for(*a)) or answers[-1])
    field(page, "Your own text").fill("The return value")
    page.route("**/queue/join*", lambda route: held.append(route), times=1)
    with page.expect_request("**/queue/join*"):
        submit(page, "Student", "./earlier")
    submit(page, "Student", pair_files[1])
    expect(heading(page).locator("dd").first).to_contain_text(pair_files[1])
    held[0].continue_()
    commands.until(lambda: len(answers) == 2)
    assert answers == [True, False]
    expect(status(page)).to_have_text("Compared 1 text.")


def test_the_inspect_tab(page, encoder):
    cases = [ENCODER["texts"][i] for i in (0, 1, 3)]
    vectors = np.array([case["embedding"] for case in cases])
    wanted = np.linalg.norm(vectors[1:] - vectors[0], axis=1)
    hostile = "<img src=x onerror=alert(1)>\"'"
    page.get_by_role("tab", name="Inspect").click()
    press(page, "Inspect words")
    expect(page.get_by_role("alert")).to_contain_text("Name a model")

    field(page, "Model").fill(encoder)
    words = page.get_by_label("Words, one a line")
    words.fill("\n".join([*(case["text"] for case in cases), "", hostile, "🤦", "🤦"]))
    words.press("Shift+Enter")
    rows = page.get_by_role("table", name="Distance between words").get_by_role("row")
    expect(rows).to_have_count(6)
    expect(heading(page)).to_contain_text(f"{encoder} match original")
    expect(heading(page)).to_contain_text("Left out 1 line with a repeated word")
    cells = rows.nth(1).locator("td").all()[1:3]
    assert [cell.inner_text() for cell in cells] == [f"{value:.2f}" for value in wanted]
    heats = [cell.evaluate("c => parseFloat(c.style.getPropertyValue('--heat'))") for cell in cells]
    assert np.argmax(heats) == wanted.argmin() != np.argmin(heats)
    assert len({style(cell, "backgroundColor") for cell in cells}) == 2
    found = page.locator(".tfx-inspection")
    expect(found).to_contain_text(hostile)
    expect(found).to_contain_text("maps to the unknown token")

    words.fill("\n".join(map(str, range(40))))
    press(page, "Inspect words")
    entries = page.locator(".tfx-entries").first.locator("tr")
    entries.nth(39).scroll_into_view_if_needed()
    entries.nth(30).evaluate("row => row.scrollIntoView()")
    expect(entries.first.locator("th").first).to_be_in_viewport(ratio=0.9)
    page.locator(".tfx-heat").first.press("ArrowRight")
    expect(page.locator(".tfx-reading").first).to_contain_text("'0' and '1': ")

    words.fill("\n".join(map(str, range(101))))
    press(page, "Inspect words")
    expect(page.get_by_role("alert")).to_contain_text("takes 100 words")
    expect(found).to_have_count(0)


def test_a_stuck_inspection_can_be_stopped_or_replaced(page, encoder, stuck):
    page.get_by_role("tab", name="Inspect").click()
    page.get_by_label("Words, one a line").fill("cat")
    submit(page, "Model", stuck)
    expect(status(page)).to_have_text(f"Loading {stuck}…")
    submit(page, "Model", encoder)
    expect(heading(page)).to_contain_text(encoder)
    submit(page, "Model", stuck)
    press(page, "Stop")
    expect(status(page)).to_have_text("Stopped.")
    expect(page.locator(".tfx-inspection")).to_have_count(0)


def test_a_text_of_9000_lines_is_whole_and_drawn_only_where_it_is_seen(page):
    """The last test on the shared page, which so long a text would slow down."""
    text = "".join(f"The value {number}\n" for number in range(9000))
    paste(page, text)
    press(page, "Compare my text")
    expect(page.locator(".tfx-summary h2")).to_contain_text(f"{len(text):,} bytes")
    field(page, "Your own text").press("ControlOrMeta+A")
    assert page.locator(".tfx-groups .tfx-text").text_content() == text
    assert page.locator("#results span").count() < 5000
    # With any such element on the page, Chromium takes seconds to select all in the field.
    skipping = "all => all.filter(e => getComputedStyle(e).contentVisibility == 'auto').length"
    assert page.locator("*").evaluate_all(skipping) == 0
    page.locator(".tfx-groups [data-tip]").first.hover()
    expect(page.get_by_role("tooltip")).to_contain_text("Teacher")


def test_a_port_that_is_taken(served):
    with pytest.raises(InputError, match="Choose another --port"):
        app.running(Settings("127.0.0.1"), served.port).__enter__()
