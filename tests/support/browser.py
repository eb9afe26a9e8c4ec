"""A headless browser, and helpers for the report's page."""

import os
import shutil

import pytest
lazy from playwright.sync_api import expect, sync_playwright

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# A JavaScript predicate: every image in the viewport has its thumbnail.
THUMBNAILS_LOADED = """() => {
  const visible = [...document.querySelectorAll("svg.thumbnail")]
    .filter((svg) => svg.getBoundingClientRect().top < innerHeight);
  const pending = [...document.querySelectorAll(".crops:empty")]
    .some((card) => card.getBoundingClientRect().top < innerHeight);
  return visible.length && !pending && visible.every((svg) => svg.querySelector("image[href]"));
}"""


@pytest.fixture(scope="module")
def browser():
    """Chromium, or the Firefox at $COMMONSIGHT_TEST_FIREFOX.

    The scope is one module, because Playwright's event loop occupies the main thread until it stops.
    """
    firefox_path = os.environ.get("COMMONSIGHT_TEST_FIREFOX")
    with sync_playwright() as playwright:
        if firefox_path:
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=firefox_path)
        else:
            yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)


def navigate_to(page, route):
    """Set the page's URL fragment to `#/ROUTE`."""
    page.evaluate("route => { location.hash = `#/${route}` }", route)


def get_tile_titles(page, expected_count, selector="main .grid .tile"):
    """Wait until `selector` matches `expected_count` tiles, and return their titles."""
    expect(page.locator(selector)).to_have_count(expected_count)
    return page.locator(selector).evaluate_all("tiles => tiles.map((tile) => tile.title)")


def expect_visible(locator):
    """Wait up to a minute for the first match of `locator` to be visible."""
    expect(locator.first).to_be_visible(timeout=60_000)


def record_page_errors(page, base_url, errors):
    """Append to `errors` each script error, each alert dialog, and each request outside `base_url`."""

    def check_request(request):
        if not request.url.startswith((base_url, "data:")):
            errors.append(request.url)

    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("dialog", lambda dialog: errors.append(dialog.message))
    page.on("request", check_request)
