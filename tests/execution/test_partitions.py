"""A catalog in many partitions gives what one partition gives."""

import io
import json
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

import commonsight
from commonsight.base.csv_writer import encode_csv
from commonsight.errors import CommonsightError
from commonsight.execution.partitions import Partitioner, compute_ranks, look_up_rows, partitioned
from commonsight.settings import WebAccess
from commonsight.sources import list_sources
from commonsight.sources.lister import ListingContext
from commonsight.sources.listing import Listing
from commonsight.storage.store import Store
from tests.support.samples import make_jpeg, write_files


@pytest.fixture
def partitioner(tmp_path, monkeypatch):
    monkeypatch.setattr(partitioned, "PARTITION_ROWS", 7)
    with Partitioner(Store(str(tmp_path / "store"))) as partitioner:
        partitioner.set_row_count(40)
        yield partitioner


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    keys = pd.Series(rng.choice([*"abcdefghijkl", None], 40), dtype="str")
    return pd.DataFrame(
        {"key": keys, "value": pd.array(rng.integers(5, size=40), "Int64"), "position": rng.permutation(40)}
    )


def test_shuffles_sorts_ranks_and_look_ups_agree_with_pandas(partitioner, table):
    partitioned_table = partitioner.from_frame(table)
    shuffled = partitioned_table.shuffle("key")
    assert sum(shuffled.collect(lambda partition: partition["key"].nunique())) == table["key"].nunique()
    assert (
        shuffled.sort_by_position("position", 40)
        .gather()
        .equals(table.sort_values("position", ignore_index=True))
    )
    ranks = np.concatenate(compute_ranks(partitioned_table[["value"]]).collect(np.asarray))
    assert (ranks == table["value"].rank(method="first") - 1).all()
    for queries in (
        partitioned_table,
        partitioner.from_frame(table[:3]),
    ):  # A few keys are sent to every partition, and many are shuffled.
        for query_rows, actual in queries.collect(
            lambda *tables: tables, look_up_rows(queries, ["key"], shuffled, "key")
        ):
            assert sorted(actual["position"]) == sorted(
                table["position"][table["key"].isin(query_rows["key"].dropna())]
            )
    assert partitioned_table.reduce(pd.DataFrame.nsmallest, 3, "position")["position"].tolist() == [0, 1, 2]


def test_scratch_files_are_encrypted_authenticated_and_deleted(partitioner, table, tmp_path):
    persisted = (
        partitioner.from_frame(table.assign(key="https://host/a.jpg?token=hush"))
        .shuffle("position")
        .persist()
    )
    files = [file for file in (tmp_path / "store").rglob("*") if file.is_file()]
    assert files
    assert not any(b"hush" in file.read_bytes() for file in files)
    for file in files:
        file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(CommonsightError, match="working file"):
        persisted.gather()
    partitioner.__exit__(None, None, None)
    assert not list((tmp_path / "store").iterdir())


def test_a_distributed_listing_equals_a_local_one(partitioner, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    names = [f"a/{directory}/{number}.jpg" for directory in ("x", "x/y", "z") for number in range(9)]
    write_files(
        tmp_path, dict.fromkeys([*names, "a/m.jpg", "a/v.mp4", "b/0.jpg", "none/v.mp4"], make_jpeg(0))
    )
    (tmp_path / "a/link").symlink_to("../b")
    with tarfile.open("a/x/set.tar", "w") as tar:
        tar.add("a/z")
    write_files(
        tmp_path, {"l.txt": "\n".join(["b/0.jpg", "a/x/set.tar", *(f"gone/{n}.jpg" for n in range(30))])}
    )
    sources = ["a", "none", "l.txt"]
    listing = Listing(sources, partitioner.partition_rows, ListingContext(None, WebAccess()))
    assert len(listing) <= partitioner.partition_rows
    rows = listing.to_table(partitioner)
    assert rows.partition_count > 5
    assert (listing.skipped_counts, "no images in none" in caplog.text) == ({"video": 2}, True)
    actual = rows.gather().drop(columns="position").drop_duplicates("locator", ignore_index=True)
    assert actual.equals(list_sources(sources))


def test_csv_is_what_pandas_writes():
    texts = ["plain", 'a "b"', "c,d", "e\nf", "é", None]
    table = pd.DataFrame(
        {"a,": texts, "n": pd.array([1, None, -3, 4, 5, 6], "Int64"), "x": [0.0, None, -2, 0.25, 1 / 3, 90]}
    )
    assert encode_csv(table).decode() == table.to_csv(index=False, lineterminator="\n")


def read_visible_state(store):
    """Return everything that users see. Shard assignment, and so the report's packs, may differ."""

    def load_report_file(name):
        return json.loads((store / f"report/data/{name}.js").read_text()[len("deliver(") : -2])

    contents = json.loads((store / "report/contents.json").read_text())
    result = commonsight.open(store)
    rows = pd.DataFrame(
        [row for page in contents["pages"] for row in load_report_file(page)], columns=contents["columns"]
    )
    used = {*rows["thumbnails"].dropna(), *rows["findings"].dropna(), *contents["pages"], *contents["index"]}
    assert {file.stem for file in (store / "report/data").iterdir()} == used | set(contents["kin"]["pages"])
    return (
        [(store / name).read_text() for name in ("results.csv", "objects.csv")],
        contents
        | {
            "url": None,
            "corrections": None,
            "pages": rows.drop(columns=["thumbnails", "findings", "slot"]).to_json(),
        },
        result.snapshot.images.drop(columns=["shard", "row"]).to_json(),
        result.changes,
    )


@pytest.mark.slow
def test_a_history_in_many_partitions_ends_as_it_does_in_one(
    collection, finished_store, client, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    stores = {50_000: tmp_path / "one", 40: tmp_path / "many"}
    first = Image.open(collection / "0-001.jpg")
    for store in stores.values():
        shutil.copytree(finished_store, store)
    shutil.copytree(collection, "photos")
    for name, image in (("small", first.reduce(2)), ("mirrored", ImageOps.mirror(first))):
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        write_files(tmp_path, {f"photos/{name}.jpg": file.getvalue()})

    def run_on_both_stores(action):
        for rows, store in stores.items():
            monkeypatch.setattr(partitioned, "PARTITION_ROWS", rows)
            action(store)
        one, many = map(read_visible_state, stores.values())
        assert many == one
        return many[3]

    assert (
        run_on_both_stores(lambda store: commonsight.discover("photos", store, client=client)).described == 2
    )
    assert len(commonsight.open("many").snapshot.manifest.tables["images"]) > 2
    assert {"a near copy", "an exact copy"} <= set(commonsight.open("many").images["reason"])
    (tmp_path / "photos").rename("moved")
    (tmp_path / "moved/small.jpg").unlink()
    labels = pd.DataFrame({"path": [str(collection / "0-020.jpg")], "label": ["background"]})
    changes = run_on_both_stores(lambda store: commonsight.discover("moved", store, client=client))
    assert (changes.moved, changes.removed, changes.described) == (55, 1, 0)
    run_on_both_stores(lambda store: commonsight.correct(store, labels, client=client))
    assert (
        run_on_both_stores(
            lambda store: commonsight.forget(store, [collection, "moved/0-001.jpg"], client=client)
        ).removed
        == 55
    )
    assert commonsight.discover("moved/0-03*.jpg", "many", client=client).changes.described == 0
    assert not list(tmp_path.glob("many/.unfinished*"))


@pytest.mark.parametrize("partition_count", [1, 4])
def test_a_join_on_another_key_is_rejected(partition_count, tmp_path):
    rows = pd.DataFrame({"digest": range(20), "shard": range(20, 0, -1)})
    with Partitioner(Store(str(tmp_path))) as partitioner:
        partitioner.partition_rows = len(rows) // partition_count
        partitioner.set_row_count(len(rows))
        unshuffled = partitioner.from_frame(rows)
        by_digest = unshuffled.shuffle("digest")
        assert by_digest.partition_count == partition_count
        assert len(by_digest.map(pd.merge, unshuffled.shuffle("digest")).gather()) == len(rows)
        for other in (
            unshuffled,
            unshuffled.shuffle("shard"),
            by_digest.sort_by_position("shard", len(rows) + 1),
        ):
            with pytest.raises(ValueError, match="shuffle both by the same key"):
                by_digest.map(pd.merge, other)
