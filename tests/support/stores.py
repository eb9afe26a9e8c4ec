"""The shared Dask cluster, the synthetic collections, and their stores."""

import contextlib
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import pandas as pd
import pytest
from PIL import Image

import commonsight
from commonsight import report
from commonsight.catalog.snapshot import Snapshot
from commonsight.catalog.tables import write_partition
from commonsight.execution.cluster import open_cluster
from commonsight.execution.partitions import Partitioner
from commonsight.settings import RuntimeSettings
from commonsight.storage.manifest import write_manifest
from commonsight.synthetic import draw_collection, draw_image
from tests.support.samples import encode_image, make_tar, write_files

# File names that an HTML page, and a spreadsheet, would execute if they were not escaped.
MARKUP = "<img src=x onerror=alert(1)>\"'&amp;"
FORMULAS = ["=1+1.jpg", "+a.jpg", "-a.jpg", "@a.jpg"]
# For each EXIF orientation, the transpose that turns an upright image into its stored pixels.
INVERSE_TRANSPOSES = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}
ORIENTATION_TAG = 0x0112


@pytest.fixture(scope="session")
def client():
    """A client of a local cluster of two worker processes, which load each network once for all tests."""
    with open_cluster(RuntimeSettings(workers=2), None, 1_000) as client:
        yield client


@pytest.fixture(scope="session")
def collection(tmp_path_factory):
    """A directory of 16 images of each of three kinds, 4 junk images, a copy and a broken file.

    `truth.csv` is in its parent directory.
    """
    return draw_collection(tmp_path_factory.mktemp("collection"))


@pytest.fixture(scope="session")
def true_labels(collection):
    """The label of each readable image in `collection`, as a Series indexed by path."""
    truth = pd.read_csv(collection.parent / "truth.csv").query("~path.str.contains('broken')")
    return truth["label"].set_axis(f"{collection.parent}/" + truth["path"]).sort_index()


@pytest.fixture(scope="session")
def finished_store(collection, client, tmp_path_factory):
    """The store of `collection`, with DINOv2 features. Tests must not modify it."""
    store = tmp_path_factory.mktemp("finished") / "store"
    commonsight.discover(collection, store, client=client)
    return store


@pytest.fixture
def store_copy(finished_store, tmp_path):
    """A writable copy of `finished_store`."""
    return shutil.copytree(finished_store, tmp_path / "store")


@pytest.fixture(scope="session")
def fake_store(collection, client, tmp_path_factory):
    """The store of `collection`, with the fake encoder's features. Tests must not modify it."""
    store = tmp_path_factory.mktemp("fake") / "store"
    commonsight.discover(collection, store, client=client, features="fake")
    return store


@pytest.fixture
def fake_store_copy(fake_store, tmp_path):
    """A writable copy of `fake_store`."""
    return shutil.copytree(fake_store, tmp_path / "store")


@pytest.fixture
def two_object_store(store_copy):
    """A store in which only the top-ranked image of category 0 has a likely second object, and that path."""
    snapshot = Snapshot.open(str(store_copy))
    path = snapshot.images.query("category == 0 and rank == 1").path.item()
    objects = snapshot.objects.query("object == 0")
    likely = objects[objects.path == path].assign(object=1, category=1, score=0.5, x0=1, y0=2, x1=30, y1=40)
    unlikely = likely.assign(object=2, category=2, score=0.49)
    objects = pd.concat([objects, likely, unlikely], ignore_index=True).astype(objects.dtypes)
    replace_tables(store_copy, objects=objects)
    return store_copy, path


@dataclass
class EdgeCaseDataset:
    directory: Path
    store: Path
    upright_images: dict  # by path, with the EXIF orientation applied


@pytest.fixture(scope="session")
def edge_case_dataset(tmp_path_factory, client):
    """Images of fish and houses in the formats, archives and file names that are hardest to export."""
    directory = tmp_path_factory.mktemp("edge-cases")
    random = Random(7)
    upright_images = {}

    def draw_file(path, mode="RGB", orientation=1):
        kind = ("fish", "house")[len(upright_images) % 2]
        image, _ = draw_image(kind, random)
        upright_images[path] = image
        exif = Image.Exif()
        if orientation > 1:
            exif[ORIENTATION_TAG] = orientation
            image = image.transpose(Image.Transpose[INVERSE_TRANSPOSES[orientation]])
        image_format = Image.registered_extensions()[Path(path).suffix.lower()]
        return encode_image(image.convert(mode), image_format, exif=exif)

    paths = [*FORMULAS, f"crawl/{MARKUP}.jpg", "crawl/猫, 1.2.JPG", "crawl/a.webp", "crawl/a.png"]
    paths += ["crawl/b/A.jpg", *(f"crawl/{number}.jpg" for number in range(14))]
    files = {path: draw_file(path) for path in paths}
    for orientation in INVERSE_TRANSPOSES:
        path = f"crawl/turned-{orientation}.jpg"
        files[path] = draw_file(path, orientation=orientation)
    files["crawl/cmyk.jpg"] = draw_file("crawl/cmyk.jpg", "CMYK")
    files["crawl/alpha.png"] = draw_file("crawl/alpha.png", "RGBA")
    copy_count = 8
    for number in range(copy_count):
        files[f"crawl/copy-of-{number}.jpg"] = files[f"crawl/{number}.jpg"]
        upright_images[f"crawl/copy-of-{number}.jpg"] = upright_images[f"crawl/{number}.jpg"]
    members = [(name, draw_file(f"shard.tar/{name}")) for name in ("a.jpg", "../../outside.jpg")]
    files["shard.tar"] = make_tar(members)
    write_files(directory, files)

    with contextlib.chdir(directory):
        result = commonsight.discover(["crawl", "shard.tar", *FORMULAS], "store", client=client, categories=2)
    assert result.counts["ok"] == len(upright_images) - copy_count
    return EdgeCaseDataset(directory, directory / "store", upright_images)


def replace_tables(store, **tables):
    """Replace the `images` or `objects` table of `store`, to set up cases that a run may not produce."""
    snapshot = Snapshot.open(str(store))
    keys = {name: [write_partition(snapshot.store, table)] for name, table in tables.items()}
    write_manifest(
        snapshot.store, replace(snapshot.manifest, tables=snapshot.manifest.tables | keys, status_counts={})
    )


def write_report(snapshot):
    """Write the report of `snapshot` in this process, with no cluster."""
    with Partitioner(snapshot.store) as executor:
        report.write_report(executor, snapshot)
