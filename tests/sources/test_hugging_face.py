"""Parquet image files that the real `datasets` library writes, and exports that it reads."""

import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import datasets
import pandas as pd
import pytest

import commonsight
from commonsight.errors import UsageError
from commonsight.sources import list_sources, read_items
from tests.support.samples import make_jpeg, read_sources, write_files

IMAGES = [make_jpeg(seed) for seed in range(7)]


@pytest.fixture
def parquet_path(working_directory):
    rows = {
        "image": [{"bytes": data, "path": f"{index}.jpg"} for index, data in enumerate(IMAGES)],
        "label": range(7),
    }
    dataset = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    (working_directory / "set/data").mkdir(parents=True)
    dataset.to_parquet(working_directory / "set/data/train-00000.parquet", batch_size=3)
    return working_directory / "set/data/train-00000.parquet"


def test_parquet_images_are_read_directly_from_a_directory_and_in_any_order(parquet_path):
    expected = {f"set/data/{parquet_path.name}/{index}.jpg": data for index, data in enumerate(IMAGES)}
    assert read_sources("set") == read_sources(f"set/data/{parquet_path.name}") == expected
    assert list(read_items(list_sources(["set"])[::-1])) == IMAGES[::-1]


def test_corrupt_parquet_gets_a_row_and_ambiguous_columns_an_error(parquet_path, working_directory):
    write_files(working_directory, {"cut/a.parquet": parquet_path.read_bytes()[:-9]})
    [reason] = read_sources("cut").values()
    assert "damaged" in reason
    pd.DataFrame({"left": IMAGES, "right": IMAGES}).to_parquet("pairs.parquet")
    with pytest.raises(UsageError, match="several columns of images"):
        list_sources(["pairs.parquet"])


def test_img2dataset_failed_downloads_are_omitted(working_directory):
    rows = {
        "key": ["000", "001"],
        "status": ["failed_to_download", "success"],
        "error_message": ["404", None],
    }
    pd.DataFrame(rows | {"url": "http://example.com/a.jpg", "jpg": [None, IMAGES[1]]}).to_parquet("0.parquet")
    assert read_sources("0.parquet") == {"0.parquet/001": IMAGES[1]}


@pytest.mark.slow
def test_hub_data_set_is_listed_and_read(parquet_path, http_server, monkeypatch):
    """Use the real hub client, against a fake hub on loopback."""
    data = parquet_path.read_bytes()
    name = f"data/{parquet_path.name}"
    api = "/api/datasets/me/set"
    file = {"type": "file", "path": name, "size": len(data), "oid": "1"}
    directory = {"type": "directory", "path": "data", "oid": "2"}

    def send_tree(request):
        if "/data" in request.path.replace("%2F", "/").removeprefix(api):
            entries = [file]
        elif "recursive=true" in request.path.lower():
            entries = [directory, file]
        else:
            entries = [directory]
        request.send_reply(200, json.dumps(entries).encode())

    def send_range(request):
        start, end = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        request.send_reply(206, data[start : end + 1])

    http_server.pages = {api: b'{"id": "me/set"}', f"/datasets/me/set/resolve/main/{name}": send_range}
    http_server.pages[f"{api}/paths-info/main"] = json.dumps([file]).encode()
    http_server.pages[f"{api}/revision/main"] = http_server.pages[api]
    http_server.pages |= dict.fromkeys(
        [f"{api}/tree/main{suffix}" for suffix in ("", "/data", "%2Fdata")], send_tree
    )
    # The client reads its endpoint on import, so it runs in a new process.
    monkeypatch.setenv("HF_ENDPOINT", http_server.url)
    monkeypatch.setenv("HF_HOME", str(parquet_path.parent.parent / "cache"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    expected = {f"hf://datasets/me/set/{name}/{index}.jpg": image for index, image in enumerate(IMAGES)}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for source in ("hf://datasets/me/set", "hf://datasets/me/set/data/*.parquet"):
            assert process.submit(read_sources, source).result() == expected
    assert all("/me/set" in path for path, _ in http_server.requests)


LOADER_SCRIPT = """
import datasets, sys
folders = datasets.load_dataset("imagefolder", data_dir="folders")
table = datasets.load_dataset("parquet", data_files="set.parquet")["train"]
print({split: len(rows) for split, rows in folders.items()}, len(folders["train"].features["label"].names))
print(len(table), table[0]["image"].size == (table[0]["width"], table[0]["height"]))
"""


@pytest.mark.slow
def test_datasets_loads_every_image_of_an_export(collection, client, working_directory, monkeypatch):
    files = sorted(collection.glob("0-*"))[:12]
    write_files(
        working_directory,
        {
            f"crawl/steam-train-{index}.jpg" if index % 5 else f"crawl/{index}.jpg": file.read_bytes()
            for index, file in enumerate(files)
        },
    )
    result = (
        commonsight.discover("crawl", "store", client=client, categories=2, features="fake")
        .name(0, "train")
        .name(1, "test")
    )
    images = result.export("folders", "folders").images
    result.export("parquet", "set.parquet", images="copy")
    monkeypatch.setenv("HF_HOME", str(working_directory / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    process = subprocess.run([sys.executable, "-c", LOADER_SCRIPT], capture_output=True, text=True)
    assert process.stdout.splitlines() == [f"{{'train': {images}}} 2", f"{images} True"], process.stderr


@pytest.mark.parametrize(
    ("export_format", "out", "options", "source"),
    [
        ("parquet", "set.parquet", {"images": "copy"}, "set.parquet"),
        ("parquet", "set.parquet", {}, "set.parquet"),
        ("coco", "set", {}, "set/annotations.json"),
        ("coco", "set.json", {}, "set.json"),
        ("folders", "set", {}, "set"),
    ],
)
def test_exports_are_valid_sources(fake_store, working_directory, export_format, out, options, source):
    result = commonsight.open(fake_store)
    result.export(export_format, out, top=3, **options)
    top_paths = result.images.query("status == 'ok' and rank <= 3").path
    assert sorted(read_sources(source).values()) == sorted(read_sources(*top_paths).values())
