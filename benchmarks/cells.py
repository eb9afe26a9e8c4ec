"""Estimate the recall of the cell-based search for duplicates and families among a million images.

    python -m benchmarks.cells STORE OTHER_STORE...

The pairs are those of STORE that the exact search proposes and that are of one family. The pivots are images
of the other stores, which must hold some thousands.
"""

import math

import click
import numpy as np

import commonsight
from commonsight.storage.records import read_variable
from commonsight.tasks.deduplicate.search import CELLS
from commonsight.vision.candidates import (
    SKETCH_SEGMENTS,
    compute_sketches,
    find_nearest_pivots,
    find_nearest_preceding,
)

SIMULATED_IMAGE_COUNT = 1_000_000


def read_sketches(store: str):
    """Return the table of distinct images in `store`, and their sketches in the same order."""
    snapshot = commonsight.open(store).snapshot
    images = snapshot.images.dropna(subset="digest").drop_duplicates("digest").sort_values(["shard", "row"])
    arrays = (
        [
            read_variable(snapshot.store, shard, name)[rows["row"].to_numpy(int)]
            for name in ("vector", "signature")
        ]
        for shard, rows in images.groupby("shard")
    )
    return images, np.concatenate([compute_sketches(*shard_arrays) for shard_arrays in arrays])


@click.command(help=__doc__)
@click.argument("store")
@click.argument("other_stores", nargs=-1, required=True)
def main(store: str, other_stores: tuple[str, ...]) -> None:
    images, sketches = read_sketches(store)
    pivot_pool = np.concatenate([read_sketches(other_store)[1] for other_store in other_stores])
    pivot_count = math.ceil(CELLS * math.sqrt(SIMULATED_IMAGE_COUNT / 2))
    pivots = np.random.default_rng(0).permutation(pivot_pool)[:pivot_count]
    representatives = images["head"].fillna(images["digest"]).to_numpy()
    originals = images["original"].fillna(images["digest"]).to_numpy()
    indices = np.arange(len(images))
    shares_cell = {}
    for kind in SKETCH_SEGMENTS:
        keys = kind.select_bytes(sketches)
        cells = find_nearest_pivots(keys, kind.select_bytes(pivots), CELLS)
        for first, second, _ in zip(
            *find_nearest_preceding(kind, keys, keys, 0 * indices, indices), strict=True
        ):
            if representatives[first] == representatives[second]:
                has_common_cell = bool({*cells[first]} & {*cells[second]})
                shares_cell[first, second] = shares_cell.get((first, second)) or has_common_cell
    for name, are_copies in (("copies", True), ("relatives", False)):
        hits = [
            hit
            for (first, second), hit in shares_cell.items()
            if (originals[first] == originals[second]) == are_copies
        ]
        print(f"{name}: {sum(hits)} of {len(hits)} pairs share a cell")


if __name__ == "__main__":
    main()
