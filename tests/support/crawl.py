"""A collection that grows in two batches, for tests of interrupted, damaged and scheduled runs."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import commonsight
from commonsight.catalog.snapshot import Snapshot
from commonsight.storage.blocks import BLOCK_KINDS, read_block_if_valid
from commonsight.storage.manifest import read_manifest
from commonsight.storage.store import Store
from commonsight.synthetic import draw_collection


@dataclass(frozen=True)
class Crawl:
    """Two batches of images. The second more than doubles the first, so adding it runs every stage.

    The stores use the fake encoder. A new store that is compared with them needs `features="fake"`.
    """

    batches: list[Path]
    initial_store: Path  # after a run on the first batch
    updated_store: Path  # that store after an uninterrupted run on both batches

    def build_arguments(self, store, shard_size=6):
        """Return the command line that runs `discover` on both batches."""
        options = "--features", "fake", "--workers", 2, "--shard-size", shard_size
        return "discover", *self.batches, "--store", store, *options

    def assert_readable(self, url):
        """Assert that the store at `url` holds the complete results of either the first or the second run."""
        snapshot = Snapshot.open(str(url))
        reference_stores = {1: self.initial_store, 2: self.updated_store}
        assert len(snapshot.images) == len(Snapshot.open(str(reference_stores[snapshot.run])).images)
        for shard in snapshot.shards:
            assert len(snapshot.read_predictions(shard)) == len(snapshot.read_thumbnails(shard))
        tables = [(store / "results.csv").read_bytes() for store in reference_stores.values()]
        assert snapshot.store.read("results.csv") in tables
        assert snapshot.store.read("report/index.html").rstrip().endswith(b"</html>")

    def assert_finished(self, url):
        """Assert that the store at `url` has the results of `updated_store`, and no stale blocks."""
        store = Store(str(url))
        for name in ("results.csv", "objects.csv"):
            assert store.read(name) == (self.updated_store / name).read_bytes()
        blocks = read_manifest(store).collect_block_keys()
        assert {f"{kind}/{name}" for kind in BLOCK_KINDS for name in store.list(kind)} == blocks
        assert all(key.startswith("tables/") or read_block_if_valid(store, key) for key in blocks)
        assert not [name for name in store.get_fingerprints("") if ".unfinished" in name]


@pytest.fixture(scope="session")
def crawl(client, tmp_path_factory):
    root = tmp_path_factory.mktemp("crawl")
    batches = [
        draw_collection(root / "monday", 6, seed=1, kinds=("fish", "house"), junk=0, flaws=False),
        draw_collection(root / "tuesday", 7, seed=2, junk=1),
    ]
    initial_store, updated_store = root / "initial", root / "updated"
    commonsight.discover(batches[0], initial_store, client=client, features="fake", shard_size=6)
    shutil.copytree(initial_store, updated_store)
    assert commonsight.discover(batches, updated_store, client=client, shard_size=6).changes.learned
    return Crawl(batches, initial_store, updated_store)


@pytest.fixture
def crawl_store(crawl, tmp_path):
    """A writable copy of `crawl.initial_store`."""
    return shutil.copytree(crawl.initial_store, tmp_path / "store")
