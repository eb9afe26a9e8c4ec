"""Finding, for each image that has not been compared yet, the earlier images with the nearest sketches.

The search is exhaustive while that is cheap. Otherwise it uses an inverted file: each image joins the cells
of its nearest pivots, and is compared with the earlier images in those cells.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from commonsight.base.arrays import Array, Ints
from commonsight.base.tables import build_table, pack_binary_column, unpack_binary_column
from commonsight.execution.partitions import Table
from commonsight.vision.candidates import (
    SKETCH_SEGMENTS,
    SketchSegment,
    find_nearest_pivots,
    find_nearest_preceding,
)

# Images are ordered by `order` and then by digest. One that must be compared has at least this `order`.
PENDING_ORDER = 1 << 62
# More cells for each image find more of the weaker pairs, at a cost that grows with their number.
CELLS = 4
# In a huge cell, such as a million copies, an image is compared with at most this many predecessors.
WINDOW = 16_384
_BLOCK_SIZE = 4_096  # in an exhaustive search, the images that one job compares with all the pending ones

_MATCH_DTYPES = {"image": "str", "other": "str", "order": "int64", "kind": "int64", "distance": "int64"}


class _SketchArrays(NamedTuple):
    """Rows of a table as arrays, in order of precedence."""

    keys: Array  # bytes that sort as the images do
    digests: pd.Series[str]
    order: Ints
    sketches: Array

    @classmethod
    def from_table(cls, table: pd.DataFrame, rows: Ints | None = None) -> Self:
        """Return `rows` of `table` in that order, or by default all rows in order of precedence."""
        keys = build_order_keys(table)
        rows = np.argsort(keys) if rows is None else rows
        sketches = unpack_binary_column(table["sketch"])[0].reshape(len(table), -1)
        return cls(keys[rows], table["digest"].iloc[rows], table["order"].to_numpy()[rows], sketches[rows])


def build_order_keys(images: pd.DataFrame) -> Array:
    """Return a byte string for each of `images`. They sort in the images' order of precedence."""
    order = images["order"].to_numpy(">u8").view(np.uint8).reshape(-1, 8)
    return np.hstack([order, unpack_binary_column(images["digest"])[0].reshape(-1, 32)]).view("S40").ravel()


def find_candidate_pairs(images: Table, pending_count: int) -> Table:
    """Return pairs of an `image` and an earlier `other`. `images` has `digest`, `order` and `sketch`."""
    partitioner = images.partitioner
    pivot_count = math.ceil(CELLS * math.sqrt(images.row_count / 2))  # This minimises the comparisons.
    if pending_count <= pivot_count or pending_count * images.row_count <= partitioner.partition_rows**2:
        return _search_exhaustively(images)
    return _search_inverted_file(images, pivot_count)


def _search_exhaustively(images: Table) -> Table:
    """Return the candidate pairs from comparing each pending image with all the earlier `images`."""
    queries = _SketchArrays.from_table(images.map(_select_pending).gather())
    blocks = images.map(_split_into_blocks)
    matches = blocks.run_to_table("", _compare_all, build_table(_MATCH_DTYPES), queries)
    return matches.shuffle("image").map(_select_nearest)


def _search_inverted_file(images: Table, pivot_count: int) -> Table:
    """Return the candidate pairs from comparing only the `images` that share the cell of a pivot."""
    pivots = _SketchArrays.from_table(images.reduce(_select_lowest_digests, pivot_count)).sketches
    cell_partition_count = 2 * images.partitioner.partition_count
    matches = []
    for kind in SKETCH_SEGMENTS:
        cells = images.map(_assign_cells, kind, pivots).shuffle("cell", cell_partition_count)
        matches.append(cells.map(_compare_in_cells, kind).shuffle("image"))
    return matches[0].map(_select_nearest, *matches[1:])


def _select_pending(images: pd.DataFrame) -> pd.DataFrame:
    return images[images["order"] >= PENDING_ORDER]


def _select_lowest_digests(images: pd.DataFrame, count: int) -> pd.DataFrame:
    return images.iloc[np.argsort(unpack_binary_column(images["digest"])[0].view("S32"))[:count]]


def _split_into_blocks(images: pd.DataFrame) -> list[pd.DataFrame]:
    rows = np.argsort(build_order_keys(images))
    return [images.iloc[rows[start : start + _BLOCK_SIZE]] for start in range(0, len(rows), _BLOCK_SIZE)]


def _compare_all(block: pd.DataFrame, queries: _SketchArrays) -> pd.DataFrame:
    others = _SketchArrays.from_table(block)
    stops = others.keys.searchsorted(queries.keys)
    starts = np.zeros_like(stops)
    match_tables = []
    for kind in SKETCH_SEGMENTS:
        query_sketches = kind.select_bytes(queries.sketches)
        other_sketches = kind.select_bytes(others.sketches)
        matches = find_nearest_preceding(kind, query_sketches, other_sketches, starts, stops)
        match_tables.append(_build_match_table(queries, others, kind, matches))
    return pd.concat(match_tables, ignore_index=True)


def _assign_cells(images: pd.DataFrame, kind: SketchSegment, pivots: Array) -> pd.DataFrame:
    sketches = kind.select_bytes(unpack_binary_column(images["sketch"])[0].reshape(-1, pivots.shape[1]))
    cells = find_nearest_pivots(sketches, kind.select_bytes(pivots), CELLS)
    sketched_images = images.assign(sketch=pack_binary_column(sketches, np.arange(len(images) + 1)))
    return sketched_images.iloc[np.repeat(np.arange(len(images)), cells.shape[1])].assign(cell=cells.ravel())


def _compare_in_cells(table: pd.DataFrame, kind: SketchSegment) -> pd.DataFrame:
    if table.empty:
        return build_table(_MATCH_DTYPES)
    rows = np.argsort(build_order_keys(table))
    rows = rows[np.argsort(table["cell"].to_numpy()[rows], kind="stable")]
    images = _SketchArrays.from_table(table, rows)
    cells = table["cell"].to_numpy()[rows]
    indices = np.arange(len(rows))
    starts = np.maximum(cells.searchsorted(cells), indices - WINDOW)
    stops = np.where(images.order >= PENDING_ORDER, indices, starts)
    matches = find_nearest_preceding(kind, images.sketches, images.sketches, starts, stops)
    return _build_match_table(images, images, kind, matches)


def _build_match_table(
    queries: _SketchArrays, others: _SketchArrays, kind: SketchSegment, matches: tuple[Ints, Ints, Ints]
) -> pd.DataFrame:
    query_indices, other_indices, distances = matches
    digests = {
        "image": queries.digests.array.take(query_indices),
        "other": others.digests.array.take(other_indices),
    }
    return pd.DataFrame(digests).assign(
        order=others.order[other_indices], kind=SKETCH_SEGMENTS.index(kind), distance=distances
    )


def _select_nearest(*matches: pd.DataFrame) -> pd.DataFrame:
    """Return each image's nearest few `matches` of each kind of sketch, if they are within its limits."""
    rows = pd.concat(matches, ignore_index=True).drop_duplicates(["image", "kind", "other"])
    rows = rows.sort_values(["distance", "order", "other"])
    ranks = rows.groupby(["image", "kind"]).cumcount()
    is_near = pd.Series(False, rows.index)
    for kind_index, kind in enumerate(SKETCH_SEGMENTS):
        for rank, limit in enumerate(kind.max_distances):
            is_near |= (rows["kind"] == kind_index) & (ranks == rank) & (rows["distance"] <= limit)
    return rows.loc[is_near, ["image", "other"]].drop_duplicates()
