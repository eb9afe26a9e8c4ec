"""`discover`, through the public functions, on a real cluster."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import zarr
from PIL import Image

import commonsight
from commonsight.catalog.snapshot import Snapshot
from commonsight.errors import CommonsightError, UsageError
from commonsight.settings import RuntimeSettings
from commonsight.storage.blocks import read_block
from commonsight.synthetic import draw_collection
from commonsight.tasks.extract import split_into_shards

BOX = ["x0", "y0", "x1", "y1"]


def read_results(store):
    table = pd.read_csv(store / "results.csv")
    return table.set_index(table.pop("path").str.rpartition("/")[2]).sort_index()


def read_changes(store):
    return Snapshot.open(str(store)).changes


@pytest.fixture
def mutable_store(collection, client, tmp_path):
    """A copy of the collection that a test may change, and its store."""
    images = shutil.copytree(collection, tmp_path / "images")
    commonsight.discover(images, tmp_path / "store", client=client, features="fake")
    return images, tmp_path / "store"


def test_discover_finds_categories_boxes_duplicates_and_unreadable_files(collection, finished_store):
    metrics = commonsight.evaluate(finished_store, collection.parent / "truth.csv")
    assert metrics["accuracy"] >= 95
    assert metrics["corloc"] >= 90

    table = read_results(finished_store)
    assert list(table) == [
        "status",
        "category",
        "score",
        "rank",
        *BOX,
        "angle",
        "duplicate_of",
        "reason",
        "name",
        "family",
        "flags",
    ]
    assert len(table) == len(list(collection.iterdir()))
    assert table["category"].nunique() == 3
    assert table["status"].value_counts()[["duplicate", "unreadable"]].tolist() == [1, 1]
    assert table[table["status"] != "unreadable"][[*BOX, "score"]].notna().all(axis=None)
    assert table["reason"].isna().equals(table["status"] == "ok")
    for _, members in table[table["status"] == "ok"].groupby("category"):
        assert members.sort_values("score", ascending=False)["rank"].tolist() == list(
            range(1, len(members) + 1)
        )


@pytest.mark.slow
def test_results_are_independent_of_workers_shards_and_file_names(collection, finished_store, tmp_path):
    files = [file for file in sorted(collection.iterdir(), reverse=True) if "copy" not in file.name]
    (tmp_path / "images").mkdir()
    for index, file in enumerate(files):
        shutil.copy(file, tmp_path / "images" / f"{index:03}.jpg")
    commonsight.discover(tmp_path / "images", tmp_path / "store", workers=1, shard_size=7)

    actual = read_results(tmp_path / "store").set_axis([file.name for file in files])
    expected = read_results(finished_store).loc[actual.index]
    columns = ["category", *BOX, "score"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], check_names=False, atol=1e-6)


def test_zarr_reads_the_same_arrays_from_every_block(finished_store):
    snapshot = Snapshot.open(str(finished_store))
    for key in snapshot.manifest.collect_block_keys() - set().union(*snapshot.manifest.tables.values()):
        group = zarr.open_group(finished_store / key, mode="r")
        actual = read_block(snapshot.store, key).arrays
        assert set(group.array_keys()) == set(actual)
        for name, array in actual.items():
            np.testing.assert_array_equal(group[name][...], array)


def test_a_later_store_format_is_refused(store_copy):
    manifest = json.loads((store_copy / "manifest.json").read_text())
    (store_copy / "manifest.json").write_text(json.dumps(manifest | {"version": manifest["version"] + 1}))
    with pytest.raises(CommonsightError, match="upgrade"):
        commonsight.open(store_copy)


@pytest.mark.slow
def test_a_rerun_follows_additions_changes_renames_and_removals(mutable_store, client, tmp_path):
    images, store = mutable_store
    previous_results = read_results(store)
    changed, renamed, removed = previous_results.index[previous_results["status"] == "ok"][-3:]
    new_images = sorted(draw_collection(tmp_path / "more", 1, seed=1, junk=0, flaws=False).iterdir())
    shutil.copy(new_images[0], images / changed)
    shutil.copy(new_images[1], images / "new.jpg")
    (images / renamed).rename(images / "renamed.jpg")
    (images / removed).unlink()
    commonsight.discover(images, store, client=client)

    new_results = read_results(store)
    run_changes = read_changes(store)
    assert (
        run_changes.added,
        run_changes.changed,
        run_changes.removed,
        run_changes.described,
        run_changes.learned,
    ) == (2, 1, 2, 2, False)
    assert set(new_results.index) == {file.name for file in images.iterdir()}
    assert new_results.loc["new.jpg", "status"] == "ok"
    assert new_results.loc["renamed.jpg", BOX].equals(previous_results.loc[renamed, BOX])
    unchanged_names = previous_results.index.difference([changed, renamed, removed])
    assert new_results.loc[unchanged_names, ["category", *BOX]].equals(
        previous_results.loc[unchanged_names, ["category", *BOX]]
    )


@pytest.mark.parametrize("refit", [False, True])
@pytest.mark.slow
def test_a_new_kind_gets_a_new_number_and_old_ones_keep_theirs(store_copy, client, tmp_path, refit):
    commonsight.name(store_copy, 1, "kept")
    previous_results = read_results(store_copy).dropna(subset="category")
    new_images = draw_collection(tmp_path, 20, seed=2, kinds=("balloon",), junk=0, flaws=False)
    result = commonsight.discover(new_images, store_copy, client=client, refit=refit)

    new_results = read_results(store_copy)
    assert new_results["category"][previous_results.index].equals(previous_results["category"])
    assert set(new_results["category"][[file.name for file in new_images.iterdir()]]) == {3}
    assert (read_changes(store_copy).new_categories, read_changes(store_copy).described) == ((3,), 20)
    assert read_changes(store_copy).learned == refit
    assert result.snapshot.categories["name"].tolist() == ["", "kept", "", ""]


@pytest.mark.slow
def test_removing_images_compacts_shards_and_promotes_a_duplicate(mutable_store, client):
    images, store = mutable_store
    previous_results = read_results(store)
    [(copy, original)] = previous_results["duplicate_of"].dropna().items()
    remaining_names = {copy, *previous_results.index[::4]} - {original.rpartition("/")[2]}
    for file in images.iterdir():
        if file.name not in remaining_names:
            file.unlink()
    snapshot = commonsight.discover(images, store, client=client, prune=True).snapshot

    assert read_results(store).loc[copy, "status"] == "ok"
    assert read_results(store)[BOX].equals(
        previous_results.loc[sorted(remaining_names), BOX].astype(read_results(store)[BOX].dtypes)
    )
    assert sum(len(snapshot.read_vectors(shard)) for shard in snapshot.shards) < 2 * len(remaining_names)
    assert {f"shards/{directory.name}" for directory in (store / "shards").iterdir()} == set(snapshot.shards)


@pytest.mark.parametrize("category_count", [1, 5])
@pytest.mark.slow
def test_setting_the_category_count_extracts_no_features(collection, store_copy, client, category_count):
    commonsight.discover(collection, store_copy, client=client, categories=category_count)
    assert read_results(store_copy)["category"].nunique() == category_count
    assert read_changes(store_copy).described == 0


@pytest.mark.slow
def test_another_cut_keeps_the_tree_and_the_boxes_and_can_be_undone(collection, store_copy, client):
    first = commonsight.name(store_copy, 1, "kept")
    tree = first.snapshot.tree.splits
    previous_results = read_results(store_copy)
    for settings, count in [({"granularity": 0.01}, 1), ({"categories": 2}, 2)]:
        cut = commonsight.discover(collection, store_copy, client=client, **settings)
        assert len(cut.categories) == count
        assert cut.snapshot.manifest.model_keys[:2] == first.snapshot.manifest.model_keys[:2]
        np.testing.assert_array_equal(cut.snapshot.tree.splits, tree)
        assert read_results(store_copy)[BOX].equals(previous_results[BOX])
    back = commonsight.discover(collection, store_copy, client=client, categories="auto", granularity=1)
    assert back.categories["name"].tolist() == ["", "kept", ""]
    pd.testing.assert_frame_equal(read_results(store_copy), previous_results, atol=1e-3)


@pytest.mark.slow
def test_a_refit_of_the_same_images_changes_nothing(collection, store_copy, client):
    previous_results = (store_copy / "results.csv").read_bytes()
    assert commonsight.discover(collection, store_copy, client=client, refit=True).changes.learned
    assert (store_copy / "results.csv").read_bytes() == previous_results


def test_a_setting_that_does_not_fit_the_store_is_named(collection, store_copy):
    with pytest.raises(UsageError, match="--features sift does not fit"):
        commonsight.discover(collection, store_copy, features="sift")


@pytest.mark.slow
def test_classify_gives_the_stores_own_images_the_same_labels(collection, finished_store, client):
    table = commonsight.classify(collection, finished_store, client=client)
    table = table.set_index(table["path"].str.rpartition("/")[2]).sort_index()
    columns = ["category", *BOX, "score"]
    np.testing.assert_allclose(table[columns].astype(float), read_results(finished_store)[columns], atol=1e-6)


@pytest.mark.parametrize("features", ["dino", "sift"])
@pytest.mark.parametrize(
    ("kinds", "statuses"),
    [
        (["photo"], ["ok"]),
        (["photo"] * 3, ["ok", "duplicate", "duplicate"]),
        (["white", "black"], ["off_topic"] * 2),
        (["broken"], ["unreadable"]),
        (["dot", "strip"], ["off_topic", "ok"]),
    ],
)
@pytest.mark.slow
def test_degenerate_collections_give_results(collection, client, tmp_path, features, kinds, statuses):
    image = Image.open(min(collection.iterdir()))
    images_by_kind = {"photo": image, "dot": image.resize((1, 1)), "strip": image.resize((3_000, 2))}
    (tmp_path / "in").mkdir()
    for index, kind in enumerate(kinds):
        if kind == "broken":
            (tmp_path / "in" / f"{index}.png").write_text("<html>")
        else:
            (images_by_kind.get(kind) or Image.new("RGB", (90, 60), kind)).save(
                tmp_path / "in" / f"{index}.png"
            )
    commonsight.discover(tmp_path / "in", tmp_path / "store", client=client, features=features)

    table = read_results(tmp_path / "store")
    assert table["status"].tolist() == statuses
    boxes = table[table["status"] != "unreadable"]
    assert ((boxes["x1"] > boxes["x0"]) & (boxes["y1"] > boxes["y0"])).all()
    assert (tmp_path / "store" / "report" / "index.html").exists()


def test_more_categories_than_images_is_refused(collection, client, tmp_path):
    with pytest.raises(UsageError, match="--categories 9 is more than the 3"):
        commonsight.discover(
            sorted(collection.iterdir())[:3], tmp_path / "store", client=client, categories=9
        )


@pytest.mark.parametrize("images", [0, 1, 17, 50, 1_500, 100_000])
@pytest.mark.parametrize("shard_size", ["auto", 7])
def test_every_input_is_in_one_shard_and_the_last_shards_are_small(images, shard_size):
    items = pd.DataFrame({"version": pd.Series([f"{size}-1" for size in range(images)], dtype="str")})
    shards = split_into_shards(items, RuntimeSettings(shard_size=shard_size), 2)
    assert sorted(row for shard in shards for row in shard.index) == list(range(images))
    assert all(0 < len(shard) <= (256 if shard_size == "auto" else 7) for shard in shards)
    assert all(len(shard) <= 32 for shard in shards[-2:])


@pytest.mark.slow
def test_fast_finds_the_same_kinds_with_fewer_patches(collection, true_labels, client, tmp_path):
    sample_labels = true_labels[true_labels != "background"].groupby(true_labels).head(6)
    result = commonsight.discover(sample_labels.index.tolist(), tmp_path, quality="fast", client=client)
    assert len(result.categories) == 3
    assert pd.crosstab(result.images["category"], sample_labels.to_numpy()).gt(0).sum().tolist() == [1, 1, 1]
    assert 120 < len(result.findings(sample_labels.index[0]).frames) <= 144
