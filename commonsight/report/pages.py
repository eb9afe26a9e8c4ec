"""Writes the data files for the page's image table, its index of keys, and its groups of related images.

A group of related images, `kin` in the data files, is a family or an image with its duplicates.
"""

import json
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from commonsight.base.arrays import Array, compute_offsets
from commonsight.base.tables import is_in, join_strings, unpack_binary_column
from commonsight.execution.partitions import PartitionedTable, Table, compute_aligned_column, compute_ranks
from commonsight.report.files import add_data_files
from commonsight.report.json_arrays import join_as_list, serialize_column, serialize_rows
from commonsight.report.keys import KEY_LENGTH, compute_image_keys
from commonsight.report.packs import FILE_COLUMNS, PACK_SIZE
from commonsight.sources.locators import split_strings, to_absolute_paths
from commonsight.storage.store import Store

# The columns that are copied from the store's table of images.
STORED_COLUMNS = [
    *("path", "status", "category", "nearest", "subcategory", "score", "rank", "angle", "reason", "flags"),
    *("added", "recategorised", "corrected", "width", "height"),
]
# The fields of `ImageRow` in the page's `types.d.ts`, which describes them.
COLUMNS = [*STORED_COLUMNS, *FILE_COLUMNS, "slot", "original", "kin", "key", "folder", "objects"]
OBJECT_FIELDS = ["x0", "y0", "x1", "y1", "category", "score"]
KEYS_PER_INDEX_FILE = 4000


def group_objects_by_path(objects: pd.DataFrame, paths: pd.Series[str]) -> dict[Any, list[list[Any]]]:
    """Return the `objects` of each image in `paths`, by path. Each object is a list of `OBJECT_FIELDS`."""
    selected = objects[is_in(objects.path, paths)].sort_values("object")
    object_rows = json.loads(join_as_list(serialize_rows(selected[OBJECT_FIELDS])))
    indices_by_path = selected.groupby("path").indices
    return {path: [object_rows[index] for index in indices] for path, indices in indices_by_path.items()}


def serialize_images(
    images: pd.DataFrame,
    objects: pd.DataFrame,
    ids: Array,
    packs: pd.DataFrame,
    originals: pd.DataFrame,
    related_groups: Array,
) -> pd.DataFrame:
    """Return each image's `id`, its `key`, and its row of `COLUMNS` as `json`, for one partition.

    `originals` has the `path` and `id` of the images that duplicates refer to. `related_groups` has each
    image's group number, or -1.
    """
    image_packs = images[["shard"]].assign(pack=images["row"] // PACK_SIZE)
    absolute_paths = to_absolute_paths(images["locator"])
    original_ids = originals.rename(columns={"path": "duplicate_of"})
    pack_files = image_packs.merge(packs.astype({"pack": "Int64"}), how="left")[FILE_COLUMNS]
    image_original_ids = images[["duplicate_of"]].merge(original_ids, how="left")["id"]
    parent_directories = split_strings(absolute_paths, "/", last=True)[0]
    table = images[STORED_COLUMNS].assign(
        **pack_files,
        slot=images["row"] % PACK_SIZE,
        original=image_original_ids.astype("Int64"),
        kin=pd.Series(related_groups, dtype="Int64").mask(related_groups < 0),
        key=compute_image_keys(images),
        folder=parent_directories.mask(absolute_paths == images["path"]),
    )
    rows = serialize_rows(table, _serialize_object_lists(images, objects))
    return pd.DataFrame({"id": ids, "key": table["key"], "json": pd.array(rows, "str")})


def _serialize_object_lists(images: pd.DataFrame, objects: pd.DataFrame) -> Any:
    """Return an Arrow array with a JSON list of `objects` for each row of `images`."""
    image_indices = find_image_indices(images, objects)
    object_rows = serialize_rows(objects[OBJECT_FIELDS].iloc[np.lexsort((objects["object"], image_indices))])
    offsets = compute_offsets(np.bincount(image_indices, minlength=len(images)))
    object_lists = pa.LargeListArray.from_arrays(offsets, object_rows)
    return join_strings("", "[", pc.binary_join(object_lists, pa.scalar(",", pa.large_string())), "]")


def find_image_indices(images: pd.DataFrame, objects: pd.DataFrame) -> Array:
    """Return, for each row of `objects`, the position in `images` of the image that contains it."""
    object_paths = pa.array(objects["path"], pa.large_string())
    image_paths = pa.array(images["path"], pa.large_string())
    return np.asarray(pc.index_in(object_paths, image_paths), np.int64)


def write_pages(rows: Table, order_column: str, row_count: int, page_size: int) -> list[str]:
    """Write the `json` column of `rows` in files of `page_size` rows, and return the files' names in order.

    `order_column` numbers the rows from 0 to `row_count - 1`.
    """
    ordered_rows = rows[[order_column, "json"]].sort_by_position(order_column, row_count, page_size)
    names_by_partition = ordered_rows.collect(_write_partition_pages, page_size, rows.partitioner.store)
    return [name for names in names_by_partition for name in names]


def _write_partition_pages(rows: pd.DataFrame, page_size: int, store: Store) -> list[str]:
    json_texts = pa.array(rows["json"], pa.large_string())
    offsets = range(0, len(rows), page_size)
    page_texts = [join_as_list(json_texts[offset : offset + page_size]) for offset in offsets]
    return add_data_files(store, page_texts)


def write_index(rows: Table, image_count: int) -> list[str]:
    """Write the files that map each image's `key` to its `id`, and return their names.

    A key is in the file whose number is the key's first six hexadecimal digits, modulo the number of files.
    """
    store = rows.partitioner.store
    file_count = image_count // KEYS_PER_INDEX_FILE + 1
    keys = rows[["key", "id"]].map(_assign_index_files, file_count).shuffle("file")
    names_by_partition = keys.collect(_write_index_files, store)
    names = {number: name for partition in names_by_partition for number, name in partition.items()}
    return [names.get(number) or add_data_files(store, ["{}"])[0] for number in range(file_count)]


def _assign_index_files(keys: pd.DataFrame, file_count: int) -> pd.DataFrame:
    digits = unpack_binary_column(keys["key"])[0].reshape(-1, KEY_LENGTH)
    prefix_bytes = bytes.fromhex(digits[:, :6].tobytes().decode())
    prefixes = np.frombuffer(prefix_bytes, np.uint8).reshape(-1, 3) @ [1 << 16, 1 << 8, 1]
    return keys.assign(file=prefixes % file_count)


def _write_index_files(keys: pd.DataFrame, store: Store) -> dict[Any, str]:
    """Write a JSON object for each `file` number in `keys`. Return the files' names by number."""
    keys = keys.sort_values("id")
    entries = join_strings(":", serialize_column(keys["key"]), serialize_column(keys["id"]))
    indices_by_file = keys.groupby("file").indices
    json_texts = [
        "{" + join_as_list(entries.take(indices))[1:-1] + "}" for indices in indices_by_file.values()
    ]
    return dict(zip(indices_by_file, add_data_files(store, json_texts), strict=True))


def write_related_groups(
    images: Table, ids: PartitionedTable[Array], page_size: int
) -> tuple[PartitionedTable[Array], dict[str, Any]]:
    """Write the image `ids` of each group of related images, with the largest families first.

    Return each image's group number or -1, and a summary: the files' names as `pages`, and the number of
    groups that are `families`.
    """
    summary: dict[str, Any] = {}

    def assign_group_numbers(members: Table) -> Table:
        members = members.shuffle("group")
        member_rows = members[["group", "id", "family"]]
        groups, family_counts = member_rows.map(_collect_groups).persist_with_metadata()
        numbers = compute_ranks(groups[["negative_family_size", "first_id"]])
        numbered_groups = groups.map(_add_group_numbers, numbers).persist()
        summary["pages"] = write_pages(numbered_groups, "kin", groups.row_count, page_size)
        summary["families"] = sum(family_counts)
        return members.map(_join_group_numbers, numbered_groups[["group", "kin"]])

    members = images[["head", "digest", "family"]].map(_assign_groups, ids)
    return compute_aligned_column(members, assign_group_numbers, "kin"), summary


def _assign_groups(images: pd.DataFrame, ids: Array) -> pd.DataFrame:
    """Return each image's `group` (its representative's digest), `id`, and whether it has a `family`."""
    group_digests = images["head"].fillna(images["digest"])
    return pd.DataFrame({"group": group_digests, "id": ids, "family": images["family"].notna()})


def _collect_groups(members: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Return the groups of two or more images, each with its ids as `json`, and the number of families."""
    is_related = members["group"].duplicated(keep=False) & members["group"].notna()
    members = members[is_related].sort_values(["group", "id"])
    groups = members.groupby("group", as_index=False).agg(
        family_size=("family", "sum"), first_id=("id", "min"), size=("id", "size")
    )
    ids = members["id"].tolist()
    offsets = compute_offsets(groups["size"].to_numpy()).tolist()
    json_texts = pd.array([json.dumps(ids[start:end]) for start, end in pairwise(offsets)], "str")
    family_count = int((groups["family_size"] > 0).sum())
    return groups.assign(negative_family_size=-groups["family_size"], json=json_texts), family_count


def _add_group_numbers(groups: pd.DataFrame, numbers: Array) -> pd.DataFrame:
    return groups.assign(kin=numbers)


def _join_group_numbers(members: pd.DataFrame, groups: pd.DataFrame) -> pd.DataFrame:
    return members.assign(kin=members[["group"]].merge(groups, how="left")["kin"].fillna(-1).astype(np.int64))
