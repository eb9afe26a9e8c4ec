"""Blocks: immutable zarr groups, keyed by a hash of their inputs, and verified on every read.

zarr reads a missing chunk as zeros, which would hide damage. So each array is a single chunk, whose checksum
is in the group's attributes. The group's zarr.json is written last, and marks the block as complete.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest
lazy import zarr
lazy from zarr.codecs import ZstdCodec

from commonsight.base.arrays import Array
from commonsight.errors import CommonsightError
from commonsight.storage.schema import BLOCK_VERSION, VARIABLES
from commonsight.storage.store import Store
from commonsight.storage.upgrade import upgrade_arrays

# The directories of a store that hold content-addressed data. Every key starts with one of them.
BLOCK_KINDS = ("shards", "embeddings", "instances", "observations", "findings", "models", "tables")
COMPLETION_MARKER = "zarr.json"


class DamagedError(CommonsightError):
    """The block or table partition at `key` is missing, or does not match its checksum."""

    def __init__(self, url: str, key: str) -> None:
        super().__init__(url, key)
        self.key = key

    def __str__(self) -> str:
        return (
            f"{self.args[0]}/{self.key} is missing or damaged; if a run has just replaced it, try again, "
            "and otherwise rebuild it with `commonsight discover`, adding --refit if that finds nothing to do"
        )


@dataclass(frozen=True)
class Block:
    """The contents of a block: arrays by name, and JSON metadata."""

    arrays: dict[str, Array]
    metadata: Any


def compute_block_key(kind: str, *inputs: Any) -> str:
    """Return the key `kind/HASH` of the block whose content is determined by the JSON values `inputs`."""
    serialized_inputs = json.dumps([BLOCK_VERSION, *inputs], sort_keys=True).encode()
    return f"{kind}/{xxh3_128_hexdigest(serialized_inputs)[:24]}"


def write_block(store: Store, key: str, arrays: Mapping[str, Array], metadata: Any = None) -> None:
    """Write `arrays` and the JSON value `metadata` to `store` under `key`, the completion marker last."""
    files: dict[str, Any] = {}
    memory_store = zarr.storage.MemoryStore(files)
    array_index = {}
    for name, array in arrays.items():
        variable = VARIABLES.get(name)
        zarr.create_array(
            memory_store,
            name=name,
            data=array,
            chunks=tuple(max(length, 1) for length in array.shape),
            compressors=ZstdCodec(level=3),
            chunk_key_encoding={"name": "v2", "separator": "."},
            dimension_names=variable.dimensions if variable else None,
            attributes={"description": variable.description, "step": variable.step} if variable else {},
            config={"write_empty_chunks": True, "order": "C"},
        )
        chunk = files[_get_chunk_path(name, array.shape)].to_bytes() if array.size else b""
        array_index[name] = [array.dtype.newbyteorder("<").str, array.shape, xxh3_64_hexdigest(chunk)]
    attributes = {"arrays": array_index, "notes": metadata}
    attributes["hash"] = _hash_attributes(attributes)
    # zarr has already created a root group without attributes. This group's zarr.json replaces it.
    zarr.create_group(memory_store, overwrite=False, path="marker", attributes=attributes)
    del files[COMPLETION_MARKER]
    marker = files.pop(f"marker/{COMPLETION_MARKER}")
    store.map_concurrently(lambda name: store.write(f"{key}/{name}", files[name].to_bytes()), files)
    store.write(f"{key}/{COMPLETION_MARKER}", marker.to_bytes())


def read_block(store: Store, key: str, names: Iterable[str] | None = None) -> Block:
    """Read the arrays called `names`, or all arrays, of the block at `key`. Raise `DamagedError` on damage.

    The chunks are decompressed directly, which is ten times as fast as reading them through zarr.
    """
    try:
        attributes = json.loads(store.read(f"{key}/{COMPLETION_MARKER}"))["attributes"]
        if attributes.pop("hash") != _hash_attributes(attributes):
            raise ValueError("the attributes do not match their checksum")
    except FileNotFoundError, ValueError, KeyError, TypeError, AttributeError:
        raise DamagedError(store.url, key) from None

    def read_array(name: str) -> Array:
        dtype, shape, expected_checksum = attributes["arrays"][name]
        byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
        try:
            chunk = store.read(f"{key}/{_get_chunk_path(name, shape)}") if byte_count else b""
        except FileNotFoundError:
            raise DamagedError(store.url, key) from None
        if xxh3_64_hexdigest(chunk) != expected_checksum:
            raise DamagedError(store.url, key)
        buffer = pa.decompress(chunk, byte_count, "zstd") if byte_count else b""
        return np.frombuffer(buffer, dtype).reshape(shape)

    names = list(attributes["arrays"] if names is None else names)
    arrays = dict(zip(names, store.map_concurrently(read_array, names), strict=True))
    return Block(upgrade_arrays(arrays), attributes["notes"])


def read_block_if_valid(store: Store, key: str) -> Block | None:
    """Return the block at `key`, or None if it is missing, incomplete or damaged."""
    try:
        return read_block(store, key)
    except DamagedError:
        return None


def _get_chunk_path(array_name: str, shape: Sequence[int]) -> str:
    """Return the path of an array's only chunk within its block, such as `frames/0.0.0`."""
    return f"{array_name}/{'.'.join('0' * len(shape))}"


def _hash_attributes(attributes: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(attributes, sort_keys=True).encode())
