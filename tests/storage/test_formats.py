"""Compatibility with the stores that released versions wrote.

The archives in stores/ are golden files. Never regenerate one: add another for a new format. They contain
only synthetic images.

- format-1 and format-3: DINOv2 stores with one named category.
- format-1-sift: written by commit 2907cd8, with off-topic, duplicate and unreadable images.
- format-3-corrected: written by commit 8c7e222, with `--examples`, names, a merge, a split, a drop, an undo,
  labels and boxes.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import commonsight
from commonsight.corrections.log import Box, append_edit, read_corrections
from commonsight.errors import CommonsightError
from commonsight.pipelines import create_pipeline
from commonsight.pipelines.observations import Prediction
from commonsight.storage import models
from commonsight.storage.blocks import compute_block_key, read_block, write_block
from commonsight.storage.manifest import read_manifest, write_manifest
from commonsight.storage.records import read_records, to_arrays
from commonsight.storage.store import Store
from commonsight.synthetic import draw_collection

CATEGORY_NAMES = {
    "format-1": ["fish", ""],
    "format-1-sift": ["first", ""],
    "format-3": ["fish", ""],
    "format-3-corrected": ["fish", "", "näme, quoted", "odd one"],
}


@pytest.fixture
def unpack_store(tmp_path):
    """A function that extracts an archive from stores/, and returns the store's directory."""

    def unpack_store(archive_name):
        directory = tmp_path / archive_name
        shutil.unpack_archive(Path(__file__).with_name("stores") / f"{archive_name}.zip", directory)
        return directory

    return unpack_store


@pytest.fixture
def golden_store(unpack_store):
    return Store(str(unpack_store("format-3-corrected")))


@pytest.fixture
def empty_store(tmp_path):
    return Store(str(tmp_path / "empty"))


def read_attributes(store, key):
    """Return a block's metadata, and the dtype, shape and checksum of each of its arrays."""
    return json.loads(store.read(f"{key}/zarr.json"))["attributes"]


def list_stored_keys(store):
    """Return the JSON keys, table columns, array names and dtypes of `store`, without any value."""
    stored_manifest = json.loads(store.read("manifest.json"))
    stored_keys = {
        "manifest": list(stored_manifest),
        "settings": sorted(stored_manifest["settings"]),
        "changes": list(stored_manifest["changes"]),
        "categories": list(stored_manifest["categories"][0]),
    }
    for table_name, partition_keys in stored_manifest["tables"].items():
        schema = pq.read_schema(Path(store.root, partition_keys[0]))
        stored_keys[table_name] = {field.name: field.type for field in schema}
    shard_key, predictions_key = min(stored_manifest["shards"].items())
    block_keys = {name: stored_manifest[name] for name in ("bank", "topics", "tree")}
    for block_name, key in (block_keys | {"shard": shard_key, "predictions": predictions_key}).items():
        attributes = read_attributes(store, key)
        dtypes = {name: dtype for name, (dtype, _, _) in attributes["arrays"].items()}
        stored_keys[block_name] = (dtypes, sorted(attributes["notes"] or ()))
    return stored_keys


@pytest.mark.parametrize("archive_name", CATEGORY_NAMES)
def test_released_store_opens_completely_without_writes(archive_name, unpack_store):
    directory = unpack_store(archive_name)
    fingerprints = Store(str(directory)).get_fingerprints("")

    result = commonsight.open(directory)
    for table, file_name in [(result.images, "results.csv"), (result.objects, "objects.csv")]:
        # A name is not written to results.csv until the next run.
        expected = pd.read_csv(directory / file_name).drop(columns="name", errors="ignore")
        actual = table[expected.columns].replace("", None)
        assert actual.to_csv(float_format="%g") == expected.to_csv(float_format="%g")
    assert result.categories["name"].tolist() == CATEGORY_NAMES[archive_name]
    for path in result.images.query("status == 'ok'")["path"]:
        assert result.mask(path).any()
        assert result.thumbnail(path).width > 0
    assert Store(str(directory)).get_fingerprints("") == fingerprints


@pytest.mark.slow
@pytest.mark.parametrize(
    ("archive_name", "expected_names"),
    # Commit 8c7e222 also classifies the second image as off topic in the corrected store.
    [("format-1", ["fish", "fish"]), ("format-3", ["fish", "fish"]), ("format-3-corrected", ["fish", ""])],
)
def test_released_store_classifies_and_accepts_new_images(
    archive_name, expected_names, unpack_store, client, tmp_path
):
    directory = unpack_store(archive_name)
    previous = commonsight.open(directory)
    previous_names = previous.images["name"].tolist()
    new_images = draw_collection(tmp_path, 2, seed=9, kinds=("fish",), junk=0, flaws=False)
    assert previous.classify(new_images, client=client)["name"].tolist() == expected_names

    updated = commonsight.discover(new_images, directory, client=client)
    assert (updated.changes.described, updated.changes.rebuilt) == (2, 0)
    assert updated.changes.learned == (archive_name == "format-1")  # Format 1 has no tree to extend.
    assert updated.snapshot.images.query("status != 'unreadable'")["sharpness"].notna().all()
    assert not list(directory.glob("*-edited-*"))
    assert updated.images["name"].tolist() == previous_names + expected_names
    assert json.loads((directory / "manifest.json").read_text())["version"] == 3


@pytest.mark.slow
def test_format_1_sift_store_accepts_new_images(unpack_store, client, tmp_path):
    directory = unpack_store("format-1-sift")
    previous_categories = commonsight.open(directory).images["category"].tolist()
    new_images = draw_collection(tmp_path, 2, seed=9, kinds=("fish",), junk=0, flaws=False)

    updated = commonsight.discover(new_images, directory, client=client)
    assert (updated.changes.described, updated.changes.rebuilt, updated.changes.learned) == (2, 0, False)
    assert updated.images["category"].tolist()[:-2] == previous_categories
    assert not list(directory.glob("*-edited-*"))


@pytest.mark.parametrize(
    ("version", "message"),
    [(2, "format 2, which was never released.* new --store"), (4, "format 4; upgrade commonsight")],
)
def test_unsupported_format_is_rejected(version, message, golden_store):
    stored_manifest = json.loads(golden_store.read("manifest.json")) | {"version": version}
    golden_store.write("manifest.json", json.dumps(stored_manifest).encode())
    with pytest.raises(CommonsightError, match=message):
        commonsight.open(golden_store.url)


def test_new_store_has_the_released_keys(fake_store, golden_store):
    assert list_stored_keys(Store(str(fake_store))) == list_stored_keys(golden_store)


def test_manifest_round_trips_byte_for_byte(golden_store, empty_store):
    write_manifest(empty_store, read_manifest(golden_store))
    assert empty_store.read("manifest.json") == golden_store.read("manifest.json")


def test_edit_log_round_trips_byte_for_byte(golden_store, empty_store):
    edits = read_corrections(golden_store).edits
    assert len(edits) == 6
    for edit_id, edit in edits.items():
        new_id = append_edit(empty_store, edit)
        expected = golden_store.read(f"corrections/{edit_id}.json")
        assert empty_store.read(f"corrections/{new_id}.json") == expected


def test_edit_log_replays_to_the_released_state(golden_store):
    corrections = read_corrections(golden_store)
    manifest = read_manifest(golden_store)
    assert corrections.log_hash == manifest.corrections_hash
    assert corrections.constraints_hash == manifest.constraints_hash
    assert [corrections.edits[edit_id].summary for edit_id in corrections.undone_ids] == [
        "Dropped category 3"
    ]
    assert list(corrections.labels.values()) == [-1, "odd one", 3]
    assert list(corrections.boxes.values()) == [
        [Box(x0=10, y0=20, x1=90, y1=95, target=3), Box(x0=100, y0=100, x1=150, y1=160, target=4)]
    ]


def test_model_blocks_round_trip_with_equal_checksums(golden_store, empty_store):
    snapshot = commonsight.open(golden_store.url).snapshot
    model_keys = snapshot.manifest.model_keys
    model = models.read_model(golden_store, model_keys, create_pipeline(snapshot.settings))
    models.write_bank(empty_store, model_keys.bank, model.bank)
    models.write_topics(empty_store, model_keys.topics, model.topics)
    models.write_categories(empty_store, model_keys.tree, model.categories)

    for key in model_keys:
        actual = read_attributes(empty_store, key)
        expected = read_attributes(golden_store, key)
        # Reading normalises the exemplars' vectors, so their quantised values may change.
        for attributes in (actual, expected):
            attributes["arrays"].pop("vector", None)
        assert (actual["arrays"], actual["notes"]) == (expected["arrays"], expected["notes"])


def test_prediction_blocks_round_trip_with_equal_checksums(golden_store, empty_store):
    key = min(read_manifest(golden_store).shards.values())
    write_block(empty_store, key, to_arrays(read_records(golden_store, key, Prediction)))
    assert read_attributes(empty_store, key)["arrays"] == read_attributes(golden_store, key)["arrays"]


def test_block_key_is_computed_as_in_the_release(golden_store):
    shard_key = min(read_manifest(golden_store).shards)
    assert compute_block_key("shards", read_block(golden_store, shard_key, []).metadata) == shard_key
