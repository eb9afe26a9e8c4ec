"""The report's data files. A file's name is a hash of its inputs, so a run writes only new files."""

import json
from collections.abc import Sequence

import pandas as pd
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from commonsight.base.tables import is_in
from commonsight.execution.partitions import Deferred, Partitioner, Scratch, Table, defer_values, look_up_rows
from commonsight.storage.store import TEMPORARY_PREFIX, Store

REPORT_DIRECTORY = "report"
_DATA_DIRECTORY = f"{REPORT_DIRECTORY}/data"
# Increment this when the format of the data files changes, so that no file in the old format is reused.
_FORMAT_VERSION = 1


def hash_inputs(*inputs: object) -> str:
    """Return a file name for the content that is determined by the JSON-serialisable `inputs`."""
    return xxh3_64_hexdigest(json.dumps([_FORMAT_VERSION, *inputs]).encode())


def write_data_file(store: Store, name: str, json_text: str) -> None:
    """Write `json_text`, which must be ASCII, as a script. A page on a `file:` URL cannot fetch JSON."""
    store.write(f"{_DATA_DIRECTORY}/{name}.js", f"deliver({json_text});".encode("ascii"))


def add_data_files(store: Store, json_texts: Sequence[str]) -> list[str]:
    """Write a data file for each of `json_texts` that has none yet. Return the names of all their files."""

    def add_file(json_text: str) -> str:
        name = hash_inputs(xxh3_128_hexdigest(json_text.encode()))
        if not store.get_fingerprints(f"{_DATA_DIRECTORY}/{name}.js"):
            write_data_file(store, name, json_text)
        return name

    return list(store.map_concurrently(add_file, json_texts))


def list_data_files(partitioner: Partitioner) -> Table:
    """Return a table with the `name` of each existing data file, without `.js`. One task lists them all."""
    [(_, partitions)] = partitioner.map_file_jobs(
        _list_directory,
        [_DATA_DIRECTORY],
        partitioner.store,
        partitioner.partition_rows,
        partitioner.optional_scratch,
    )
    return partitioner.concatenate(partitions)


def remove_unused_files(existing_files: Table, pack_files: Table, other_files: set[str]) -> None:
    """Delete the `existing_files` that are in neither `pack_files` nor `other_files`, and temporary files."""
    store = existing_files.partitioner.store
    matching_pack_files = look_up_rows(existing_files, ["name"], pack_files, "name")
    existing_files.collect(_delete_unused_files, matching_pack_files, other_files, store)
    temporary_names = [name for name in store.list(REPORT_DIRECTORY) if name.startswith(TEMPORARY_PREFIX)]
    store.map_concurrently(store.delete, [f"{REPORT_DIRECTORY}/{name}" for name in temporary_names])


def _list_directory(
    directory: str, store: Store, partition_rows: int, scratch: Scratch | None
) -> list[Deferred[pd.DataFrame]]:
    files = pd.DataFrame({"name": [name.removesuffix(".js") for name in store.list(directory)]}, dtype="str")
    offsets = range(0, max(len(files), 1), partition_rows)
    return defer_values(scratch, [files[offset : offset + partition_rows] for offset in offsets])


def _delete_unused_files(
    existing_files: pd.DataFrame, pack_files: pd.DataFrame, other_files: set[str], store: Store
) -> None:
    names = existing_files["name"]
    unused_names = set(names[~is_in(names, pack_files["name"])]) - other_files
    file_names = [name if name.startswith(TEMPORARY_PREFIX) else f"{name}.js" for name in unused_names]
    store.map_concurrently(store.delete, [f"{_DATA_DIRECTORY}/{file_name}" for file_name in file_names])
