"""No command replaces a CSV file that the user wrote or edited without keeping a copy."""

import shutil
from pathlib import Path

import pytest

import commonsight
from commonsight.catalog.edited_files import erase_paths
from commonsight.catalog.views import VIEW_FILES, preserve_view_edits, write_view
from commonsight.storage.store import Store

RELEASED_STORES = Path(__file__).parents[1] / "storage/stores"
RANKING = b"path,rank,engine_rank,score\na.jpg,1,2,1.0\nb.jpg,2,1,0.0\nbroken.jpg,3,3,\n"
ISSUES = b"path,issue,score,detail\na.jpg,leak,0.9,x\nb.jpg,outlier,0.5,like no other image\n"


def read_copies(directory):
    return sorted(file.read_bytes() for file in directory.glob("*-edited-*"))


@pytest.mark.parametrize("name", VIEW_FILES)
def test_only_an_edited_view_is_copied(name, tmp_path):
    store = Store(str(tmp_path))
    write_view(store, name, b"first\n")
    write_view(store, name, b"second\n")
    assert read_copies(tmp_path) == []

    (tmp_path / name).write_bytes(b"edited\n")
    (tmp_path / name.replace(".csv", ".pending.csv")).write_bytes(b"edited while pending\n")
    write_view(store, name, b"third\n")
    assert read_copies(tmp_path) == [b"edited\n", b"edited while pending\n"]
    assert (tmp_path / name).read_bytes() == b"third\n"


def test_a_run_keeps_an_edited_objects_csv(fake_store_copy, collection, client, caplog):
    original = (fake_store_copy / "objects.csv").read_bytes()
    edited = original + b"mine.jpg,0,1,1.0,0,0,9,9\n"
    (fake_store_copy / "objects.csv").write_bytes(edited)
    commonsight.discover(collection, fake_store_copy, client=client)
    [copy] = fake_store_copy.glob("*-edited-*")
    assert copy.read_bytes() == edited
    assert str(copy) in caplog.text
    assert (fake_store_copy / "objects.csv").read_bytes() == original


@pytest.mark.parametrize("version", [1, 3])
def test_views_of_a_released_store_are_copied_only_if_edited(version, tmp_path):
    shutil.unpack_archive(RELEASED_STORES / f"format-{version}.zip", tmp_path)
    (tmp_path / "ranking.csv").write_bytes(RANKING)
    (tmp_path / "issues.csv").write_bytes(ISSUES)
    for name in VIEW_FILES:
        preserve_view_edits(Store(str(tmp_path)), name)
    assert read_copies(tmp_path) == []

    edits = {
        "results.csv": (tmp_path / "results.csv").read_bytes().replace(b",ok,", b",off_topic,", 1),
        "objects.csv": (tmp_path / "objects.csv").read_bytes().replace(b",0,0,", b",0,1,", 1),
        "ranking.csv": RANKING.replace(b"a.jpg,1,2,1.0\n", b""),
        "issues.csv": ISSUES.replace(b"detail\n", b"detail,note\n"),
    }
    for name, content in edits.items():
        (tmp_path / name).write_bytes(content)
        preserve_view_edits(Store(str(tmp_path)), name)
    assert read_copies(tmp_path) == sorted(edits.values())


def test_classify_replaces_only_its_own_unedited_output(fake_store, collection, client, tmp_path):
    first_image, second_image = sorted(collection.glob("*.jpg"))[:2]
    output_file, user_labels = tmp_path / "labels.csv", b"path,label\na.jpg,cat\n"
    output_file.write_bytes(user_labels)
    commonsight.classify(first_image, fake_store, output_file, client=client)
    commonsight.classify(second_image, fake_store, output_file, client=client)
    assert read_copies(tmp_path) == [user_labels]
    assert second_image.name in output_file.read_text()

    edited = output_file.read_bytes() + b"extra.jpg\n"
    output_file.write_bytes(edited)
    commonsight.classify(first_image, fake_store, output_file, client=client)
    assert read_copies(tmp_path) == sorted([user_labels, edited])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('note;path\r\n"a\nb";é.jpg\r\n"c,d";b.jpg\r\n', 'note;path\r\n"c,d";b.jpg\r\n'),
        ("path,duplicate_of,note\nb.jpg,é.jpg,mine\n", 'path,duplicate_of,note\n"b.jpg","","mine"\n'),
        ('path,detail\nb.jpg,"a copy of ""é.jpg"""\n', 'path,detail\n"b.jpg",""\n'),
        ('path,note\nb.jpg,"unclosed\né.jpg,x\n', 'path,note\nb.jpg,"unclosed\n'),
        ("b.jpg\t1\né.jpg\t2\n", "b.jpg\t1\n"),
    ],
)
def test_erase_paths_leaves_everything_else_unchanged(text, expected, encoding):
    assert erase_paths(text.encode(encoding), {"é.jpg"}.intersection) == expected.encode(encoding)
