"""Small Parquet files that decode to gigabytes, as image files, lists and label tables."""

import io
import json
import subprocess
import sys
from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from commonsight.base import parquet
from commonsight.base.table_reader import parse_table
from commonsight.sources import list_sources, read_items

MEGABYTE = 2**20
ROW_COUNT = 4_000
# Every oversized file decodes to a gigabyte or more, or holds a cell that Arrow would copy several times.
LARGE_CELL_SIZE = 400 * MEGABYTE
MAX_PEAK_GROWTH = 300 * MEGABYTE

# Reads each file under an address space limit, and prints the results and the peak RSS growth as JSON.
READER_SCRIPT = """
import collections, json, pathlib, resource, sys
from commonsight.datasets.labels import read_labels
from commonsight.errors import UsageError
from commonsight.sources import list_sources, read_items

def get_memory(field):
    return int(pathlib.Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) * 1024

def count_contents(source):
    contents = read_items(list_sources([source]))
    return collections.Counter("ok" if isinstance(data, bytes) else str(data) for data in contents)

readers = {
    "images": count_contents,
    "lists": lambda path: len(list_sources([path])),
    "labels": lambda path: len(read_labels(path)),
}
resource.setrlimit(resource.RLIMIT_AS, (get_memory("VmSize") + 3 * 2**30,) * 2)
initial_size = get_memory("VmRSS")
results = {}
for kind, read in readers.items():
    for path in sorted(pathlib.Path(kind).iterdir()):
        try:
            result = read(str(path))
        except UsageError as error:
            result = str(error)
        results[f"{kind}/{path.stem}"] = result, get_memory("VmHWM") - initial_size
print(json.dumps(results))
"""


def encode_png(padding_size=0):
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "PNG")
    return file.getvalue() + bytes(padding_size)


def encode_parquet(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **{"compression": "zstd", "store_schema": False} | options)
    return file.getvalue()


def repeat_value(value, row_count=ROW_COUNT):
    return pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int32), [value])


def encode_varint(value, length=5):
    """Return `value` in Thrift's zigzag encoding, padded to `length` bytes."""
    groups = [(2 * value >> 7 * index) & 0x7F for index in range(length)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def understate_footer(data):
    """Return the file with a footer that declares 1,000 uncompressed bytes for its first column."""
    metadata = pq.read_metadata(io.BytesIO(data))
    size = encode_varint(metadata.row_group(0).column(0).total_uncompressed_size)
    footer_start = len(data) - 8 - metadata.serialized_size
    patched = data[:footer_start] + data[footer_start:].replace(size, encode_varint(1_000))
    assert pq.read_metadata(io.BytesIO(patched)).row_group(0).column(0).total_uncompressed_size == 1_000
    return patched


def encode_large_cell(column_name, cell_type, **options):
    offsets = pa.py_buffer(np.array([0, LARGE_CELL_SIZE], np.int32))
    cell = pa.Array.from_buffers(cell_type, 1, [None, offsets, pa.py_buffer(bytes(LARGE_CELL_SIZE))])
    return encode_parquet({column_name: cell, "label": ["cat"]}, write_statistics=False, **options)


def encode_repeated_prefix(text):
    """Return a table whose `path` column repeats 1,024 times a value that is stored once, as a prefix."""
    views = pa.array([text], pa.string_view())
    _, view_buffer, data_buffer = views.buffers()
    buffers = [None, pa.py_buffer(view_buffer.to_pybytes() * 1_024), data_buffer]
    paths = pa.Array.from_buffers(pa.string_view(), 1_024, buffers)
    options = {"use_dictionary": False, "column_encoding": {"path": "DELTA_BYTE_ARRAY"}}
    return encode_parquet({"path": paths, "label": ["cat"] * 1_024}, write_statistics=False, **options)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Map each file's name to the result of reading it and the process's peak RSS growth by then."""
    if sys.platform != "linux":
        pytest.skip("the memory measurements use /proc")
    long_text = "x" * MEGABYTE
    paths = [f"{index}.jpg" for index in range(ROW_COUNT)]
    labels = ["cat"] * ROW_COUNT
    large_image = encode_large_cell("image", pa.binary(), use_dictionary=False)
    large_path = encode_large_cell("path", pa.string())
    image_files = {
        "large_cell": large_image,
        "large_dictionary_cell": encode_large_cell("content", pa.binary()),
        "understated_footer": understate_footer(large_image),
        "repeated_name": encode_parquet(
            {"image": repeat_value(encode_png()), "key": repeat_value(long_text)}
        ),
        "repeated_image": encode_parquet({"image": repeat_value(encode_png(MEGABYTE))}),
        "unused_column": encode_parquet({"image": repeat_value(encode_png()), "x": repeat_value(long_text)}),
    }
    tables = {
        "large_cell": large_path,
        "understated_footer": understate_footer(large_path),
        "repeated_value": encode_parquet({"path": repeat_value(long_text), "label": labels}),
        "categorical": encode_parquet({"path": repeat_value(long_text), "label": labels}, store_schema=True),
        "repeated_prefix": encode_repeated_prefix(long_text),
        "many_rows": encode_parquet({"path": pa.nulls(20_000_000, pa.string())}),
        "unused_column": encode_parquet({"path": paths, "label": labels, "notes": repeat_value(long_text)}),
    }
    root = tmp_path_factory.mktemp("parquet")
    files = {f"{kind}/{name}.parquet": data for kind in ("lists", "labels") for name, data in tables.items()}
    for name, data in image_files.items():
        files[f"images/{name}/a.parquet"] = data
        files[f"images/{name}/b.png"] = encode_png()
    for name, data in files.items():
        assert len(data) < 100_000
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)

    process = subprocess.run([sys.executable, "-c", READER_SCRIPT], cwd=root, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.slow
def test_peak_memory_is_bounded(results):
    assert {name: growth for name, (_, growth) in results.items() if growth > MAX_PEAK_GROWTH} == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["large_cell", "large_dictionary_cell", "understated_footer", "repeated_name"]
)
def test_oversized_image_file_gets_unreadable_row_and_other_files_are_read(results, name):
    counts = dict(results[f"images/{name}"][0])
    assert counts.pop("ok") == 1
    [(reason, row_count)] = counts.items()
    assert "over the limit" in reason
    assert row_count == 1


@pytest.mark.slow
def test_repeated_large_image_is_read_up_to_the_expansion_limit(results):
    counts = dict(results["images/repeated_image"][0])
    readable_count = counts.pop("ok") - 1
    assert 480 <= readable_count <= 512
    [(reason, row_count)] = counts.items()
    assert "over the limit" in reason
    assert row_count == ROW_COUNT - readable_count


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lists", "labels"])
@pytest.mark.parametrize(
    "name",
    ["large_cell", "understated_footer", "repeated_value", "categorical", "repeated_prefix", "many_rows"],
)
def test_oversized_table_is_refused_by_name(results, kind, name):
    message, _ = results[f"{kind}/{name}"]
    assert f"{kind}/{name}.parquet" in message
    assert "over the limit" in message


@pytest.mark.slow
def test_unused_columns_are_not_decoded(results):
    assert results["images/unused_column"][0] == {"ok": ROW_COUNT + 1}
    assert results["lists/unused_column"][0] == ROW_COUNT
    assert results["labels/unused_column"][0] == ROW_COUNT


WRITER_OPTIONS = [
    {},
    {"use_dictionary": False, "data_page_version": "2.0", "write_page_checksum": True},
    {"dictionary_pagesize_limit": 100, "write_batch_size": 7, "data_page_size": 100, "row_group_size": 70},
    {"use_dictionary": False, "column_encoding": {"path": "DELTA_BYTE_ARRAY"}, "compression": "none"},
    {"use_dictionary": False, "column_encoding": {"path": "DELTA_LENGTH_BYTE_ARRAY"}},
    {"store_schema": True},
]


@pytest.mark.parametrize("options", WRITER_OPTIONS)
def test_table_equals_arrows_unbounded_read(options):
    columns = {
        "path": [f"{index}.jpg" for index in range(200)],
        "category": pa.array(["a", None] * 100).dictionary_encode(),
        "large": pa.array(["a", "b"] * 100, pa.large_string()),
        "view": pa.array(["a", "b"] * 100, pa.string_view()),
        "a.b": [1, None] * 100,
        "float": [0.5, None] * 100,
        "flag": [True, False] * 100,
        "decimal": [Decimal("1.5"), None] * 100,
        "time": [datetime(2020, 1, 2, 3), None] * 100,
        "empty": pa.nulls(200),
    }
    data = encode_parquet({"a": [{"b": 7, "c": [1]}] * 200, "bytes": [b"x"] * 200} | columns, **options)
    expected = pq.read_table(io.BytesIO(data)).select(list(columns)).to_pandas(integer_object_nulls=True)
    table = parse_table(data, "a.parquet", ["path"], extra_columns=[*columns, "a", "bytes"])
    pd.testing.assert_frame_equal(table.reset_index(drop=True), expected.astype("str").fillna(""))


@pytest.mark.parametrize("options", WRITER_OPTIONS)
def test_images_are_read_across_pages_and_buffers(tmp_path, monkeypatch, options):
    monkeypatch.setattr(parquet, "_BUFFER_SIZE", 1_000)
    random = np.random.default_rng(0)
    images = [encode_png() + random.bytes(size) for size in random.integers(1, 30_000, 200)]
    (tmp_path / "a.parquet").write_bytes(encode_parquet({"image": images, "path": ["a"] * 200}, **options))
    assert list(read_items(list_sources([tmp_path / "a.parquet"]))) == images
