"""The static report, opened from a `file:` URL in a real browser."""

import contextlib
import json
import math
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import commonsight
from commonsight.catalog.snapshot import Snapshot
from commonsight.catalog.tables import write_partition
from commonsight.report import contents, packs
from commonsight.report.keys import compute_image_keys
from commonsight.storage.manifest import write_manifest
from commonsight.storage.store import Store
from commonsight.synthetic import draw_collection
from tests.support.browser import THUMBNAILS_LOADED, get_tile_titles, navigate_to, record_page_errors
from tests.support.stores import MARKUP, replace_tables, write_report

expect.set_options(timeout=15_000)

BASE64_WEBP_PREFIX = b'"UklGR'
# Resolves after the events that are already queued, such as a dialog's `close`, have been dispatched.
WAIT_TWO_FRAMES = "new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))"


@pytest.fixture
def open_report(browser):
    """A function that opens a store's report. A script error or an external request fails the test."""
    errors = []

    def open_page(store, route="", context=None, **page_options):
        page = pages.enter_context((context or browser).new_page(**page_options))
        report_url = (store / "report").as_uri()
        page.set_default_timeout(15_000)
        record_page_errors(page, report_url, errors)
        page.on("console", lambda message: errors.append(message.text))
        if route == "image":
            route += "/" + compute_image_keys(Snapshot.open(str(store)).images.sort_values("rank")).iloc[0]
        page.goto(f"{report_url}/index.html#/{route}")
        return page

    with contextlib.ExitStack() as pages:
        yield open_page
    assert not errors


def rewrite_report(store):
    write_report(Snapshot.open(str(store)))


def read_summary(store):
    return json.loads((store / "report/contents.json").read_text())


def list_data_files(store):
    return sorted((store / "report/data").iterdir())


def read_ranked_images(store, category):
    images = commonsight.open(store).images
    return images.query("status == 'ok' and category == @category").sort_values("rank")


def set_threshold_to_median(page, store, category):
    """Move the slider to the median score of `category`, and return that threshold."""
    threshold = round(read_ranked_images(store, category).score.median(), 3)
    page.get_by_label("Least score").fill(str(threshold))
    return threshold


def test_summary_has_the_keys_that_the_page_declares(finished_store):
    summary = read_summary(finished_store)
    declarations = (Path(contents.__file__).parent / "page/types.d.ts").read_text("utf-8")

    def list_fields(interface):
        body = re.search(rf"interface {interface} .*?^}}", declarations, re.DOTALL | re.MULTILINE)[0]
        return set(re.findall(r"^  (\w+):", body, re.MULTILINE))

    assert set(summary) == list_fields("Summary")
    assert set(summary["columns"]) == list_fields("ImageRow")
    assert set(summary["categories"][0]) == list_fields("Category") | list_fields("RowRange")


def test_overview_shows_categories_map_and_other_statuses(open_report, finished_store):
    page = open_report(finished_store)
    page.wait_for_function(THUMBNAILS_LOADED)
    expect(page.locator("h1")).to_have_text("3 categories in 54 images")
    expect(page.locator(".card")).to_have_count(3)

    x, y = next((x, y) for x, y, _, category in read_summary(finished_store)["map"] if category == 1)
    bounds = page.locator(".map canvas").bounding_box()
    page.mouse.click(
        bounds["x"] + bounds["width"] * (0.08 + 0.84 * x), bounds["y"] + bounds["height"] * (0.09 + 0.85 * y)
    )
    expect(page.locator("dialog dl")).to_contain_text("Category 1")

    for image in commonsight.open(finished_store).images.query("status != 'ok'").itertuples():
        navigate_to(page, image.status)
        expect(page.locator("main").get_by_title(image.path)).to_contain_text(image.reason)


def test_subcategory_and_off_topic_group_cards_filter_the_list(open_report, store_copy):
    images = Snapshot.open(str(store_copy)).images
    images["subcategory"] = images.groupby("status").cumcount() % 2
    replace_tables(store_copy, images=images)
    rewrite_report(store_copy)
    for route, condition in (("category/0", "category == 0"), ("off_topic", "category.isna()")):
        listed_images = images.query(f"status in ['ok', 'off_topic'] and {condition}")
        subcategory_images = listed_images[listed_images.subcategory == 1]
        page = open_report(store_copy, route)
        page.locator(".subcategories .card").nth(1).click()
        assert set(get_tile_titles(page, len(subcategory_images))) == set(subcategory_images.path)
        page.locator(".subcategories .card").nth(1).click()
        assert set(get_tile_titles(page, len(listed_images))) == set(listed_images.path)


def test_map_points_are_nearest_to_their_category_centroid(finished_store):
    points = pd.DataFrame(read_summary(finished_store)["map"], columns=["x", "y", "id", "category"]).dropna()
    centroids = points.groupby("category")[["x", "y"]].mean()
    nearest = [((centroids - [point.x, point.y]) ** 2).sum(axis=1).idxmin() for point in points.itertuples()]
    assert (points.category == nearest).mean() > 0.95


def test_slider_fades_images_below_the_threshold(open_report, finished_store):
    images = read_ranked_images(finished_store, 1)
    page = open_report(finished_store, "category/1")
    assert get_tile_titles(page, len(images)) == images.path.tolist()
    box = page.locator(".tile rect.box").first
    assert [int(box.get_attribute(name)) for name in "xy"] == images[["x0", "y0"]].iloc[0].tolist()

    threshold = set_threshold_to_median(page, finished_store, 1)
    included_paths = images.path[images.score >= threshold].tolist()
    expect(page.locator("#included-count")).to_have_text(f"keeps {len(included_paths)} of {len(images)}")
    page.get_by_text("Least certain first").click()
    expect(page.locator(".tile").first).to_have_attribute("title", images.path.iloc[-1])
    page.reload()
    assert get_tile_titles(page, len(included_paths), ".tile:not(.excluded)") == included_paths[::-1]


@pytest.mark.parametrize("scope", ["All categories", "Only this category"])
def test_export_command_writes_exactly_the_unfaded_images_and_boxes(
    open_report, two_object_store, scope, run_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    store, _ = two_object_store
    rewrite_report(store)
    page = open_report(store, "category/0")
    set_threshold_to_median(page, store, 0)
    page.get_by_label("Export as").select_option("parquet")
    page.get_by_label(scope).check()
    assert run_cli(*shlex.split(page.inner_text("#export-command"))[1:])[0] == 0

    exported = pd.read_parquet("dataset/images.parquet")
    assert set(exported.category) == ({0, 1, 2} if scope == "All categories" else {0})
    exported = exported.query("category == 0")
    unfaded_paths = get_tile_titles(page, len(exported), ".tile:not(.excluded)")
    assert set(unfaded_paths) == set(exported.path) < set(read_ranked_images(store, 0).path)
    box_count = int(exported.objects.map(len).sum())
    assert box_count == len(exported) + (scope == "All categories")
    expect(page.locator(".tile:not(.excluded) rect.box:visible")).to_have_count(box_count)


def test_thresholds_are_shared_between_tabs(open_report, browser, finished_store):
    with browser.new_context() as context:
        first_tab = open_report(finished_store, "category/2", context)
        second_tab = open_report(finished_store, "category/0", context)
        set_threshold_to_median(first_tab, finished_store, 2)
        expect(second_tab.locator("#export-command")).to_contain_text("--min-score 2=")
        set_threshold_to_median(second_tab, finished_store, 0)
        both_thresholds = re.compile("--min-score 2=.* --min-score 0=")
        expect(first_tab.locator("#export-command")).to_contain_text(both_thresholds)
        first_tab.get_by_text("Clear 2 cuts").click()
        expect(second_tab.locator("#export-command")).not_to_contain_text("--min-score")


def test_run_that_merges_categories_keeps_links_lists_moves_and_drops_thresholds(
    open_report, browser, store_copy, collection, client
):
    rewrite_report(store_copy)
    image = read_ranked_images(store_copy, 2).iloc[3]
    with browser.new_context() as context:
        page = open_report(store_copy, "category/2", context)
        set_threshold_to_median(page, store_copy, 2)
        expect(page.locator("#export-command")).to_contain_text("--min-score 2=")
        page.get_by_title(image.path).click()
        expect(page.locator("dialog")).to_contain_text(image.path)
        image_route = page.url.partition("#/")[2]

        result = commonsight.discover(collection, store_copy, client=client, categories=1)
        [category] = result.categories.category
        export_command = open_report(store_copy, f"category/{category}", context).locator("#export-command")
        expect(export_command).to_have_text(re.compile("dataset$"))
    expect(open_report(store_copy, image_route).locator("dialog")).to_contain_text(image.path)
    assert len(get_tile_titles(open_report(store_copy, "moved"), result.changes.recategorised)) >= 16


def test_back_restores_the_list_and_the_scroll_position(open_report, finished_store):
    page = open_report(finished_store, "category/0", viewport={"width": 700, "height": 500})
    last_tile = page.locator("main").get_by_title(read_ranked_images(finished_store, 0).path.iloc[-1])
    last_tile.click()
    expect(page.locator("dialog")).to_be_visible()
    scroll_top = page.evaluate("scrollY")
    assert scroll_top > 0

    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    expect(last_tile).to_be_in_viewport()
    assert page.evaluate("scrollY") == scroll_top

    navigate_to(page, "off_topic")
    expect(page.locator("main h1")).to_have_text("Off-topic")
    page.go_back()
    expect(last_tile).to_be_in_viewport()
    assert page.evaluate("scrollY") == scroll_top


@pytest.mark.parametrize("delayed_file", ["index", "predictions"])
def test_back_while_an_image_is_loading_leaves_the_dialog_closed(open_report, fake_store, delayed_file):
    page = open_report(fake_store, "category/0")
    page.wait_for_function(THUMBNAILS_LOADED)
    image = page.evaluate(
        'import("#page/grids.js").then((grids) => grids.getTileImage(document.querySelector(".tile")))'
    )
    file_name = read_summary(fake_store)["index"][0] if delayed_file == "index" else image["findings"]
    # A data file starts loading when its script element is appended, so withhold that element.
    paused_load = page.evaluate_handle(
        """(fileName) => {
            const pausedLoad = {};
            const append = document.head.append.bind(document.head);
            document.head.append = (script) => {
                if (script.src.includes(fileName)) pausedLoad.resume = () => append(script);
                else append(script);
            };
            return pausedLoad;
        }""",
        file_name,
    )
    page.locator(".tile").first.click()
    page.wait_for_function("pausedLoad => 'resume' in pausedLoad", arg=paused_load)
    page.evaluate("new Promise((resolve) => { onhashchange = () => resolve(); history.back(); })")
    paused_load.evaluate("pausedLoad => pausedLoad.resume()")
    # This load starts after the click's and needs the same files, so it finishes after the click's.
    page.evaluate(
        """async (key) => {
            const { loadImageByKey } = await import("#page/data.js");
            const { renderEvidence } = await import("#page/details.js");
            await renderEvidence(await loadImageByKey(key));
        }""",
        image["key"],
    )
    page.evaluate(WAIT_TWO_FRAMES)
    assert not page.locator("dialog").is_visible()
    assert page.url.endswith("#/category/0")


def test_late_close_event_does_not_cancel_the_next_image(open_report, fake_store):
    page = open_report(fake_store, "category/0")
    paths = read_ranked_images(fake_store, 0).path.tolist()
    page.get_by_title(paths[0]).click()
    expect(page.locator("dialog")).to_be_visible()
    # Click another tile in the same task in which Back closes the dialog, so before the `close` event.
    # A synthetic `close` event then arrives while that image is certain to be loading.
    page.evaluate(
        """new Promise((resolve) => {
            addEventListener("hashchange", () => {
                document.querySelectorAll("main .tile")[1].click();
                document.querySelector("dialog").dispatchEvent(new Event("close"));
                resolve();
            }, { once: true });
            history.back();
        })"""
    )
    expect(page.locator("dialog[open]")).to_contain_text(paths[1])
    page.evaluate(WAIT_TWO_FRAMES)
    assert "#/category/0?" in page.evaluate("location.hash")


def test_search_counts_matches_ignores_accents_and_accepts_an_absolute_path(open_report, edge_case_dataset):
    page = open_report(edge_case_dataset.store)
    for query, expected_count in (("tûrned", 5), (f"{edge_case_dataset.directory}/crawl/b/", 1)):
        page.fill("#search", query)
        expect(page.locator("#match-count")).to_contain_text(f"{expected_count} path")
        expect(page.locator("main .tile")).to_have_count(expected_count)


def test_categories_with_one_name_share_a_card_and_duplicates_show_their_original(open_report, store_copy):
    images = commonsight.name(store_copy, 0, "toy").name(2, "toy").images
    page = open_report(store_copy)
    expect(page.locator(".map-label")).to_have_count(3)
    expect(page.locator(".card")).to_have_count(2)
    page.locator(".card", has_text="toy").click()
    expect(page.locator("main .tile")).to_have_count(32)

    pair = images.dropna(subset="duplicate_of").iloc[0][["path", "duplicate_of"]].tolist()
    page.get_by_role("link", name="Duplicates").click()
    assert get_tile_titles(page, 2) == pair
    page.get_by_title(pair[1]).click()
    assert set(get_tile_titles(page, 2, "dialog .tile")) == set(pair)


def test_keyboard_navigates_to_an_image_and_its_evidence(open_report, finished_store):
    page = open_report(finished_store)
    page.wait_for_function(THUMBNAILS_LOADED)
    category = int(page.locator(".card").nth(1).get_attribute("href").split("/")[-1])
    paths = read_ranked_images(finished_store, category).path.tolist()
    for key in ("ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert get_tile_titles(page, len(paths)) == paths
    page.get_by_title(paths[0]).focus()
    for key in ("ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("dialog")).to_contain_text(paths[1])
    for caption in ("Object mask", "Reward"):
        overlay = page.locator("figure", has_text=caption).locator("image[href^='data:image/png']")
        expect(overlay.first).to_be_visible()
    expect(page.locator(".pair line").nth(5)).to_be_attached()

    page.keyboard.press("ArrowRight")
    expect(page.locator("dialog")).to_contain_text(paths[2])
    page.keyboard.press("Escape")
    expect(page.get_by_title(paths[2])).to_be_focused()
    expect(page).to_have_url(re.compile(f"#/category/{category}$"))
    page.keyboard.press("/")
    page.keyboard.type("COPY")
    assert get_tile_titles(page, 1)[0].endswith("0-copy.jpg")


def test_names_are_escaped_and_show_without_a_run(open_report, edge_case_dataset, tmp_path, run_cli):
    store = shutil.copytree(edge_case_dataset.store, tmp_path / "it's </script><!-- $(x)")
    rewrite_report(store)
    name = f"-</script>{MARKUP}$(x)"
    page = open_report(store, "category/0")
    page.get_by_label("Name", exact=True).fill(name)
    assert run_cli(*shlex.split(page.inner_text("#name-command"))[1:])[0] == 0
    page.reload()
    expect(page.locator("h1")).to_have_text(name)

    page.fill("#search", MARKUP)
    expect(page.locator("#match-count")).to_have_text("1 path")
    page.get_by_title(f"crawl/{MARKUP}.jpg").click()
    expect(page.locator("dialog h1")).to_have_text(f"{MARKUP}.jpg")
    assert page.locator("img").count() == 0


def test_secondary_object_is_drawn_and_listed_under_its_category(open_report, two_object_store):
    store, path = two_object_store
    rewrite_report(store)
    page = open_report(store, "category/1")
    page.get_by_text("Also seen in 1 other image").click()
    assert get_tile_titles(page, 1) == [path]
    expect(page.locator(".tile rect.box")).to_have_count(2)


@pytest.mark.parametrize("route", ["", "category/0", "image"])
def test_page_fits_a_narrow_viewport_and_follows_the_colour_scheme(
    open_report, browser, finished_store, route
):
    if browser.browser_type.name != "chromium":
        pytest.skip("only Chromium emulates prefers-color-scheme")
    page = open_report(finished_store, route, viewport={"width": 340, "height": 640}, color_scheme="dark")
    container = page.locator("dialog" if route == "image" else "main")
    container.locator("svg.thumbnail image").first.wait_for()
    for selector in ("html", "dialog"):
        assert page.locator(selector).evaluate("element => element.scrollWidth") <= 340
    background_red = "parseInt(getComputedStyle(document.body).backgroundColor.slice(4))"
    assert page.evaluate(background_red) < 40
    page.locator("#theme").dispatch_event("click")  # An open dialog blocks the pointer.
    assert page.evaluate(background_red) > 220


def test_second_run_lists_new_images_and_reuses_thumbnail_files(
    open_report, fake_store_copy, client, tmp_path
):
    store = fake_store_copy
    commonsight.name(store, 0, "named earlier")
    thumbnail_files = [file for file in list_data_files(store) if BASE64_WEBP_PREFIX in file.read_bytes()]
    modification_times = [file.stat().st_mtime_ns for file in thumbnail_files]
    new_directory = draw_collection(tmp_path / "more", 1, seed=5, junk=0, flaws=False)
    commonsight.discover(new_directory, store, client=client)

    page = open_report(store)
    expect(page.locator("main")).to_contain_text("3 images added")
    expect(page.locator(".card", has_text="named earlier")).to_be_visible()
    page.get_by_role("link", name="New", exact=True).click()
    expect(page.locator("h1")).to_have_text("New since the last run")
    assert sorted(get_tile_titles(page, 3)) == sorted(map(str, new_directory.iterdir()))
    assert [file.stat().st_mtime_ns for file in thumbnail_files] == modification_times != []


def test_failed_rewrite_keeps_the_old_report_and_the_next_deletes_unused_files(
    open_report, store_copy, monkeypatch
):
    snapshot = Snapshot.open(str(store_copy))
    removed_paths = snapshot.images.path[snapshot.images.category == 0]
    images = snapshot.images.drop(removed_paths.index).reset_index(drop=True)
    objects = snapshot.objects[~snapshot.objects.path.isin(removed_paths)]
    replace_tables(store_copy, images=images, objects=objects)
    original_write = Store.write

    def fail_on_index_html(store, name, *arguments, **options):
        if name.endswith("index.html"):
            raise OSError("disk full")
        original_write(store, name, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", fail_on_index_html)
        with pytest.raises(OSError, match="disk full"):
            rewrite_report(store_copy)
    page = open_report(store_copy)
    page.wait_for_function(THUMBNAILS_LOADED)
    expect(page.locator(".card")).to_have_count(3)
    page.close()

    rewrite_report(store_copy)
    files_after_retry = list_data_files(store_copy)
    shutil.rmtree(store_copy / "report")
    rewrite_report(store_copy)
    assert list_data_files(store_copy) == files_after_retry
    thumbnail_count = sum(file.read_bytes().count(BASE64_WEBP_PREFIX) for file in files_after_retry)
    assert thumbnail_count == images.digest.nunique()


def replicate_store(snapshot, min_image_count, directory):
    """Write a store of copies of `snapshot` in `directory`, and return its snapshot.

    Scores are perturbed, so that images of consecutive ranks are in different shards.
    """
    store = Store(str(directory))
    generator = np.random.default_rng(0)
    shards = {}
    image_tables = []
    object_tables = []
    for copy_index in range(math.ceil(min_image_count / len(snapshot.images))):
        for shard, predictions_key in snapshot.manifest.shards.items():
            shards[f"{shard}-{copy_index}"] = f"{predictions_key}-{copy_index}"
            for block in (shard, predictions_key):
                source = Path(snapshot.store.root, block)
                shutil.copytree(source, directory / f"{block}-{copy_index}", copy_function=os.link)
        images = snapshot.images
        prefix = f"copy-{copy_index}/"
        image_tables.append(
            images.assign(
                path=prefix + images.path,
                duplicate_of=prefix + images.duplicate_of,
                shard=images.shard + f"-{copy_index}",
                score=images.score * generator.uniform(0.8, 1, len(images)),
            )
        )
        object_tables.append(snapshot.objects.assign(path=prefix + snapshot.objects.path))
    shutil.copytree(Path(snapshot.store.root, "models"), directory / "models")
    images = pd.concat(image_tables, ignore_index=True)
    objects = pd.concat(object_tables, ignore_index=True)
    ranks = images[images.status == "ok"].groupby("category").score.rank("first", ascending=False)
    images["rank"] = ranks.astype("Int64")
    tables = {"images": [write_partition(store, images)], "objects": [write_partition(store, objects)]}
    write_manifest(store, replace(snapshot.manifest, tables=tables, shards=shards))
    return Snapshot.open(store.url)


def test_long_table_is_paginated_and_loaded_on_demand(open_report, finished_store, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "PAGE_SIZE", 50)
    snapshot = replicate_store(Snapshot.open(str(finished_store)), 1000, tmp_path)
    write_report(snapshot)
    report_bytes = sum(file.stat().st_size for file in tmp_path.glob("report/**/*.*"))
    assert report_bytes < 7_500 * len(snapshot.images)

    paths = read_ranked_images(tmp_path, 2).path.tolist()
    page = open_report(tmp_path, "category/2")
    assert get_tile_titles(page, 60) == paths[:60]
    requested_files = set()
    page.on("request", lambda request: requested_files.add(Path(request.url).stem))
    page.reload()
    expect(page.locator("main .tile")).to_have_count(60)
    table_files = read_summary(tmp_path)["pages"]
    assert 0 < len(requested_files.intersection(table_files)) <= 7 < len(table_files)

    page.keyboard.press("End")
    assert get_tile_titles(page, 120) == paths[:120]
    page.fill("#search", paths[-1])
    assert get_tile_titles(page, 1) == paths[-1:]


def test_store_with_no_category_has_a_report(open_report, client, tmp_path):
    (tmp_path / "a.jpg").write_text("")
    result = commonsight.discover([tmp_path / "a.jpg"], tmp_path / "store", client=client, features="fake")
    page = open_report(tmp_path / "store", "image")
    expect(page.locator("dialog")).to_contain_text("the file is empty")
    expect(page.locator("main")).to_contain_text("No category was found")
    assert "0 categories" in result._repr_html_()


def test_keypoint_patches_are_drawn_as_dots_and_form_a_mask(open_report, collection, client, tmp_path):
    files = sorted(collection.iterdir())[:16]
    result = commonsight.discover(files, tmp_path / "store", client=client, features="sift", categories=1)
    path = result.images.query("rank == 1").path.item()
    predictions = result.findings(path)
    mask = result.mask(path)
    x, y = (predictions.frames[predictions.instance >= 0, :, 2] * max(mask.shape)).astype(int).T
    # The mask follows the object's edges, and some patches lie across them.
    assert mask[y, x].mean() > 0.8 > mask.mean()

    page = open_report(tmp_path / "store", "image")
    dots = page.locator("figure", has_text="Object mask").locator("circle")
    expect(dots).to_have_count(min(len(predictions.frames), packs.MAX_PATCHES))


def test_families_flags_and_audit_issues_are_listed(open_report, store_copy):
    images = Snapshot.open(str(store_copy)).images.assign(head=None, family=None)
    family = images.query("status == 'ok'").index[-3:]
    images.loc[family, ["head", "family", "flags"]] = images.digest[family[0]], 0, "dark"
    replace_tables(store_copy, images=images.astype({"head": "str", "family": "Int64"}))
    (store_copy / "issues.csv").write_text(
        f"path,issue,score,detail\n{images.path[family[1]]},leak,0.9,<b>why\n"
    )
    rewrite_report(store_copy)
    page = open_report(store_copy, "families")
    assert set(get_tile_titles(page, 3)) == set(images.path[family])
    expect(page.locator(".badge.flag")).to_have_text(["dark"] * 3)
    page.get_by_role("link", name="Audit").click()
    expect(page.locator("main .tile p")).to_have_text("<b>why")
    page.locator("main .tile").click()
    assert set(get_tile_titles(page, 3, "dialog .tile")) == set(images.path[family])
