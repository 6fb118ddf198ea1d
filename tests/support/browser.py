"""Headless Chromium, from PATH, and ways to drive and measure a page."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, NAMES)), None)
    assert path, "install Chromium, and put it on PATH"
    with sync_playwright() as playwright:
        # No name resolves, so that Chromium's own services reach nothing.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", rules])
        yield browser
        browser.close()


def watched(chromium, url):
    """A page, and the list of what it must not do: fail, open a dialog or reach another host."""
    page, faults = chromium.new_page(viewport={"width": 1200, "height": 1400}), []
    home = url.partition("?")[0]
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda r: r.url.startswith((home, "data:", "blob:")) or faults.append(r.url))
    page.goto(url)
    # With no GPU, drawing a progress bar's animation takes a core from the app.
    page.evaluate("""() => document.head.append(Object.assign(
      document.createElement("style"), {textContent: "progress { visibility: hidden !important }"}
    ))""")
    return page, faults


def press(page, name):
    page.get_by_role("button", name=name).click()


def style(locator, name, pseudo=None):
    return locator.first.evaluate("(e, [n, p]) => getComputedStyle(e, p)[n]", [name, pseudo])


def contrast(*colours):
    """WCAG's ratio between two `rgb(…)` colours."""

    def luminance(colour):
        shares = [int(part) / 255 for part in colour[4:-1].split(",")]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in shares]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


def field(page, label):
    return page.get_by_label(label, exact=True)


def lefts(element, letters):
    """How far from the left each of these letters is drawn, where it first occurs."""
    script = """(element, letters) => [...letters].map((letter) => {
      const nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
      while (nodes.nextNode() && !nodes.currentNode.data.includes(letter));
      const range = new Range(), at = nodes.currentNode.data.indexOf(letter);
      range.setStart(nodes.currentNode, at);
      range.setEnd(nodes.currentNode, at + 1);
      return range.getBoundingClientRect().left;
    })"""
    return element.evaluate(script, letters)


def overflowing(page, selector):
    """The elements that are wider inside than out, or that reach past the window."""
    script = """(elements) => elements
      .filter((e) => e.scrollWidth > e.clientWidth || e.getBoundingClientRect().right > innerWidth)
      .map((e) => e.textContent.trim().slice(0, 40))"""
    return page.locator(selector).evaluate_all(script)
