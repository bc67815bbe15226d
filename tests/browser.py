"""Chromium, for the tests of the pages and of the viewer."""

import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)  # Tests share their cores.

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")


@contextmanager
def served(results, *options):
    """The address of `pachi view`, and its process, which is killed at the end."""
    command = [sys.executable, "-m", "pachi", "view", results, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"(http\S+)/index.html", process.stdout.readline())[1], process
        finally:
            process.send_signal(signal.SIGKILL)


@contextmanager
def browser_page(*allowed, width=1280, expected="$^"):
    """A page on which no script may fail, and which may ask only for ``allowed`` addresses.

    ``expected`` matches the browser's complaints that a test provokes.
    """
    trouble, requests = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_context(viewport={"width": width, "height": 800}).new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: trouble.append(dialog.message))
        page.on("request", lambda request: requests.append(request.url))
        yield page
    assert [text for text in trouble if not re.search(expected, str(text))] == []
    assert all(url.startswith(("data:", "blob:", *allowed)) for url in requests)
