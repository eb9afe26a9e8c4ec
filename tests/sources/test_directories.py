"""Listing local directories and globs."""

import os
import shutil

import pytest

from commonsight.errors import CommonsightError, UsageError
from commonsight.settings import WebAccess
from commonsight.sources import EXPORT_MANIFEST_NAME, list_sources, read_items, to_local_path
from commonsight.sources.export_manifest import ExportManifest, FileFingerprint
from commonsight.sources.items import MAX_FILE_SIZE
from commonsight.sources.lister import ListingContext
from commonsight.sources.listing import Listing
from tests.support.samples import make_jpeg, read_sources, write_files

NAMES = ['a, "b".c.jpg', "cats/2.JPEG", "cats/deep/猫.png", "cats/no-suffix", "dogs/get.php", "x::y [1].webp"]
if os.name == "nt":  # Windows allows neither quotes nor colons.
    NAMES = [name.replace('"', "'").replace(":", ";") for name in NAMES]
IMAGES = {f"photos/{name}": make_jpeg(seed) for seed, name in enumerate(NAMES)}
IGNORED_FILES = {
    **dict.fromkeys(["photos/._a.jpg", "photos/.cache/a.jpg", "photos/__MACOSX/a.jpg"], make_jpeg(9)),
    **dict.fromkeys(["photos/a.txt", "photos/a.json", "photos/truth.csv", "photos/Makefile"], "a.jpg"),
    "photos/store/manifest.json": '{"format": "commonsight"}',
    "photos/store/report/1.webp": make_jpeg(9),
    "photos/yolo/a.jpg": make_jpeg(9),
    "photos/cats/manifest.json": '{"format": "another"}',
}


@pytest.fixture(autouse=True)
def photos(working_directory):
    write_files(working_directory, IMAGES | IGNORED_FILES)
    export_manifest = ExportManifest({"a.jpg": [FileFingerprint.from_file("photos/yolo/a.jpg")]})
    write_files(working_directory, {f"photos/yolo/{EXPORT_MANIFEST_NAME}": export_manifest.to_bytes()})
    return working_directory / "photos"


def test_directory_lists_only_its_images_in_order(photos):
    os.mkfifo(photos / "pipe.jpg")
    assert list(read_sources("photos").items()) == list(IMAGES.items())


def test_output_store_is_excluded():
    assert not any("cats" in path for path in read_sources("photos", exclude="./photos/cats/"))
    with pytest.raises(UsageError, match="is a store"):
        list_sources(["photos"], exclude="photos")


def test_source_is_canonical_for_every_form_of_its_path(photos, monkeypatch):
    first_listing = list_sources(["photos"])
    for source in ("./photos/", str(photos), f"file://{photos}", "photos/../photos"):
        listing = list_sources([source])
        assert listing.drop(columns="path").equals(first_listing.drop(columns="path"))
    assert list_sources(["./photos/"])["path"][0] == f"./photos/{NAMES[0]}"
    monkeypatch.chdir("/")
    assert list(read_items(first_listing)) == list(IMAGES.values())


@pytest.mark.parametrize(
    ("glob", "expected_indices"),
    [
        ("photos/*.jpg", [0]),
        ("**/*.png", [2]),
        ("photos/*/*.JPEG", [1]),
        ("ph*/[cd]?[tg]s", [1, 2, 3, 4]),
        ("p**s/**/deep", [2]),
        ("photos/c*/**", [1, 2, 3]),
        ("photos/[!c]*/*", [4]),
    ],
)
def test_glob_lists_matching_images(glob, expected_indices):
    assert list(read_sources(glob)) == [f"photos/{NAMES[index]}" for index in expected_indices]


def test_overlapping_sources_list_each_image_once(photos):
    contents = read_sources(f"photos/{NAMES[5]}", "photos/cats", photos, *IMAGES)
    assert sorted(contents.values()) == sorted(IMAGES.values())
    assert next(iter(contents)) == f"photos/{NAMES[5]}"


def test_version_changes_with_the_file(photos):
    previous_listing = list_sources(["photos"])
    (photos / NAMES[1]).write_bytes(b"other")
    assert (list_sources(["photos"])["version"] != previous_listing["version"]).tolist() == [
        name == NAMES[1] for name in NAMES
    ]


def test_symbolic_links_are_followed_without_loops(working_directory, photos):
    write_files(working_directory, {"elsewhere/e.jpg": make_jpeg(7), "unrelated/u.jpg": make_jpeg(8)})
    links = {
        "cats/up": "..",
        "above": "..",
        "alias": "cats",
        "more": "../elsewhere",
        "self": "self",
        "gone.jpg": "x",
    }
    for name, target in links.items():
        (photos / name).symlink_to(target)
    assert read_sources("photos") == IMAGES | {
        "photos/more/e.jpg": make_jpeg(7),
        "photos/gone.jpg": "the file is missing",
    }

    shutil.rmtree(working_directory / "elsewhere")
    with pytest.raises(CommonsightError, match="photos/more is a link to something that is missing"):
        list_sources(["photos"])


def test_directories_deeper_than_the_recursion_limit_are_listed(working_directory, deep_directory):
    (deep_directory / "a.jpg").write_bytes(make_jpeg(0))
    expected = {str(deep_directory.relative_to(working_directory) / "a.jpg"): make_jpeg(0)}
    assert read_sources("d") == read_sources("d/**/*.jpg") == expected


def test_mount_point_is_a_separate_source(photos, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path.endswith("cats"))
    source_sizes = list_sources(["photos"]).groupby("source").size().to_dict()
    assert source_sizes == {str(photos): 3, str(photos / "cats"): 3}


def test_empty_source_has_no_rows_and_logs_a_warning(working_directory, photos, caplog):
    (working_directory / "empty").mkdir()
    assert set(list_sources(["empty", "photos"])["source"]) == {str(photos)}
    assert "no images in empty" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nowhere", "nowhere does not exist"),
        ("", "'' does not exist"),
        ("nowhere/*.jpg", "does not exist"),
        ("photos/*.gif", r"no images in photos/\*.gif"),
        ("photos/a.json", "is not JSON"),
        ("what://ever", "cannot read what:// sources"),
        ("simplecache::file://photos", "chained"),
    ],
)
def test_invalid_source_is_a_usage_error(source, message):
    with pytest.raises(UsageError, match=message):
        list_sources([source])


def test_non_utf8_file_name_is_escaped(working_directory):
    name = os.fsdecode(b"old/caf\xe9.jpg")
    write_files(working_directory, {name: make_jpeg(1)})
    assert read_sources("old") == read_sources(name) == {"old/caf\\xe9.jpg": make_jpeg(1)}
    assert to_local_path(list_sources(["old"])["locator"][0]) == working_directory / name


def test_path_never_starts_like_a_formula(working_directory):
    write_files(working_directory, {"=cmd/a.jpg": make_jpeg(1)})
    assert read_sources("=cmd") == {"./=cmd/a.jpg": make_jpeg(1)}


def test_missing_or_oversized_file_does_not_shift_other_rows(photos):
    items = list_sources(["photos"])
    (photos / NAMES[0]).unlink()
    os.truncate(photos / NAMES[1], MAX_FILE_SIZE + 1)
    missing_error, size_error, *other_contents = read_items(items)
    assert (str(missing_error), missing_error.is_transient) == ("the file is missing", True)
    assert (str(size_error), size_error.is_transient) == ("the file is over the limit of 512 MB", False)
    assert other_contents == list(IMAGES.values())[2:]


def test_unsupported_formats_are_named_and_counted(working_directory):
    write_files(
        working_directory,
        {"mixed/a.jpg": make_jpeg(0), "mixed/b.MP4": "x", "mixed/c.mov": "x", "mixed/d.pdf": "x"},
    )
    skipped_counts = Listing(["mixed"], 100, ListingContext(None, WebAccess())).skipped_counts
    assert skipped_counts == {"video": 2, "PDF file": 1}
    with pytest.raises(UsageError, match="videos are not read"):
        list_sources(["mixed/b.MP4"])
    (working_directory / "mixed/a.jpg").unlink()
    with pytest.raises(UsageError, match="only 2 videos, 1 PDF file"):
        list_sources(["mixed"])
