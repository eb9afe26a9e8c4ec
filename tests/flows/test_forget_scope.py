"""`forget` erases all of the images that it is given, and nothing of any other image."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import commonsight
from commonsight.corrections.log import read_corrections
from commonsight.errors import UsageError
from commonsight.storage.store import Store
from commonsight.synthetic import draw_collection

SPECIAL_NAMES = ["car[1]", "car1", "car[12]", "car2", "cat?", "cats", "dog{1..2}", "dog1", "first", "second"]


@pytest.fixture(scope="module")
def project_template(client, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scope")
    images = draw_collection(directory, 7, kinds=("fish", "house"), junk=0, flaws=False)
    for file, name in zip(sorted(images.iterdir()), SPECIAL_NAMES, strict=False):
        file.rename(images / f"{name}.jpg")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        commonsight.rerank("images", "out", client=client, categories=2, features="fake")
    return directory


@pytest.fixture(autouse=True)
def _project(project_template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project_template, tmp_path / "project"))


def list_paths():
    return set(commonsight.open("out").images["path"])


def find_files_containing(text):
    files = [file for file in Path("out").rglob("*") if file.is_file()]
    return [file for file in files if text.encode() in file.read_bytes()]


@pytest.mark.slow
def test_a_repeated_literal_name_is_never_expanded():
    paths = [f"images/{name}.jpg" for name in ("car[1]", "car[12]", "cat?", "dog{1..2}")]
    expected = list_paths() - set(paths)
    for path in paths:
        Path(path).unlink()
    commonsight.forget("out", paths)
    assert commonsight.forget("out", paths).changes.removed == 0
    assert list_paths() == expected

    commonsight.forget("out", "images/first.jpg")
    for path in paths:
        with pytest.raises(UsageError, match="holds no image from"):
            commonsight.forget("out", f"./{path}")
    assert list_paths() == expected - {"images/first.jpg"}


def test_a_numbered_download_is_literal_and_other_brackets_are_a_glob():
    with pytest.raises(UsageError, match="holds no image from"):
        commonsight.forget("out", "images/car[2].jpg")
    expected = list_paths() - {"images/car1.jpg", "images/car2.jpg"}
    commonsight.forget("out", "images/car[0-9].jpg")
    assert list_paths() == expected


@pytest.mark.slow
def test_corrections_of_an_absent_image_stay_until_it_is_named(client):
    paths = ["images/first.jpg", "images/second.jpg", "images/cats.jpg"]
    digests = commonsight.open("out").snapshot.images.set_index("path")["digest"][paths].tolist()
    commonsight.correct("out", pd.DataFrame({"path": paths, "label": "background"}), client=client)
    for path in paths[:2]:
        Path(path).unlink()
    commonsight.discover("images", "out", client=client)

    commonsight.forget("out", paths[2])
    assert set(read_corrections(Store("out")).labels) == set(digests[:2])
    commonsight.forget("out", paths[0])
    assert set(read_corrections(Store("out")).labels) == {digests[1]}
    assert find_files_containing(paths[0]) + find_files_containing(digests[0]) == []
    commonsight.forget("out", paths[1])
    assert find_files_containing(paths[1]) + find_files_containing(digests[1]) == []


def test_edited_views_lose_only_the_forgotten_rows():
    forgotten_path, expected_copies = "images/first.jpg", {}
    for name in ("results", "objects", "ranking"):
        table = pd.read_csv(f"out/{name}.csv", dtype="str").assign(note="checked")
        table = pd.concat([table, pd.DataFrame({"path": ["elsewhere/absent.jpg"], "note": ["keep"]})])
        table.to_csv(f"out/{name}.csv", sep=";", index=False)
        expected_copies[name] = table[table["path"] != forgotten_path].to_csv(sep=";", index=False)

    commonsight.forget("out", forgotten_path)
    assert find_files_containing(forgotten_path) == []
    for name, expected in expected_copies.items():
        [copy] = Path("out").glob(f"{name}-edited-*.csv")
        assert copy.read_text() == expected


def test_an_earlier_copy_loses_named_rows_that_the_store_no_longer_has():
    copy = Path("out/results-edited-0123abcd.csv")
    copy.write_text("path,note\nimages/car9.jpg,x\nimages/bus.jpg,y\n")
    commonsight.forget("out", "images/car*")
    assert copy.read_text() == "path,note\nimages/bus.jpg,y\n"
    assert [*Path("out").glob("*-edited-*")] == [copy]
