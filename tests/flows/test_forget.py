"""After `forget`, nothing of an image is left in the store, and the other images are unchanged."""

import json
import shutil
from base64 import b64encode
from pathlib import Path

import pandas as pd
import pytest

import commonsight
from commonsight.catalog.lookup import read_image_thumbnails
from commonsight.cli import main
from commonsight.errors import UsageError
from commonsight.sources import EXPORT_MANIFEST_NAME
from commonsight.sources.export_manifest import ExportManifest
from commonsight.storage.blocks import read_block
from commonsight.storage.store import Store
from commonsight.synthetic import draw_collection
from tests.support.samples import make_tar, write_files

STABLE_COLUMNS = ["path", "category", "score", "x0", "y0", "x1", "y1"]


@pytest.fixture(scope="module")
def project_template(collection, client, tmp_path_factory):
    directory = tmp_path_factory.mktemp("private") / "project"
    files = [
        (file.name, file.read_bytes()) for file in sorted(collection.iterdir()) if "copy" not in file.name
    ]
    write_files(
        directory, {f"photos/{name}": data for index, (name, data) in enumerate(files[4:]) if index % 4}
    )
    write_files(directory, {f"photos/secret/{name}": data for name, data in files[4::4]})
    write_files(
        directory,
        {
            "secret.tar": make_tar([("0.jpg", files[0][1]), *files[1:4]]),
            "photos/secret/shared.jpg": files[5][1],
        },
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        commonsight.discover("secret.tar", "out", client=client, features="fake")
        commonsight.rerank("photos", "out", client=client)
    return directory


@pytest.fixture(autouse=True)
def _project(project_template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project_template, tmp_path / "project"))


def collect_identifying_bytes(result, paths):
    """Return the thumbnails, vectors and digests of the images at `paths` whose content is unique."""
    snapshot, images = result.snapshot, result.snapshot.images
    is_selected = images["path"].isin(paths)
    rows = images[is_selected & ~images["digest"].isin(images["digest"][~is_selected])].dropna(
        subset="digest"
    )
    byte_strings = [
        encoded for data in read_image_thumbnails(snapshot, rows) for encoded in (data, b64encode(data))
    ]
    for row in rows.itertuples():
        arrays = read_block(snapshot.store, row.shard).arrays
        first = arrays["patches_per_image"][: row.row].sum()
        byte_strings += [
            array.tobytes() for array in (arrays["vector"][row.row], arrays["descriptors"][first])
        ]
        byte_strings += [
            arrays["signature"][row.row].tobytes(),
            row.digest[:12].encode(),
            bytes.fromhex(row.digest),
        ]
    return byte_strings


def read_store_bytes(store="out"):
    """Return the names and contents of all of a store's files, with arrays and tables decompressed."""
    files = [file for file in Path(store).rglob("*") if file.is_file()]
    store_bytes = [str(file).encode() + file.read_bytes() for file in files]
    store_bytes += [pd.read_parquet(file).to_csv().encode() for file in files if file.suffix == ".parquet"]
    for marker in Path(store).glob("*/*/zarr.json"):
        block = read_block(Store(store), str(marker.parent.relative_to(store)))
        store_bytes += [array.tobytes() for array in block.arrays.values()]
    return b"".join(store_bytes)


@pytest.mark.slow
def test_forgotten_images_leave_no_trace_and_others_are_unchanged(capsys, client, collection):
    previous_result = commonsight.open("out")
    secret = previous_result.images["path"].str.contains("secret")
    byte_strings = [
        *collect_identifying_bytes(previous_result, previous_result.images["path"][secret]),
        b"secret",
    ]
    copy = previous_result.snapshot.images["digest"][secret].iloc[0]
    write_files(Path("out/fiftyone"), {f"{copy}.jpg": b"secret", "mine.txt": b""})
    write_files(
        Path("out/fiftyone"),
        {f"{EXPORT_MANIFEST_NAME}-fiftyone": ExportManifest({f"{copy}.jpg": []}).to_bytes()},
    )
    store_bytes = read_store_bytes()
    assert all(byte_string in store_bytes for byte_string in byte_strings[:3])
    shutil.rmtree("photos")
    Path("secret.tar").unlink()

    assert main(["forget", "out", "photos/secret", "secret.tar", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["forgotten"] == secret.sum()
    result = commonsight.open("out")
    store_bytes = read_store_bytes()
    assert [byte_string for byte_string in byte_strings if byte_string in store_bytes] == []
    pd.testing.assert_frame_equal(
        result.images[STABLE_COLUMNS], previous_result.images[STABLE_COLUMNS][~secret].reset_index(drop=True)
    )
    assert all(result.thumbnail(path).width for path in result.images.query("status == 'ok'")["path"])
    assert pd.read_csv("out/ranking.csv")["rank"].tolist() == list(range(1, len(result.images) + 1))
    assert Path("out/fiftyone/mine.txt").exists()
    assert result.classify(collection, client=client)["category"].nunique() == 3


@pytest.mark.parametrize(
    ("name", "path_prefix"),
    [
        ("./photos/secret/", "photos/secret/"),
        ("link/secret", "photos/secret/"),
        ("photos/*/sh*.jpg", "photos/secret/shared.jpg"),
        ("./secret.tar/0.jpg", "secret.tar/0.jpg"),
        ("one.txt", "photos/secret/shared.jpg"),
    ],
)
def test_images_are_selected_by_directory_link_glob_member_or_list(name, path_prefix):
    Path("link").symlink_to("photos")
    Path("one.txt").write_text("photos/secret/shared.jpg")
    result = commonsight.open("out")
    paths = result.images["path"]
    assert result.forget(name).images["path"].tolist() == paths[~paths.str.startswith(path_prefix)].tolist()
    assert result.changes.removed > 0


def test_an_unknown_name_is_an_error_and_changes_nothing():
    store_bytes = read_store_bytes()
    with pytest.raises(UsageError, match="holds no image from photos/sec,"):
        commonsight.forget("out", ["secret.tar", "photos/sec"])
    assert read_store_bytes() == store_bytes


@pytest.mark.slow
def test_an_image_that_has_already_lost_its_row_is_erased(client):
    previous_result = commonsight.open("out")
    path = previous_result.images.query("rank == 1")["path"].iloc[-1]
    byte_strings = [*collect_identifying_bytes(previous_result, [path]), path.encode()]
    Path(path).unlink()
    commonsight.discover("photos", "out", client=client)
    commonsight.forget("out", path)
    store_bytes = read_store_bytes()
    assert [byte_string for byte_string in byte_strings if byte_string in store_bytes] == []


@pytest.mark.slow
def test_a_store_may_be_emptied_and_filled_again(client):
    expected_counts = commonsight.open("out").counts
    assert commonsight.forget("out", ".", client=client).summary == "0 categories in 0 images."
    assert [*Path("out/shards").iterdir(), *Path("out/models").iterdir()] == []
    assert commonsight.discover(["secret.tar", "photos"], "out", client=client).counts == expected_counts


@pytest.mark.slow
def test_categories_that_lose_their_exemplars_still_classify(client, collection, tmp_path):
    new_images = draw_collection(tmp_path / "new_images", 3, seed=1, junk=0, flaws=False)
    previous_exemplars = commonsight.discover(new_images, "out", client=client).snapshot.exemplars
    result = commonsight.forget("out", ["photos", "secret.tar"])
    assert len(result.snapshot.exemplars) == 9
    assert not set(result.snapshot.exemplars) & set(previous_exemplars)
    assert result.classify(collection, client=client)["category"].nunique() == 3


def create_small_store(client, **settings):
    """Create a store with one shard, which needs few requests on an object store, and return its path."""
    draw_collection("drawn", 6, kinds=("fish", "house"), junk=0, flaws=False)
    commonsight.discover("drawn/images", "small", client=client, categories=2, shard_size=12, **settings)
    return "small"


def assert_forgets_the_best_images(store, client, read_bytes):
    """Forget each category's best image, exemplars included. `read_bytes()` reads the whole store."""
    previous_result = commonsight.open(store)
    best = previous_result.snapshot.images.query("rank == 1")
    assert set(best["digest"]) & set(previous_result.snapshot.exemplars)
    byte_strings = collect_identifying_bytes(previous_result, best["path"])
    remaining_images = previous_result.images.drop(best.index).reset_index(drop=True)
    store_bytes = read_bytes()
    assert all(byte_string in store_bytes for byte_string in byte_strings[:3])

    result = commonsight.forget(store, best["path"].tolist(), client=client)
    store_bytes = read_bytes()
    assert [byte_string for byte_string in byte_strings if byte_string in store_bytes] == []
    pd.testing.assert_frame_equal(result.images[STABLE_COLUMNS], remaining_images[STABLE_COLUMNS])
    second = remaining_images.query("rank == 2")
    classified = result.classify(second["path"].tolist(), client=client)
    assert classified["category"].tolist() == second["category"].tolist()


@pytest.mark.slow
def test_a_store_of_sift_features_forgets(client):
    store = create_small_store(client, features="sift")
    assert_forgets_the_best_images(store, client, lambda: read_store_bytes(store))


@pytest.mark.slow
def test_a_store_on_s3_forgets(client, bucket):
    local = create_small_store(client, features="fake")
    remote = Store(f"{bucket}/store")
    remote.filesystem.put(local, remote.root, recursive=True)

    def download_store_bytes():
        shutil.rmtree(local)
        remote.filesystem.get(remote.root, local, recursive=True)
        return read_store_bytes(local)

    # With no client, because the shared cluster's workers do not know this server's address.
    assert_forgets_the_best_images(remote.url, None, download_store_bytes)
