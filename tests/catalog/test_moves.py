"""Relocation of moved projects, and equivalence of different paths to the same source."""

import json
import os
import shutil
import sys
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import commonsight
from commonsight.catalog.tables import read_table, write_partition
from commonsight.errors import CommonsightError
from commonsight.sources.locators import to_absolute_paths
from commonsight.storage.manifest import read_manifest, write_manifest
from commonsight.storage.store import Store
from tests.support.samples import make_tar, make_zip, write_files

SOURCES = ["photos", "a.tar", "lists/all.txt"]


@pytest.fixture(scope="module")
def original_project(collection, client, tmp_path_factory):
    """A project with a directory, archives and a list file. Tests use copies of it."""
    directory = tmp_path_factory.mktemp("original") / "project"
    files = [(file.name, file.read_bytes()) for file in sorted(collection.iterdir())]
    write_files(
        directory, {f"photos/{'ab'[index % 2]}/{name}": data for index, (name, data) in enumerate(files[12:])}
    )
    write_files(directory, {f"listed/{name}": data for name, data in files[:6]})
    write_files(directory, {"a.tar": make_tar(files[6:9]), "photos/c.zip": make_zip(files[9:11])})
    # Only Linux allows a name that is not UTF-8.
    write_files(
        directory,
        {"photos/a/caf\udce9.jpg" if sys.platform == "linux" else "photos/a/café.jpg": files[11][1]},
    )
    write_files(directory, {"lists/all.txt": "\n".join(f"listed/{name}" for name, _ in files[:6])})
    with chdir(directory):
        commonsight.discover(SOURCES, "out", client=client, features="fake")
    return directory


@pytest.fixture
def discover(client):
    return lambda *sources, **options: commonsight.discover(
        sources or SOURCES, "out", client=client, **options
    )


@pytest.fixture
def project(original_project, tmp_path, monkeypatch, discover):
    """A copy of `original_project` that is the working directory, and whose store is up to date."""
    directory = shutil.copytree(original_project, tmp_path / "parent" / "project")
    monkeypatch.chdir(directory)
    discover()
    return directory


def remove_store_location(url):
    """Remove the location, and other data that store format 1 lacks, from the store at `url`."""
    store = Store(url)
    manifest = read_manifest(store)
    images = read_table(store, manifest, "images").drop(columns="former")
    write_manifest(
        store, replace(manifest, tables=manifest.tables | {"images": [write_partition(store, images)]})
    )
    content = json.loads(store.read("manifest.json"))
    del content["home"], content["mounts"], content["forgotten"], content["changes"]["moved"]
    store.write("manifest.json", json.dumps(content).encode())


def duplicate_rows(url, old_root, new_root):
    """Add a duplicate row under `new_root` for each image, as format 1 did when a project was moved."""
    store = Store(url)
    manifest = read_manifest(store)
    old_rows = read_table(store, manifest, "images")
    new_rows = old_rows.copy()
    for column in ("locator", "source"):
        new_rows[column] = old_rows[column].str.replace(str(old_root), str(new_root))
    new_rows = new_rows.assign(status="duplicate", duplicate_of=old_rows["locator"], added=manifest.run + 1)
    images = pd.concat([old_rows.assign(path=old_rows["locator"]), new_rows], ignore_index=True)
    write_manifest(
        store, replace(manifest, tables=manifest.tables | {"images": [write_partition(store, images)]})
    )


def assert_images_under(result, directory):
    assert (
        to_absolute_paths(result.snapshot.images["locator"])
        .str.removeprefix("bytes:")
        .str.startswith(f"{directory}/")
        .all()
    )


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize(
    "move", [shutil.move, partial(shutil.copytree, copy_function=shutil.copy)], ids=["move", "copy"]
)
@pytest.mark.slow
def test_moved_or_copied_project_is_usable_before_the_next_run(
    project, tmp_path, discover, is_format_1, move
):
    expected = commonsight.open("out").images
    if is_format_1:
        remove_store_location("out")
    new_root = tmp_path / "far" / "away" / "renamed"
    move(project, new_root)
    os.chdir(new_root)

    result = commonsight.open("out")
    assert_images_under(result, new_root)
    exported = result.export("folders", tmp_path / "set", images="link")
    assert (exported.images, exported.skipped) == (result.counts["ok"], {})
    assert {
        new_root in link.resolve().parents for link in (tmp_path / "set").rglob("*") if link.is_symlink()
    } == {True}
    file = min((new_root / "listed").iterdir())
    assert result.picture(file).width
    assert f"listed/{file.name}" not in result.similar(file)["path"].tolist()
    write_files(new_root, {"listed/truth.csv": f"path,label\n{file.name},fish\n"})
    assert result.evaluate("listed/truth.csv")["images"] == 1

    updated = discover()
    assert updated.changes == replace(type(updated.changes)(), moved=len(expected))
    pd.testing.assert_frame_equal(updated.images, expected)
    assert discover().snapshot.run == updated.snapshot.run


@pytest.mark.slow
def test_report_omits_the_old_location_of_an_unlisted_source(project, tmp_path, discover):
    discover(project / "photos", project / "a.tar")
    new_root = project.rename(tmp_path / "new")
    os.chdir(new_root)
    assert f"{new_root}/a.tar/" in "".join(discover("lists/all.txt").images["path"])
    files = [file for file in (new_root / "out").rglob("*") if file.suffix in (".js", ".html", ".csv")]
    assert not any(str(project) in file.read_text() for file in files)


@pytest.mark.parametrize("name", ["pictures", "lists/photos"])
@pytest.mark.slow
def test_renamed_directory_is_relocated_and_its_deletions_are_detected(project, tmp_path, discover, name):
    expected = commonsight.open("out").counts
    (project / "photos").rename(name)
    assert commonsight.export("out", "coco", tmp_path / "set").skipped == {}
    min(Path(name, "b").iterdir()).unlink()
    updated = discover(name)
    assert (updated.counts["images"], updated.changes.added, updated.changes.described) == (
        expected["images"] - 1,
        0,
        0,
    )
    assert not updated.images["path"].str.startswith("photos").any()


@pytest.mark.slow
def test_directory_moved_outside_the_project_is_recognised_when_listed(project, tmp_path, discover):
    expected = commonsight.open("out").counts
    updated = discover((project / "photos").rename(tmp_path / "pictures"))
    assert (updated.counts, updated.changes.added, updated.changes.described) == (expected, 0, 0)


def test_store_moved_without_its_images_keeps_their_locations(project, tmp_path, discover):
    write_files(
        tmp_path / "other", {f"photos/a/{file.name}": b"other" for file in Path("photos/a").iterdir()}
    )
    (project / "out").rename(tmp_path / "other" / "out")
    os.chdir(tmp_path / "other")
    assert_images_under(commonsight.open("out"), project)
    changes = discover(project / "photos").changes
    assert changes == type(changes)()


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
@pytest.mark.slow
def test_rows_duplicated_by_a_move_are_merged(project, tmp_path, discover, move):
    expected = commonsight.open("out").images
    new_root = tmp_path / "far" / "new"
    move(project, new_root)
    os.chdir(new_root)
    duplicate_rows("out", project, new_root)
    remove_store_location("out")
    assert_images_under(commonsight.open("out"), new_root)
    updated = discover("a.tar")
    assert updated.changes.described == 0
    pd.testing.assert_frame_equal(
        updated.images.sort_values("path", ignore_index=True), expected.sort_values("path", ignore_index=True)
    )


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.slow
def test_backup_is_not_mistaken_for_the_moved_images(project, tmp_path, discover, is_format_1):
    if is_format_1:
        remove_store_location("out")
    expected = commonsight.open("out").counts
    shutil.copytree(project, project.with_name("backup"))
    new_root = project.rename(tmp_path / "new")
    os.chdir(new_root)
    assert_images_under(commonsight.open("out"), new_root)
    Path("photos").rename("pictures")
    updated = discover("pictures")
    assert updated.counts == expected
    assert_images_under(updated, new_root)


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.slow
def test_unmounted_disk_removes_no_images(project, tmp_path, discover, monkeypatch, is_format_1):
    with monkeypatch.context() as mounted:
        mounted.setattr(os.path, "ismount", lambda path: path.endswith("photos/b"))
        paths = set(discover().images["path"])
    if is_format_1:
        remove_store_location("out")
    (project / "photos/b").rename(tmp_path / ".disk")
    (project / "photos/b").mkdir()
    for _ in range(2):
        assert set(discover().images["path"]) == paths


@pytest.mark.slow
def test_missing_source_is_not_relocated_to_its_copy(project, tmp_path, discover):
    shutil.copytree("photos", "backup")
    paths = set(discover("backup").images["path"])
    (project / "photos").rename(tmp_path / "away")
    assert set(discover("backup").images["path"]) == paths


@pytest.mark.parametrize(
    ("first_source", "second_source"),
    [
        ("photos/b", "photos"),
        ("photos", "photos/b"),
        ("link", "photos"),
        ("photos", "link/b"),
        ("photos/b/*.jpg", "photos"),
        ("photos", "link/*/*.jpg"),
        ("photos/b/{}", "photos"),
    ],
)
@pytest.mark.slow
def test_deletion_is_detected_through_any_path_to_the_source(project, discover, first_source, second_source):
    (project / "link").symlink_to("photos")
    file = min(Path("photos/b").iterdir())
    count = discover(first_source.format(file.name)).counts["images"]
    file.unlink()
    updated = discover(second_source)
    assert (updated.counts["images"], updated.changes.removed, updated.changes.added) == (count - 1, 1, 0)


@pytest.mark.slow
def test_emptying_a_previously_listed_subdirectory_removes_its_images(project, discover):
    discover("photos/b")
    shutil.rmtree("photos/b")
    Path("photos/b").mkdir()
    assert not discover("photos").images["path"].str.startswith("photos/b").any()


@pytest.mark.slow
def test_list_file_resolves_paths_from_any_working_directory(project, tmp_path, client):
    write_files(tmp_path, {"lists/far.txt": "\n".join(map(str, Path("photos/b").iterdir()))})
    lists = [project / "lists/all.txt", tmp_path / "lists/far.txt"]
    first = commonsight.discover(lists, project / "out", client=client)
    shutil.copytree("listed", tmp_path / "cron/listed")
    os.chdir(tmp_path / "cron")
    assert commonsight.discover(lists, project / "out", client=client).snapshot.run == first.snapshot.run


@pytest.mark.parametrize("source", ["photos", "photos.txt"])
@pytest.mark.slow
def test_removing_most_images_requires_prune(project, discover, source):
    files = sorted(Path("photos").glob("?/?-*.jpg"))
    write_files(project, {"photos.txt": "\n".join(map(str, files))})
    discover(source)
    for file in files[3:]:
        file.unlink()
    fingerprints = Store("out").get_fingerprints("") | {".lock": ""}
    with pytest.raises(CommonsightError, match=r"38 of the \d+ images .* cannot be found.*--prune"):
        discover(source)
    assert Store("out").get_fingerprints("") | {".lock": ""} == fingerprints
    write_files(project, {"photos.txt": "\n".join(map(str, files[:3]))})
    assert discover(source, prune=True).changes.removed == len(files) - 3


@pytest.mark.slow
def test_renaming_every_file_extracts_no_features(project, discover):
    for file in sorted(Path("photos").glob("?/*.jpg")):
        file.rename(file.with_stem(f"new-{file.stem}"))
    changes = discover("photos").changes
    assert (changes.added, changes.described) == (changes.removed, 0)
