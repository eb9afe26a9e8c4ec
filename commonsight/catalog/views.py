"""Writing a store's CSV views: results.csv, objects.csv, ranking.csv and issues.csv.

A view that the user has edited is copied before it is replaced. See `edited_files`.
"""

import io
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd

from commonsight.base.csv_writer import encode_csv
from commonsight.catalog.edited_files import (
    compute_checksum,
    preserve_edits,
    read_checksums,
    record_checksums,
)
from commonsight.catalog.tables import list_partitions, read_table
from commonsight.errors import CommonsightError
from commonsight.storage.manifest import read_manifest
from commonsight.storage.names import read_all_names
from commonsight.storage.schema import ISSUE_COLUMNS, ISSUES_FILE, OBJECT_COLUMNS, RESULT_COLUMNS
from commonsight.storage.store import Store
from commonsight.storage.upgrade import FORMAT_1_RESULT_COLUMNS

log = logging.getLogger(__name__)

RESULTS_FILE = "results.csv"
OBJECTS_FILE = "objects.csv"
RANKING_FILE = "ranking.csv"
VIEW_FILES = (RESULTS_FILE, OBJECTS_FILE, RANKING_FILE, ISSUES_FILE)

# Returns a file's content in chunks. It is called again if the first write fails.
type ChunkFactory = Callable[[], Iterable[bytes]]


def add_name_column(table: pd.DataFrame, names: dict[int, str]) -> pd.DataFrame:
    """Return `table` with a `name` column: each row's category name from `names`, or an empty string."""
    return table.assign(name=table["category"].map(names).astype("str").fillna(""))


def build_results_table(images: pd.DataFrame, names: dict[int, str]) -> pd.DataFrame:
    """Return the rows of the image table `images` with the columns of results.csv."""
    return add_name_column(images, names)[list(RESULT_COLUMNS)]


def write_view(store: Store, name: str, content: bytes | ChunkFactory) -> None:
    """Replace the view `name`, after copying it if the user has edited it.

    If another program has locked the file, as Excel does on Windows, write the pending file instead.
    """
    previous_checksums = preserve_view_edits(store, name)
    pending_name = get_pending_file_name(name)

    def generate_chunks() -> Iterator[bytes]:
        chunks = [content] if isinstance(content, bytes) else content()
        return record_checksums(store, _get_checksum_file(name), previous_checksums, chunks)

    try:
        store.write(name, generate_chunks(), durable=True)
    except PermissionError:
        store.write(pending_name, generate_chunks(), durable=True)
        log.warning(
            "%s/%s is open in another program, so the new table is %s until the next run.",
            store.url,
            name,
            pending_name,
        )
    else:
        with suppress(PermissionError):
            store.delete(pending_name)


def preserve_view_edits(store: Store, name: str) -> list[str | None]:
    """Copy the view `name` and its pending file if they were edited. Return the checksum of each."""
    is_generated = partial(_is_unedited_without_checksum, store, name)
    checksum_file = _get_checksum_file(name)
    return [
        preserve_edits(store, file_name, checksum_file, is_generated)
        for file_name in (name, get_pending_file_name(name))
    ]


def get_pending_file_name(name: str) -> str:
    """Return the name of the file that holds the view `name` while the view's own file is locked."""
    return name.replace(".csv", ".pending.csv")


def rewrite_results_with_names(store: Store) -> None:
    """Rewrite results.csv with the current category names, if the store has results."""
    manifest = read_manifest(store)
    if manifest is None or not manifest.run:
        return
    names = read_all_names(store, manifest)
    image_partitions = list_partitions(store, manifest, "images")
    columns = [column for column in RESULT_COLUMNS if column != "name"]

    def generate_chunks() -> Iterator[bytes]:
        for index, partition in enumerate(image_partitions):
            yield encode_csv(build_results_table(partition.load(columns), names), index == 0)

    write_view(store, RESULTS_FILE, generate_chunks)


def is_results_file_current(store: Store) -> bool:
    """Return whether results.csv has the content that was written last."""
    return read_checksums(store, _get_checksum_file(RESULTS_FILE))[-1:] == [
        compute_checksum(store, RESULTS_FILE)
    ]


def _get_checksum_file(name: str) -> str:
    return name.replace(".csv", ".hashes")


def _is_unedited_without_checksum(store: Store, name: str, content: bytes) -> bool:
    """Return whether a view that has no checksum file is unedited.

    results.csv and objects.csv are compared with the published tables. The store has no second copy of
    ranking.csv and issues.csv, so only their header, line endings and row order can be checked.
    """
    try:
        view = pd.read_csv(io.BytesIO(content), dtype="str", keep_default_na=False)
        if name in (RESULTS_FILE, OBJECTS_FILE):
            return _equals_published_table(store, name, view)
        if (
            b"\r\n" in content
            or not view["score"].replace("", None).dropna().astype(float).is_monotonic_decreasing
        ):
            return False
        if name == ISSUES_FILE:
            return list(view) == list(ISSUE_COLUMNS)
        has_every_rank = view["rank"].astype(int).tolist() == list(range(1, len(view) + 1))
        return list(view) == ["path", "rank", "engine_rank", "score"] and has_every_rank
    except ValueError, KeyError, OSError, CommonsightError:
        return False


def _equals_published_table(store: Store, name: str, view: pd.DataFrame) -> bool:
    """Compare cell values rather than bytes, because releases differ in quoting and number formats."""
    manifest = read_manifest(store)
    if manifest is None or not manifest.run:
        return False
    if name == RESULTS_FILE:
        table = read_table(store, manifest, "images", FORMAT_1_RESULT_COLUMNS)
    else:
        table = read_table(store, manifest, "objects", list(OBJECT_COLUMNS))
    expected = pd.read_csv(io.BytesIO(encode_csv(table)), dtype="str", keep_default_na=False)
    if list(view) != list(expected) or len(view) != len(expected):
        return False

    float_columns = list(table.select_dtypes("float"))
    actual_values, expected_values = (
        frame[float_columns].replace("", None).astype(float) for frame in (view, expected)
    )
    has_equal_text = view.drop(columns=float_columns).equals(expected.drop(columns=float_columns))
    return has_equal_text and np.array_equal(actual_values, expected_values, equal_nan=True)
