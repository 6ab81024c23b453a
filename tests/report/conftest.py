"""Fixtures that open report pages in Chromium from a `file:` URL."""

import shutil

import pytest

from helpers.browser import DESKTOP_DEVICE, wait_for_render


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable_path:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(browser):
    """Provide a function that opens an HTML file.

    The test fails if a page makes a request, logs an error, opens a dialog or is wider than its viewport.
    """
    pages = []
    errors = []

    def record_console_error(message):
        if message.type == "error":
            errors.append(message.text)

    def record_request(request):
        if not request.is_navigation_request():
            errors.append(request.url)

    def open_file(path, device=DESKTOP_DEVICE, **options):
        page = browser.new_page(**device, **options)
        pages.append(page)
        page.on("console", record_console_error)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("dialog", lambda dialog: errors.append(dialog))
        page.on("request", record_request)
        page.goto(path.as_uri())
        assert not errors, errors
        content_width = wait_for_render(page).evaluate("document.documentElement.scrollWidth")
        assert content_width <= device["viewport"]["width"]
        return page

    yield open_file
    for page in pages:
        page.close()
    assert not errors, errors
