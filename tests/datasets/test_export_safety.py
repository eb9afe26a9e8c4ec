"""An export never modifies a source, a store, or any other file of the user's."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import commonsight
from commonsight import CommonsightError, UsageError
from commonsight.catalog.snapshot import Snapshot
from commonsight.datasets.output.destination import LocalDestination
from commonsight.datasets.output.directory import OutputDirectory
from commonsight.datasets.output.protection import check_outside_stores
from commonsight.sources import EXPORT_MANIFEST_NAME, list_sources
from tests.support.samples import encode_image, make_jpeg, make_photo, write_files
from tests.support.stores import replace_tables

pytestmark = pytest.mark.usefixtures("working_directory")

# Exports the store `argv[1]`, and kills itself just before the rename whose index is `argv[2]`.
KILLED_EXPORT_SCRIPT = """
import itertools, os, signal, sys, commonsight
rename_indices, original_replace = itertools.count(), os.replace
def replace_or_kill(*paths):
    if next(rename_indices) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    original_replace(*paths)
os.replace = replace_or_kill
commonsight.export(sys.argv[1], "yolo", "set")
"""


def read_tree(directory="."):
    """Map each link under `directory` to its target, and each other file to its content."""
    files = (path for path in Path(directory).rglob("*") if path.is_symlink() or path.is_file())
    return {path: path.readlink() if path.is_symlink() else path.read_bytes() for path in files}


def assert_export_refused(message, *arguments, **options):
    """Assert that an export with `overwrite` raises `message` and changes no file."""
    previous_tree = read_tree()
    with pytest.raises(UsageError, match=message):
        commonsight.export(*arguments, overwrite=True, **options)
    assert read_tree() == previous_tree


def list_paths(source):
    return list_sources([source])["path"].tolist()


@pytest.fixture
def add_source(fake_store_copy, client):
    """A function that runs `discover` on a source, into `fake_store_copy`."""
    return lambda source: commonsight.discover(source, fake_store_copy, client=client)


@pytest.fixture
def disposable_store(collection, fake_store_copy):
    """A store whose source files are copies in `originals/`, so that a failing test damages no fixture."""
    originals = shutil.copytree(collection, Path("originals").absolute())
    images = Snapshot.open(str(fake_store_copy)).images
    locators = images.locator.str.replace(str(collection), str(originals))
    replace_tables(fake_store_copy, images=images.assign(locator=locators))
    return fake_store_copy


@pytest.fixture
def fiftyone_paths(monkeypatch):
    """The `filepath` of each sample added to a mock of FiftyOne. The real one starts a database server."""
    paths = []
    fiftyone = MagicMock(Sample=SimpleNamespace)
    fiftyone.Dataset().add_samples = lambda samples, progress: paths.extend(
        Path(sample.filepath) for sample in samples
    )
    monkeypatch.setitem(sys.modules, "fiftyone", fiftyone)
    monkeypatch.setenv("FIFTYONE_DO_NOT_TRACK", "true")
    return paths


@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "folders"])
def test_editing_exported_images_in_place_leaves_the_originals_unchanged(disposable_store, format):
    originals = read_tree("originals")
    result = commonsight.export(disposable_store, format, "set", top=2)
    exported_files = list(Path("set").rglob("*.jpg"))
    assert len(exported_files) == result.images == 6
    for file in exported_files:
        assert file.read_bytes() == originals[Path("originals", file.name)]
        file.write_bytes(b"resized")
    assert read_tree("originals") == originals


def test_overwriting_a_linked_export_replaces_its_links_with_copies(disposable_store):
    originals = read_tree("originals")
    commonsight.export(disposable_store, "folders", "set", top=1, images="link")
    assert [file.is_symlink() for file in Path("set").rglob("*.jpg")] == [True] * 3
    commonsight.export(disposable_store, "folders", "set", top=1, overwrite=True)
    assert [file.is_symlink() for file in Path("set").rglob("*.jpg")] == [False] * 3
    assert read_tree("originals") == originals


@pytest.mark.parametrize("source_content", [b"verified", b"changed since", None])
def test_a_copy_has_the_verified_content_even_if_its_source_changes(tmp_path, source_content):
    if source_content:
        Path("source.jpg").write_bytes(source_content)
    output = OutputDirectory(str(tmp_path))
    output.copy("set/a.jpg", Path("source.jpg"), b"verified")
    assert Path("set/a.jpg").read_bytes() == b"verified"
    assert output.fingerprints["set/a.jpg"].matches_file("set/a.jpg")


def test_editing_fiftyone_samples_in_place_leaves_the_originals_unchanged(disposable_store, fiftyone_paths):
    originals = read_tree("originals")
    result = commonsight.open(disposable_store)
    result.to_fiftyone()
    assert len(fiftyone_paths) == (result.images.status != "unreadable").sum()
    assert all(path.read_bytes() in originals.values() for path in fiftyone_paths)
    for path in fiftyone_paths:
        path.write_bytes(b"resized")
    assert read_tree("originals") == originals


def test_fiftyone_samples_refer_to_the_originals_on_request(disposable_store, fiftyone_paths):
    result = commonsight.open(disposable_store)
    result.to_fiftyone(images="link")
    assert {path.parent for path in fiftyone_paths} == {Path("originals").absolute()}
    assert not (disposable_store / "fiftyone").exists()
    with pytest.raises(UsageError, match="'copy' or 'link', not 'crop'"):
        result.to_fiftyone(images="crop")


@pytest.mark.slow
def test_fiftyone_copies_neither_hide_nor_replace_user_files(add_source, fiftyone_paths):
    write_files(Path("crawl"), {"jan/mine.webp": encode_image(make_photo(), "WEBP")})
    result = add_source("crawl")

    result.to_fiftyone(folder="crawl/jan", images="link")
    [converted_file] = Path("crawl/jan").glob("*.jpg")
    assert converted_file.absolute() in fiftyone_paths
    assert list_paths("crawl") == ["crawl/jan/mine.webp"]
    converted_file.write_bytes(make_jpeg(1))
    result.to_fiftyone(folder="crawl/jan")
    assert converted_file.read_bytes() == make_jpeg(1)
    assert list_paths("crawl") == [str(converted_file), "crawl/jan/mine.webp"]


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
@pytest.mark.slow
def test_originals_behind_links_are_never_replaced(collection, fake_store_copy, add_source, create_link):
    Path("picked").mkdir()
    for file in shutil.copytree(collection, Path("data/images").absolute()).iterdir():
        create_link(file, f"picked/{file.name}")
    add_source("picked")
    for image_mode in ("link", "copy"):
        assert_export_refused(
            "(would replace|refusing to overwrite) .*data/images/",
            fake_store_copy,
            "coco",
            "data",
            images=image_mode,
        )


def test_an_export_that_has_become_a_source_is_not_replaced(fake_store_copy, add_source):
    commonsight.export(fake_store_copy, "folders", "set", top=3, images="link")
    Path("picked").mkdir()
    Path("picked/a.jpg").symlink_to(next(Path("set/category-1").absolute().iterdir()))
    add_source("picked")
    assert_export_refused("which the store reads", fake_store_copy, "folders", "set", categories=0)


def test_a_hard_link_to_an_exported_file_keeps_its_content(fake_store):
    commonsight.export(fake_store, "yolo", "set")
    shutil.copytree("set", "backup", copy_function=os.link)
    backup = read_tree("backup")
    commonsight.export(fake_store, "yolo", "set", top=2, overwrite=True)
    assert read_tree("backup") == backup


def test_an_edited_file_is_neither_replaced_nor_deleted(fake_store):
    commonsight.export(fake_store, "yolo", "set")
    label_file = next(Path("set/labels/train").iterdir())
    status = label_file.stat()
    edited_text = "9" + label_file.read_text()[1:]
    label_file.write_text(edited_text)
    os.utime(label_file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_export_refused(label_file.name, fake_store, "yolo", "set")

    commonsight.export(fake_store, "voc", "set", overwrite=True)
    assert read_tree("set/labels") == {label_file: edited_text.encode()}
    assert not Path("set/images").exists()


def test_an_original_moved_over_its_link_is_not_deleted(fake_store):
    commonsight.export(fake_store, "folders", "set", images="link")
    link = next(Path("set/category-1").iterdir())
    data = link.read_bytes()
    link.unlink()
    link.write_bytes(data)
    commonsight.export(fake_store, "folders", "set", categories=0, overwrite=True)
    assert read_tree("set/category-1") == {link: data}


@pytest.mark.parametrize(("format", "out"), [("coco", "set.json"), ("parquet", "set.parquet")])
def test_a_single_file_is_replaced_only_if_an_export_wrote_it(fake_store, format, out):
    commonsight.export(fake_store, format, out)
    full_size = Path(out).stat().st_size
    commonsight.export(fake_store, format, out, top=1, overwrite=True)
    assert Path(out).stat().st_size < full_size
    Path(out).write_text("mine")
    assert_export_refused(out, fake_store, format, out)


def test_a_copied_export_can_be_replaced(fake_store):
    commonsight.export(fake_store, "coco", "first")
    shutil.copytree("first", "second", copy_function=shutil.copy)
    commonsight.export(fake_store, "coco", "second", top=1, overwrite=True)
    assert len(read_tree("second/images")) == 3


def test_links_and_manifest_entries_cannot_reach_outside_the_export(fake_store):
    commonsight.export(fake_store, "coco", "set")
    Path("set/images").rename("elsewhere")
    Path("set/images").symlink_to("../elsewhere")
    assert_export_refused("images is a link", fake_store, "coco", "set")

    manifest = json.loads(Path("set", EXPORT_MANIFEST_NAME).read_text())
    manifest["files"] |= {
        name.replace("images/", "../elsewhere/"): fingerprints
        for name, fingerprints in manifest["files"].items()
    }
    Path("set", EXPORT_MANIFEST_NAME).write_text(json.dumps(manifest))
    outside_files = read_tree("elsewhere")
    commonsight.export(fake_store, "voc", "set", overwrite=True)
    assert read_tree("elsewhere") == outside_files


@pytest.mark.parametrize("store", ["store", "images", "alias"])
def test_no_export_writes_to_the_files_of_a_store(fake_store_copy, store):
    shutil.copytree(fake_store_copy, "images")
    Path("alias").symlink_to("images")
    for out in ("", "manifest.json", "names.json", "report", "shards/new", "tables/a.json"):
        assert_export_refused("store", fake_store_copy, "coco", f"{store}/{out}")
    assert_export_refused("store", fake_store_copy, "yolo", ".")
    with pytest.raises(UsageError, match="belongs to the store"):
        check_outside_stores(Path(store, "results.csv"))
    assert commonsight.export(fake_store_copy, "coco", f"{store}/dataset", top=1).images == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "format", "out", "image_mode"),
    [
        ("crawl", "folders", "crawl/jan", "link"),
        ("crawl", "yolo", "crawl/new", "copy"),
        ("crawl", "coco", "crawl/set.json", "copy"),
        ("crawl", "voc", "crawl", "copy"),
        ("crawl/jan/images", "coco", "crawl/jan", "copy"),
    ],
)
def test_an_export_into_a_source_leaves_its_listing_unchanged(
    fake_store_copy, add_source, source, format, out, image_mode
):
    write_files(Path("crawl/jan/images"), {"mine.jpg": make_jpeg(0)})
    add_source(source)
    commonsight.export(fake_store_copy, format, out, images=image_mode, overwrite=True)
    assert list_paths(source) == ["crawl/jan/images/mine.jpg"]
    shutil.copytree("crawl", "copy/crawl", symlinks=True, copy_function=shutil.copy)
    assert list_paths(f"copy/{source}") == ["copy/crawl/jan/images/mine.jpg"]


def test_an_exported_image_is_listed_if_its_export_is_the_source_or_it_was_edited(fake_store):
    commonsight.export(fake_store, "coco", "crawl/set", top=1)
    edited_path, *other_paths = list_paths("crawl/set")
    assert len(other_paths) == 2
    Path(edited_path).write_bytes(make_jpeg(0))
    assert list_paths("crawl") == [edited_path]


@pytest.mark.slow
@pytest.mark.parametrize("rename_index", [0, 3])
def test_the_same_command_finishes_a_killed_export(fake_store, rename_index):
    process = subprocess.run([sys.executable, "-c", KILLED_EXPORT_SCRIPT, fake_store, str(rename_index)])
    assert process.returncode == -signal.SIGKILL
    write_files(Path("set"), {".commonsight-partial-older/images/a.jpg": make_jpeg(0)})
    for out in ("set", "expected"):
        commonsight.export(fake_store, "yolo", out)
    assert {path.relative_to("set") for path in Path("set").rglob("*")} == {
        path.relative_to("expected") for path in Path("expected").rglob("*")
    }


def test_a_running_export_is_not_disturbed_by_another(fake_store):
    destination = LocalDestination(Path("a.parquet"), Snapshot.open(str(fake_store)), file_suffix=".parquet")
    with destination.open_output() as output:
        output.write("a.parquet", b"rows")
        commonsight.export(fake_store, "parquet", "b.parquet")
        with pytest.raises(CommonsightError, match="another export is writing"):
            commonsight.export(fake_store, "parquet", "a.parquet")
    assert Path("a.parquet").read_text() == "rows"
    assert not list(Path().glob(".commonsight-partial-*"))


@pytest.mark.slow
def test_source_and_export_may_be_1100_directories_deep(fake_store_copy, add_source, deep_directory):
    (deep_directory / "a.jpg").write_bytes(make_jpeg(0))
    ok_count = add_source("d").counts["ok"]
    for out in ("d", deep_directory / "new/set"):
        assert commonsight.export(fake_store_copy, "folders", out, overwrite=True).images == ok_count
    assert len(list_paths("d")) == 1
