import json
import subprocess
from types import SimpleNamespace

import pytest
import urllib3
from playwright.sync_api import expect

from tests.support import browser, commands, pairs, texts
from tfexport.errors import InputError
from tfexport.tools.diff import markup
from tfexport.tools.ui import app
from tfexport.tools.ui.access import Settings

pytestmark = pytest.mark.slow

WORDS = [word for word in texts.prose()[:20_000].split() if word.isascii()]
ROWS = [" ".join(WORDS[start : start + 120]) for start in range(0, 12 * 120, 120)]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def served():
    (port,) = commands.free_ports(1)
    with app.running(Settings("127.0.0.1"), port) as url:
        yield SimpleNamespace(url=url, port=port)


@pytest.fixture(scope="module")
def chromium(served):
    """After the app, which cannot start while Playwright's event loop runs in this thread."""
    with browser.chromium() as started:
        yield started


def watched(chromium, url):
    """A page, and the list of what it must not do: fail, open a dialog or reach another host."""
    page, faults = chromium.new_page(viewport={"width": 1200, "height": 1400}), []
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda r: r.url.startswith((url, "data:", "blob:")) or faults.append(r.url))
    page.goto(url)
    return page, faults


@pytest.fixture(scope="module")
def opened(chromium, served, pair_files):
    page, faults = watched(chromium, served.url)
    for label, file in zip(("Student", "Teacher"), pair_files, strict=True):
        page.get_by_label(label, exact=True).fill(file)
    return page, faults


@pytest.fixture
def page(opened):
    yield opened[0]
    assert opened[1] == []


def press(page, name):
    page.get_by_role("button", name=name).click()


def paste(page, text):
    """Playwright's `fill` types a line at a time, which takes half a minute for 100 KB."""
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_label("Your own text").focus()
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


def style(locator, name, pseudo=None):
    return locator.first.evaluate("(e, [n, p]) => getComputedStyle(e, p)[n]", [name, pseudo])


def test_load_a_dataset_page_and_hover(page, tmp_path):
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- {config_name: a, data_files: a.txt}\n"
        "- {config_name: b, data_files: b.txt}\n---\n"
    )
    (tmp_path / "a.txt").write_text("Another config")
    (tmp_path / "b.txt").write_text("\n".join(ROWS))
    page.get_by_label("Dataset", exact=True).fill(str(tmp_path))
    press(page, "Load dataset")
    expect(page.get_by_role("alert")).to_contain_text("'a', 'b'. Choose one with the Config field")
    page.get_by_label("Config", exact=True).fill("b")
    press(page, "Load dataset")
    expect(page.get_by_text("Text 1 of 10")).to_be_visible()
    expect(page.get_by_role("button", name="Previous")).to_be_disabled()
    expect(page.locator(".tfx-summary h2")).to_contain_text("12 texts")
    for button, number in ("Next", 2), ("Next", 3), ("Next", 4), ("Previous", 3):
        press(page, button)
        expect(page.get_by_text(f"Text {number} of 10")).to_be_visible()
    expect(page.locator(".tfx-groups .tfx-text")).to_have_text(ROWS[2])
    check_hovering(page, ROWS[2])

    press(page, "Tokens side by side")
    counts = [
        f"{role}: {len(pairs.byte_level(**made).encode(ROWS[2]).ids)} tokens"
        for role, made in (("Student", pairs.STUDENT), ("Teacher", pairs.TEACHER))
    ]
    expect(page.locator(".tfx-tokens b")).to_have_text(counts)
    # The chart's bars add up to one whole track.
    bars = [bar.bounding_box()["width"] for bar in page.locator(".tfx-track span").all()]
    assert sum(bars) == pytest.approx(
        page.locator(".tfx-track").first.bounding_box()["width"], abs=1
    )

    space = page.locator(".tfx-groups i")
    assert style(space, "content", "::before") == "none"
    page.get_by_label("Show white space").check()
    assert style(space, "content", "::before") == '"·"'


def test_an_upload_takes_the_datasets_place_and_its_markup_stays_text(page, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"text": pairs.HOSTILE}), "utf-16")
    page.get_by_label("Dataset", exact=True).fill("./earlier")
    page.locator("#upload input[type=file]").set_input_files(file)
    expect(page.get_by_label("Dataset", exact=True)).to_have_value("")
    press(page, "Load dataset")
    shown = pairs.HOSTILE.replace("\x1b", "\\x1b")
    expect(page.locator(".tfx-groups .tfx-text")).to_have_text(shown)
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    for span in page.locator(".tfx-groups [data-tip]").all()[:4]:
        span.hover()
    assert page.locator(".tfx img, .tfx script").count() == 0
    page.get_by_label("Dataset", exact=True).fill("./later")
    expect(page.locator("#upload")).not_to_contain_text("rows")


def test_a_text_of_100_kb_is_whole_and_laid_out_only_where_it_is_seen(page):
    text = texts.prose()[:100_000]
    paste(page, text)
    press(page, "Compare my text")
    expect(page.locator(".tfx-summary h2")).to_contain_text(f"{len(text.encode()):,} bytes")
    assert page.locator(".tfx-groups .tfx-text").text_content() == text
    last = page.locator(".tfx-groups .tfx-text > div:last-child > span:last-child")
    assert not last.evaluate("e => e.checkVisibility({contentVisibilityAuto: true})")
    page.locator(".tfx-groups .both_split").first.hover()
    expect(page.get_by_role("tooltip")).to_contain_text("Teacher")


def test_the_page_of_html_stands_alone_in_both_themes(chromium, sides, tmp_path):
    report = pairs.report(*sides, [ROWS[0], pairs.HOSTILE])
    (file := tmp_path / "diff.html").write_text(markup.page(report), "utf-8")
    page, faults = watched(chromium, file.as_uri())
    check_hovering(page, ROWS[0])
    spans = [page.locator(f".tfx-groups .{k}_split") for k in ("student", "teacher", "both")]
    assert len({style(span, "borderBottomStyle") for span in spans}) == 3
    for theme in "light", "dark":
        page.emulate_media(color_scheme=theme)
        assert all(contrast(style(s, "color"), style(s, "backgroundColor")) > 7 for s in spans)
    assert faults == []


def contrast(*colours):
    """WCAG's ratio between two `rgb(…)` colours."""

    def luminance(colour):
        shares = [int(part) / 255 for part in colour[4:-1].split(",")]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in shares]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


def test_the_command_serves_visitors_no_file_and_stops_cleanly(tmp_path):
    (secret := tmp_path / "secret.txt").write_text("private words")
    (port,) = commands.free_ports(1)
    command = [*commands.PROGRAM, "ui", "--port", str(port), "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path)
    with commands.stopped_afterwards(process):
        url = json.loads(process.stdout.readline())["url"]
        assert url == f"http://127.0.0.1:{port}/"
        config = urllib3.request("GET", url + "config").json()
        assert config["analytics_enabled"] is False
        assert urllib3.request("GET", f"{url}gradio_api/file={secret}").status == 403

        def load(host, **given):
            """Presses Load dataset as the page does, and returns all that comes back."""
            fields = {c["id"]: c["props"] for c in config["components"]}
            event = next(d for d in config["dependencies"] if len(d["inputs"]) > 8)
            given |= {"Student": "./a", "Teacher": "./b"}
            data = [given.get(fields[i]["label"], fields[i].get("value")) for i in event["inputs"]]
            body = {"data": data, "fn_index": event["id"], "session_hash": "s"}
            headers, queue = {"Host": host}, url + "gradio_api/queue/"
            joined = urllib3.request("POST", queue + "join", json=body, headers=headers)
            if joined.status != 200:
                return joined.data.decode()
            return urllib3.request("GET", queue + "data?session_hash=s", timeout=60).data.decode()

        assert "reads no files of its own" in load("proxy.example", Dataset=str(secret))
        forged = {"path": str(secret), "meta": {"_type": "gradio.FileData"}}
        reply = load("proxy.example", **{"Or a file": forged})
        assert '"success":false' in reply and "Reading the texts" not in reply
    assert process.returncode == 0


def test_a_port_that_is_taken(served):
    with pytest.raises(InputError, match="Choose another --port"):
        app.running(Settings("127.0.0.1"), served.port).__enter__()
