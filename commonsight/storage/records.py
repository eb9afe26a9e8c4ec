"""Conversion between per-image records and the blocks that store them.

Each field of a record declares, with a `StoredKey`, the variable in `schema.VARIABLES` that stores it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from commonsight.base.arrays import Array, Floats, normalize_vectors
from commonsight.base.stored_keys import StoredKey, from_stored, get_stored_keys, to_stored
from commonsight.pipelines.observations import Observations, Prediction
from commonsight.storage.blocks import read_block
from commonsight.storage.schema import (
    PATCH_COUNT_ARRAY,
    count_block_images,
    decode_variable,
    list_required_arrays,
    pack_records,
    unpack_records,
)
from commonsight.storage.store import Store
from commonsight.vision.features import Features


@dataclass(frozen=True)
class PatchPredictions(Prediction):
    """An image's prediction, together with the geometry of its patches from `Features`."""

    frames: Annotated[Floats, StoredKey("frames")]
    grid: Annotated[tuple[int, int], StoredKey("grid")]


def to_arrays(records: Sequence[Features | Observations]) -> dict[str, Array]:
    """Pack `records`, one for each image, into the arrays of a block."""
    return pack_records([to_stored(record) for record in records])


def from_arrays[Record: (Features, Observations, Prediction)](
    record_type: type[Record], arrays: Mapping[str, Array], rows: Sequence[int] | None = None
) -> list[Record]:
    """Unpack a `record_type` for each of `rows`, or for every row, from a block's `arrays`."""
    rows = range(count_block_images(arrays)) if rows is None else rows
    stored_records: list[dict[str, Any]] = unpack_records(arrays, _list_variables(record_type), rows)
    if record_type is Features:
        for stored in stored_records:
            stored["vector"] = normalize_vectors(stored["vector"])  # Quantisation has changed its norm.
            stored["grid"] = tuple(stored["grid"].tolist())
    return [from_stored(record_type, stored) for stored in stored_records]


def read_records[Record: (Features, Observations, Prediction)](
    store: Store, key: str, record_type: type[Record], rows: Sequence[int] | None = None
) -> list[Record]:
    """Read a `record_type` for each of `rows`, or for every row, of the block at `key`."""
    block = read_block(store, key, list_required_arrays(_list_variables(record_type)))
    return from_arrays(record_type, block.arrays, rows)


def read_predictions(store: Store, shard_key: str, predictions_key: str) -> list[PatchPredictions]:
    """Read every prediction in the block at `predictions_key`, with the patch geometry from its shard."""
    predictions = read_records(store, predictions_key, Prediction)
    geometries = _read_variables(store, shard_key, "frames", "grid")
    patch_predictions = []
    for prediction, geometry in zip(predictions, geometries, strict=True):
        stored = to_stored(prediction) | geometry | {"grid": tuple(geometry["grid"].tolist())}
        patch_predictions.append(from_stored(PatchPredictions, stored))
    return patch_predictions


def read_thumbnails(store: Store, shard_key: str) -> list[bytes]:
    """Read the WebP thumbnail of every image in the shard at `shard_key`."""
    return [values["thumbnail"].tobytes() for values in _read_variables(store, shard_key, "thumbnail")]


def read_variable(store: Store, key: str, name: str) -> Array:
    """Read and decode the variable `name`, whose first dimension is `images`, from the block at `key`."""
    return decode_variable(name, read_block(store, key, [name]).arrays[name])


def _list_variables(record_type: type) -> list[str]:
    return list(get_stored_keys(record_type).values())


def _read_variables(store: Store, key: str, *names: str) -> list[dict[str, Array]]:
    """Return, for every image in the block at `key`, its values of the variables `names`."""
    arrays = read_block(store, key, {*list_required_arrays(names), PATCH_COUNT_ARRAY}).arrays
    return unpack_records(arrays, names, range(count_block_images(arrays)))
