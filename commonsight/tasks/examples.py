"""Reading and encoding `--examples`, whose images may be inside the store or outside it."""

import logging
import os
from pathlib import Path

import numpy as np
import pandas as pd

from commonsight.base.arrays import Array
from commonsight.base.formatting import format_count
from commonsight.catalog.inputs import Inputs
from commonsight.datasets.image_lookup import ImageLookup
from commonsight.datasets.labels import read_labels
from commonsight.errors import UsageError
from commonsight.planning.context import RunContext
from commonsight.settings import Settings
from commonsight.sources.files import create_local_item
from commonsight.storage.blocks import compute_block_key, read_block, write_block
from commonsight.storage.names import validate_name
from commonsight.storage.store import Store
from commonsight.tasks.embed import extract_with_embeddings
from commonsight.tasks.extract import ReadResult, split_into_shards

log = logging.getLogger(__name__)

MAX_EXAMPLES = 20_000


def read_examples(file: str) -> pd.DataFrame:
    """Return the first label of each image in `file`, a label file or a directory of classes."""
    labels = read_labels(file).drop_duplicates("path")
    if not 0 < len(labels) <= MAX_EXAMPLES:
        raise UsageError(
            f"--examples {file} has {format_count(len(labels), 'labelled image')}; "
            f"give from 1 to {MAX_EXAMPLES:,}"
        )
    first_names = labels.groupby("label")["name"].transform("first")
    return labels.assign(name=first_names.map(validate_name))


def store_examples(context: RunContext, examples_path: str, inputs: Inputs) -> str:
    """Encode the examples that `examples_path` labels, and return the key of their block."""
    settings = context.settings
    executor = context.executor
    labels = read_examples(examples_path)
    items = _locate_examples(labels, Path(examples_path).absolute(), inputs)
    examples = []
    jobs = split_into_shards(items, settings.runtime, executor.thread_count)
    for job, (results, arrays) in executor.map_jobs("Reading examples", _encode_examples, jobs, settings):
        for name, path, result in zip(job["name"], job["path"], results, strict=True):
            if "reason" in result:
                raise UsageError(f"the example {path} cannot be read: {result['reason']}")
            record = {key: array[result["row"]] for key, array in arrays.items()}
            examples.append((result["digest"], name, record))
    examples.sort(key=lambda example: example[:2])
    digests, names, records = zip(*examples, strict=True)
    stacked_arrays = {key: np.stack([record[key] for record in records]) for key in records[0]}
    return _write_examples(context.store, list(digests), list(names), stacked_arrays)


def remove_examples(store: Store, examples_key: str | None, digests: set[str]) -> str | None:
    """Return the key of a block of the examples without `digests`, or None if no example remains."""
    if not examples_key:
        return None
    block = read_block(store, examples_key)
    remaining_rows = [row for row, digest in enumerate(block.metadata["digests"]) if digest not in digests]
    if not remaining_rows:
        return None
    remaining_digests = [block.metadata["digests"][row] for row in remaining_rows]
    remaining_names = [block.metadata["names"][row] for row in remaining_rows]
    remaining_arrays = {key: array[remaining_rows] for key, array in block.arrays.items()}
    return _write_examples(store, remaining_digests, remaining_names, remaining_arrays)


def _locate_examples(labels: pd.DataFrame, file: Path, run_inputs: Inputs) -> pd.DataFrame:
    """Return `labels` with each `locator` and `version`: as listed, as stored, or next to `file`."""
    if "locator" in labels:
        return labels
    input_locations = run_inputs.table[["path", "locator", "version"]]
    inputs = input_locations.map(_select_labelled_inputs, labels["path"], file.parent).gather()
    rows = ImageLookup(inputs).find_by_paths(labels["path"], [file.parent])
    local_items = [
        create_local_item(path, os.fspath(file.parent / path.replace("\\", "/"))) for path in labels["path"]
    ]
    locations = [
        tuple(inputs[["locator", "version"]].iloc[row]) if row >= 0 else (item.locator, item.version)
        for row, item in zip(rows, local_items, strict=True)
    ]
    return labels.join(pd.DataFrame(locations, labels.index, ["locator", "version"], dtype="str"))


def _select_labelled_inputs(inputs: pd.DataFrame, paths: pd.Series[str], directory: Path) -> pd.DataFrame:
    rows = set(ImageLookup(inputs).find_by_paths(paths, [directory]))
    return inputs.iloc[sorted(rows - {-1})]  # A path that matches no input has row -1.


def _encode_examples(items: pd.DataFrame, settings: Settings) -> tuple[list[ReadResult], dict[str, Array]]:
    results, arrays = extract_with_embeddings(items, settings)
    return results, {name: arrays[name] for name in ("vector", "embedding") if name in arrays}


def _write_examples(store: Store, digests: list[str], names: list[str], arrays: dict[str, Array]) -> str:
    metadata = {"digests": digests, "names": names}
    key = compute_block_key("models", "examples", metadata, sorted(arrays))
    write_block(store, key, arrays, metadata)
    return key
