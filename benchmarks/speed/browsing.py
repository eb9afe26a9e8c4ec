"""Time the opening of a report. It needs the `test` extra, and Chromium on the PATH."""

import shutil
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

import commonsight
from tests.support.browser import CHROMIUM_FLAGS, THUMBNAILS_LOADED


@contextmanager
def print_duration(label):
    start = time.perf_counter()
    yield
    print(f"{label:<50}{time.perf_counter() - start:8.2f} s")


def time_report(store: Path) -> None:
    images = commonsight.open(store).images
    last = images[images["status"] == "ok"].sort_values(["category", "rank"]).iloc[-1]
    page_url = (store / "report/index.html").as_uri()
    category, last_path = last["category"], last["path"]
    largest = max(file.stat().st_size for file in store.glob("report/**/*.*"))
    print(f"  the report's largest file takes {largest / 1e6:.2f} MB")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        for label, fragment in [("the overview", ""), ("a category", f"#/category/{category}")]:
            page.goto("about:blank")
            with print_duration(f"open {label}, with its thumbnails"):
                page.goto(page_url + fragment)
                page.wait_for_function(THUMBNAILS_LOADED)
        with print_duration("search for the last file's name"):
            page.fill("#search", last_path)
            page.get_by_title(last_path, exact=True).wait_for()
