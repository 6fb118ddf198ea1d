"""Headless Chromium, from PATH."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def chromium():
    if not (path := next(filter(None, map(shutil.which, NAMES)), None)):
        required = os.environ.get("TFEXPORT_TEST_BROWSER") == "required"
        (pytest.fail if required else pytest.skip)("install Chromium, and put it on PATH")
    with sync_playwright() as playwright:
        # No name resolves, so that Chromium's own services reach nothing.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", rules])
        yield browser
        browser.close()
