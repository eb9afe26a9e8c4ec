"""The review, in a real browser against its real server."""

import re
from contextlib import ExitStack, suppress

import pandas as pd
import pytest
from playwright.sync_api import expect

import commonsight
from commonsight.errors import BusyError
from commonsight.storage.lock import lock_store
from commonsight.storage.store import Store
from tests.support.browser import get_tile_titles, navigate_to, record_page_errors
from tests.support.processes import wait_until
from tests.support.stores import MARKUP

expect.set_options(timeout=15_000)

BOX_COLUMNS = ["x0", "y0", "x1", "y1"]


@pytest.fixture
def open_review(browser, review_url):
    """A function that opens a tab. Any script error or request to another server fails the test."""
    errors = []

    def open_page(route=""):
        page = pages.enter_context(browser.new_page(viewport={"width": 1300, "height": 900}))
        record_page_errors(page, review_url, errors)
        page.goto(f"{review_url}#/{route}")
        return page

    with ExitStack() as pages:
        yield open_page
    # A learning job deletes data files that a tab may be loading. The page recovers from that.
    assert not [error for error in errors if "is missing" not in error]


def load_result(store):
    """Return the `Result` of `store` with its tables loaded, at a time when no run can replace them."""

    def load_under_lock():
        with suppress(BusyError), lock_store(Store(str(store))):
            result = commonsight.open(store)
            assert min(len(result.images), len(result.objects)) > 0
            return result

    return wait_until(load_under_lock)


def read_ranked_paths(store, category):
    images = load_result(store).images
    return images.query("status == 'ok' and category == @category").sort_values("rank").path.tolist()


def expect_saved(page, summary):
    expect(page.get_by_role("alert")).to_contain_text(f"{summary}. Saved.")


def wait_until_learned(page, store):
    """Wait until `page` shows results that include every edit of `store`, and no job is active."""
    page_state = page.evaluate_handle('import("#page/state.js").then((module) => module.state)')
    page.wait_for_function(
        """([state, corrections]) =>
            state.summary.corrections === corrections && !document.querySelector("#job-status > *")""",
        arg=[page_state, commonsight.open(store).snapshot.corrections.log_hash],
    )


def drag_on_image(page, start, end):
    """Drag the pointer in the box editor from `start` to `end`, which are in the image's pixels."""
    to_screen_point = """([x, y]) => {
        const matrix = document.querySelector(".canvas").getScreenCTM();
        const point = new DOMPoint(x, y).matrixTransform(matrix);
        return [point.x, point.y];
    }"""
    page.mouse.move(*page.evaluate(to_screen_point, [int(coordinate) for coordinate in start]))
    page.mouse.down()
    page.mouse.move(*page.evaluate(to_screen_point, end), steps=2)
    page.mouse.up()


def test_two_tabs_move_drop_confirm_and_undo(open_review, store_copy):
    paths = read_ranked_paths(store_copy, 0)
    off_topic_path = commonsight.open(store_copy).images.query("status == 'off_topic'").path.iloc[0]
    page = open_review("category/0")
    second_page = open_review("off_topic")
    page.get_by_title(paths[-3]).click()
    page.get_by_title(paths[-1]).click(modifiers=["Shift"])
    expect(page.locator(".selection")).to_contain_text("3 selected")
    page.keyboard.press("m")
    page.keyboard.type(MARKUP + "\n")
    expect_saved(page, f"Moved 3 images to {MARKUP}")
    assert load_result(store_copy).images.set_index("path")["name"][paths[-3:]].tolist() == [MARKUP] * 3

    # A list that is rendered again loses the focus, so let the tab receive the first edit before using it.
    wait_until_learned(second_page, store_copy)
    second_page.get_by_title(off_topic_path).focus()
    for key in ("Space", "k"):
        second_page.keyboard.press(key)
    expect_saved(second_page, "Kept 1 image")
    navigate_to(page, "category/1")
    wait_until_learned(page, store_copy)
    dropped_path = read_ranked_paths(store_copy, 1)[0]
    page.get_by_title(dropped_path).click()
    page.keyboard.press("Delete")
    expect_saved(page, "Dropped 1 image")
    wait_until_learned(page, store_copy)
    expect(page.get_by_title(dropped_path)).to_have_count(0)
    results = pd.read_csv(store_copy / "results.csv").set_index("path")
    assert results.status[[off_topic_path, dropped_path]].tolist() == ["ok", "off_topic"]
    assert results["name"][paths[-1]] == MARKUP

    second_page.get_by_role("link", name="History").click()
    second_page.locator(".history div", has_text="Dropped").get_by_role("button").click()
    expect_saved(second_page, "Undid: Dropped 1 image")
    expect(page.get_by_title(dropped_path)).to_be_visible()


def test_categories_are_named_merged_split_dropped_and_exported(open_review, store_copy, tmp_path):
    page = open_review("category/2")
    page.get_by_label("Name", exact=True).fill("toy")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("toy")
    navigate_to(page, "category/1")
    expect(page.locator("h1")).to_have_text("Category 1")
    page.get_by_label("Merge into").select_option(label="toy")
    expect(page.locator(".title")).to_contain_text("32 images")
    subcategory_card = page.locator(".subcategories .card").nth(1)
    subcategory_card.click()
    split_count = int(re.search(r"(\d+) images", subcategory_card.inner_text())[1])
    page.get_by_text("Split off part 1").click()
    expect_saved(page, "Split toy")
    wait_until_learned(page, store_copy)
    expect(page.locator("h1")).to_have_text("3 categories in 54 images")
    assert load_result(store_copy).categories.images.tolist() == [16, 32 - split_count, split_count]
    navigate_to(page, "category/0")
    page.get_by_text("Drop the category").click()
    expect(page.locator("h1")).to_have_text("2 categories in 54 images")

    page.locator(".card", has_text="toy").click()
    page.get_by_role("textbox", name="Folder").fill(str(tmp_path / "set"))
    page.get_by_role("button", name="Export").click()
    expect(page.get_by_role("alert")).to_contain_text("Wrote 32 images")
    assert '"toy"' in (tmp_path / "set/data.yaml").read_text()


def test_boxes_are_drawn_resized_relabelled_and_deleted(open_review, store_copy):
    image = commonsight.open(store_copy).images.query("category == 0 and rank == 1").iloc[0]
    page = open_review("category/0")
    stale_page = open_review("category/0")
    for tab in (page, stale_page):
        tab.get_by_title(image.path).hover()
        tab.get_by_title(image.path).locator(".open-button").click()
        expect(tab.locator(".canvas circle")).to_have_count(4)

    def read_saved_boxes(edit_count):
        """Wait for edit number `edit_count`, and return the image's boxes, each with its category's name."""
        expect_saved(page, "on an image")
        page.get_by_label("Dismiss").click()
        result = load_result(store_copy)
        assert len(result.corrections) == edit_count
        return result.objects[result.objects.path == image.path][["name", *BOX_COLUMNS]].to_numpy().tolist()

    drag_on_image(page, (image.x0, image.y0), [20, 30])
    main_box = ["", 20, 30, image.x1, image.y1]
    assert read_saved_boxes(1) == [main_box]
    page.get_by_label("Zoom in").click()
    visible_width = float(page.locator(".canvas").get_attribute("viewBox").split()[2])
    assert visible_width == pytest.approx(image.width / 1.5)
    drag_on_image(page, (150, 120), [100, 100])
    assert read_saved_boxes(2) == [main_box, ["", 100, 100, 150, 120]]
    page.get_by_label("The box's category").fill("wheel")
    page.keyboard.press("Enter")
    assert read_saved_boxes(3) == [main_box, ["wheel", 100, 100, 150, 120]]

    drag_on_image(stale_page, (5, 5), [15, 15])
    expect(stale_page.get_by_role("alert")).to_contain_text(
        "Not saved: this image's boxes were changed elsewhere"
    )
    page.get_by_text("Delete the box").click()
    assert read_saved_boxes(4) == [main_box]


def test_queue_and_searches_list_images(open_review, true_labels):
    page = open_review("queue")
    assert set(true_labels[get_tile_titles(page, 52)[:4]]) >= {"car", "fish", "house"}
    page.get_by_title(true_labels.index[true_labels == "house"][0]).click()
    page.get_by_text("Find similar").click()
    expect(page.locator("h1")).to_have_text("Similar")
    assert set(true_labels[get_tile_titles(page, 52)[:10]]) == {"house"}
    page.fill("#search", "a boat")
    page.get_by_text("Find images that show").click()
    expect(page.get_by_role("button", name="Make the index")).to_be_visible()


def test_page_shows_a_failed_job_even_after_a_reload(open_review, learning_failures, store_copy):
    learning_failures.append(RuntimeError(MARKUP))
    page = open_review("category/0")
    tile = page.get_by_title(read_ranked_paths(store_copy, 0)[0])
    tile.click()
    page.keyboard.press("Delete")
    expected_message = f"Learning failed: internal error (RuntimeError: {MARKUP})"
    expect(page.get_by_role("alert")).to_contain_text(expected_message)
    page.reload()
    expect(page.locator("#job-status")).to_contain_text(expected_message)
    expect(tile).to_contain_text("Dropped")
