"""What was typed outlives a reload, a lost connection and a restart of the app."""

import json
import os
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support import browser, commands, pairs
from tests.support.browser import field, press

pytestmark = pytest.mark.slow

expect.set_options(timeout=30_000)


@contextmanager
def running_app(port, uploads):
    """`tfexport ui`, and the link that it prints."""
    command = [*commands.PROGRAM, "ui", "--port", str(port), "--json"]
    env = os.environ | {"GRADIO_TEMP_DIR": str(uploads)}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=env)
    with commands.stopped_afterwards(process):
        yield json.loads(process.stdout.readline())["url"]


def test_the_fields_the_upload_and_the_tab_are_kept(pair_files, tmp_path):
    on_diff = {"Student": pair_files[0], "Teacher": pair_files[1], "Column": "text"}
    on_diff |= {"Your own text": f"{pairs.HOSTILE}\nשלום", "Texts to read": "7"}
    on_inspect = {"Model": "org/encoder", "Words, one a line": "cat\ndog"}
    (file := tmp_path / "rows.csv").write_text("text\nThe return value\n")
    (port,) = commands.free_ports(1)

    def check_and_open_diff(page):
        expect(page.get_by_role("tab", name="Inspect")).to_have_attribute("aria-selected", "true")
        for label, value in on_inspect.items():
            expect(page.get_by_label(label)).to_have_value(value)
        page.get_by_role("tab", name="Diff").click()
        for label, value in on_diff.items():
            expect(field(page, label)).to_have_value(value)
        expect(page.locator("#upload")).to_contain_text("rows")

    with browser.chromium() as chromium:
        page = chromium.new_page()
        with running_app(port, tmp_path / "uploads") as link:
            page.goto(link)
            for label, value in on_diff.items():
                field(page, label).fill(value)
            page.locator("#upload input[type=file]").set_input_files(file)
            expect(page.locator("#upload a[download]")).to_be_visible()
            page.context.set_offline(True)
            page.get_by_role("tab", name="Inspect").click()
            for label, value in on_inspect.items():
                page.get_by_label(label).fill(value)
            page.wait_for_function("sessionStorage.tfexport.includes('dog')")
            page.context.set_offline(False)
            page.reload()
            check_and_open_diff(page)
            press(page, "Load dataset")
            expect(page.locator(".tfx-groups .tfx-text")).to_have_text("The return value")
            page.get_by_role("tab", name="Inspect").click()

        with running_app(port, tmp_path / "uploads") as link:
            page.goto(link)
            check_and_open_diff(page)
            for upload in (tmp_path / "uploads").rglob("rows.csv"):
                upload.unlink()
            press(page, "Load dataset")
            expect(page.get_by_role("alert")).to_contain_text("no longer has rows.csv")
