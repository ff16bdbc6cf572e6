"""Real Chromium, driven by Playwright, and plain HTTP to a dashboard.

page = open_page(home.json("dashboard")["url"])   # any error of the page's fails the test
"""

import http.client
import os
import shutil
import ssl
from urllib.parse import urlsplit

import pytest

from rigs.needs import need
from rigs.pools import PATIENCE

_RESOLVED = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


def _launch(chromium, path, resolved=_RESOLVED):
    quiet = ["--disable-gpu", "--disable-quic", resolved]
    return chromium.launch(executable_path=path, args=quiet, env=os.environ)


def _chromium():
    need(path := shutil.which("chromium") or shutil.which("chromium-browser"), "needs chromium on the PATH")
    return path


@pytest.fixture(scope="module")
def browser():
    path = _chromium()
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = _launch(playwright.chromium, path)
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser, tmp_path):
    contexts, errors, others = [], [], []

    def heard(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            errors.append(message.text)

    def on_host(host, url):
        """Another Chromium, which is on a test host's network and reaches only that URL's machine."""
        program = tmp_path / "chromium"
        program.write_text(f'#!/bin/sh\nexec nsenter --target={host.pid} --net {_chromium()} "$@"\n')
        program.chmod(0o755)
        others.append(
            _launch(browser.browser_type, program, f"{_RESOLVED}, EXCLUDE {urlsplit(url).hostname}")
        )
        return others[-1]

    def open_page(url, host=None, **options):
        used = on_host(host, url) if host else browser
        contexts.append(used.new_context(**{"viewport": {"width": 1280, "height": 900}} | options))
        page = contexts[-1].new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("console", heard)
        page.asked = []
        page.on("request", lambda request: page.asked.append(request.url))
        page.goto(url)
        return page

    yield open_page
    for each in (*contexts, *others):
        each.close()
    assert not errors


def go(page, view):
    page.goto(f"{page.url.partition('#')[0]}#/{view}")


def fetch(link, path, method="GET", signed_in=True, **headers):
    """The status, the headers and the body. An underscore in a header's name stands for a dash."""
    url = urlsplit(link)
    if url.scheme == "https":
        connection = http.client.HTTPSConnection(url.netloc, context=ssl._create_unverified_context())
    else:
        connection = http.client.HTTPConnection(url.netloc)
    key = {"X-Hirsel-Key": url.fragment.removeprefix("key=")} if signed_in else {}
    try:
        connection.request(method, path, None, key | {k.replace("_", "-"): v for k, v in headers.items()})
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()
    finally:
        connection.close()
