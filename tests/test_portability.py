"""Behaviour that differs on Windows and macOS, as far as any system can simulate it."""

import errno
import shlex
import shutil
from pathlib import Path

import pytest

import commonsight
from commonsight.base.paths import quote_argument
from commonsight.execution.cluster import open_cluster
from commonsight.execution.executor import DaskExecutor
from commonsight.settings import RuntimeSettings
from commonsight.sources.locators import iter_ancestors


@pytest.mark.slow
def test_workers_can_be_spawned(monkeypatch):
    monkeypatch.setenv("COMMONSIGHT_SPAWN", "1")
    with open_cluster(RuntimeSettings(workers=1), None, 1) as client:
        assert DaskExecutor(client).call(int, "7") == 7


@pytest.mark.parametrize(
    ("text", "on_windows"), [("C:/out", "C:/out"), ("my cat's", '"my cat\'s"'), ("$a's", "'$a''s'")]
)
def test_commands_are_quoted_for_the_system(text, on_windows):
    assert (shlex.split(quote_argument(text, windows=False)), quote_argument(text, windows=True)) == (
        [text],
        on_windows,
    )


@pytest.mark.slow
def test_a_renamed_directory_is_followed(collection, client, tmp_path):
    (tmp_path / "old").mkdir()
    for file in sorted(collection.glob("0-0*"))[:6]:
        shutil.copy(file, tmp_path / "old")
    commonsight.discover(tmp_path / "old", tmp_path / "store", client=client, features="fake")
    (tmp_path / "old").rename(tmp_path / "new")
    assert commonsight.open(tmp_path / "store").snapshot.images.locator.str.contains("/new/").all()
    assert list(iter_ancestors("C:/new")) == ["C:/new", "C:", ""]


def deny_permission(*_, **__):
    raise PermissionError(errno.EACCES, "Access is denied")


def test_a_locked_table_is_written_to_a_pending_file(store_copy, monkeypatch, caplog):
    replace = Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(
            Path,
            "replace",
            lambda new, old: (deny_permission if old.name == "results.csv" else replace)(new, old),
        )
        commonsight.name(store_copy, 0, "gadget")
    assert "gadget" in (store_copy / "results.pending.csv").read_text()
    assert "open in another program" in caplog.text
    commonsight.name(store_copy, 1, "widget")
    assert [file.name for file in store_copy.glob("results*.csv")] == ["results.csv"]


def test_an_export_copies_images_if_links_are_not_permitted(finished_store, tmp_path, monkeypatch):
    monkeypatch.setattr("os.symlink", deny_permission)
    export_result = commonsight.export(finished_store, "folders", tmp_path / "set", top=2, images="link")
    files = list((tmp_path / "set").rglob("*.jpg"))
    assert (len(files), any(file.is_symlink() for file in files)) == (export_result.images, False)
