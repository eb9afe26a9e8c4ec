"""Writes thumbnails and patch predictions in packs.

A pack is up to `PACK_SIZE` consecutive rows of one shard, and an image's slot is its offset in the pack.
Each pack has two data files: `thumbnails`, and `findings` for the patch predictions.
"""

import json
import zlib
from base64 import b64encode
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from commonsight.base.arrays import Array, Floats
from commonsight.base.tables import is_in
from commonsight.execution.partitions import Table, look_up_rows
from commonsight.report.files import hash_inputs, write_data_file
from commonsight.report.keys import KEY_LENGTH
from commonsight.storage.records import PatchPredictions, read_predictions, read_thumbnails
from commonsight.storage.store import Store

# Each tile on the screen may need a different pack, so larger packs would make the page slower.
PACK_SIZE = 32
# Limits on what the page shows for one image.
MAX_PATCHES = 150  # keypoint regions; a grid is shown whole
MAX_EXEMPLARS = 3
MAX_MATCH_LINES = 10  # for each exemplar

FILE_COLUMNS = ["thumbnails", "findings"]  # the columns that name a pack's files


@dataclass(frozen=True)
class PackJob:
    """The missing pack files of one shard. Each dict maps a file's name to the shard's rows that it holds."""

    shard: str
    predictions_key: str  # the block that holds the shard's predictions
    thumbnail_files: dict[str, list[int]] = field(default_factory=dict)
    prediction_files: dict[str, list[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        """Return the number of images, for the progress bar."""
        return sum(map(len, (self.prediction_files or self.thumbnail_files).values()))


def write_packs(images: Table, prediction_keys: dict[str, str], existing_files: Table) -> Table:
    """Write the pack files that are not in `existing_files`. `prediction_keys` maps shards to their blocks.

    Return a table with a row for each `shard` and `pack`, which names its files in `FILE_COLUMNS`.
    """
    packs = images[["shard", "row"]].shuffle("shard").map(_group_into_packs, prediction_keys).persist()
    jobs = packs.map(_plan_jobs, look_up_rows(packs, FILE_COLUMNS, existing_files, "name"), prediction_keys)
    jobs.run_jobs("Reporting", _write_pack_files, images.partitioner.store)
    return packs[["shard", "pack", *FILE_COLUMNS]]


def list_pack_files(packs: pd.DataFrame) -> pd.DataFrame:
    """Return a table with the `name` of every file of `packs`."""
    return pd.DataFrame({"name": pd.concat([packs[column] for column in FILE_COLUMNS], ignore_index=True)})


def _group_into_packs(images: pd.DataFrame, prediction_keys: dict[str, str]) -> pd.DataFrame:
    """Return a row for each pack, with its file names and a `slot_mask` that has a bit for each used slot.

    A removed image can remain in its shard, so the mask is needed to keep its thumbnail out of the report.
    """
    images = images.dropna().drop_duplicates()
    rows = images["row"].to_numpy(np.int64)
    slots = images.assign(pack=rows // PACK_SIZE, slot_mask=1 << rows % PACK_SIZE)
    packs = slots.groupby(["shard", "pack"], as_index=False)[["slot_mask"]].sum()
    thumbnail_files = []
    prediction_files = []
    for shard, pack, slot_mask in packs[["shard", "pack", "slot_mask"]].to_numpy().tolist():
        pack_rows = _list_pack_rows(pack, slot_mask)
        thumbnail_files.append(hash_inputs(shard, pack_rows))
        prediction_files.append(hash_inputs(prediction_keys[shard], pack_rows))
    return packs.assign(
        thumbnails=pd.array(thumbnail_files, "str"), findings=pd.array(prediction_files, "str")
    )


def _list_pack_rows(pack: int, slot_mask: int) -> list[int]:
    return [pack * PACK_SIZE + slot for slot in range(PACK_SIZE) if slot_mask >> slot & 1]


def _plan_jobs(
    packs: pd.DataFrame, existing_files: pd.DataFrame, prediction_keys: dict[str, str]
) -> list[PackJob]:
    """Return a job for each shard that has pack files which are not in `existing_files`."""
    jobs: dict[str, PackJob] = {}
    for column in FILE_COLUMNS:
        missing = packs[~is_in(packs[column], existing_files["name"])]
        missing_rows = missing[["shard", column, "pack", "slot_mask"]].to_numpy().tolist()
        for shard, name, pack, slot_mask in missing_rows:
            job = jobs.setdefault(shard, PackJob(shard, prediction_keys[shard]))
            files = job.thumbnail_files if column == "thumbnails" else job.prediction_files
            files[name] = _list_pack_rows(pack, slot_mask)
    return list(jobs.values())


def _write_pack_files(job: PackJob, store: Store) -> None:
    """Write the files of `job`. Each is a JSON object by slot; that of predictions is deflated, in base64."""
    thumbnails = read_thumbnails(store, job.shard) if job.thumbnail_files else []
    predictions = read_predictions(store, job.shard, job.predictions_key) if job.prediction_files else []
    json_texts = {}
    for name, rows in job.thumbnail_files.items():
        entries = (f'{row % PACK_SIZE}:"{b64encode(thumbnails[row]).decode()}"' for row in rows)
        json_texts[name] = "{" + ",".join(entries) + "}"
    for name, rows in job.prediction_files.items():
        json_text = json.dumps({row % PACK_SIZE: _serialize_predictions(predictions[row]) for row in rows})
        json_texts[name] = f'"{b64encode(zlib.compress(json_text.encode(), 4)).decode()}"'
    store.map_concurrently(lambda name: write_data_file(store, name, json_texts[name]), json_texts)


def _serialize_predictions(predictions: PatchPredictions) -> dict[str, Any]:
    """Return the `PatchPredictions` object that the page's `types.d.ts` declares.

    A patch is a byte each for its posterior, reward and instance, then for x and y unless it is on a grid.
    """
    scores = np.stack([predictions.posterior, predictions.reward], axis=1)
    # Sixteen levels look the same as 256, and compress far better.
    patches: Floats = np.column_stack([np.rint(scores * 15) / 15, (predictions.instance + 1) / 255])
    if not predictions.grid[0]:
        strongest = np.argsort(-scores.sum(axis=1))[:MAX_PATCHES]
        patches = np.column_stack([patches, predictions.frames[:, :, 2]])[strongest]
    return {
        "grid": predictions.grid,
        "patches": _encode_fractions(patches),
        "rewarded": bool(predictions.reward.any()),
        "matches": [
            (digest[:KEY_LENGTH], _encode_fractions(point_pairs[:MAX_MATCH_LINES]))
            for digest, point_pairs in predictions.matches[:MAX_EXEMPLARS]
            if len(point_pairs)
        ],
    }


def _encode_fractions(fractions: Array) -> str:
    """Quantise `fractions` in [0, 1] to one byte each, and return the bytes in hexadecimal."""
    return bytes((fractions * 255 + 0.5).clip(0, 255).astype(np.uint8)).hex()
