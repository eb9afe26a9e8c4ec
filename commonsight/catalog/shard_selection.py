"""`ShardSelection`: some rows of one shard, the unit of work of most stages."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from commonsight.base.arrays import Floats, Ints
from commonsight.storage.records import read_records
from commonsight.storage.store import Store
from commonsight.vision.features import Features


@dataclass(frozen=True)
class ShardSelection:
    """Some rows of one shard, in ascending order."""

    shard: str
    rows: list[int]
    digests: list[str]
    table_indices: list[int]  # each row's index in the table that it was selected from
    scenes: dict[int, Floats] = field(default_factory=dict)  # by row, for the frames of a fixed camera

    def __len__(self) -> int:
        return len(self.rows)

    def read_features(self, store: Store) -> list[Features]:
        """Return the stored features of these rows."""
        return read_records(store, self.shard, Features, self.rows)


def group_by_shard(images: pd.DataFrame) -> list[ShardSelection]:
    """Return a selection for each shard in `images`, from `digest`, `shard`, `row` and any `scene`."""
    rows = images["row"].to_numpy(int)
    digests = images["digest"].to_numpy(object)
    scenes = images["scene"].to_numpy() if "scene" in images else np.full(len(images), None)
    selections = []
    indices_by_shard = images.groupby("shard").indices
    for shard in sorted(indices_by_shard, key=str):
        group_indices = indices_by_shard[shard]
        indices = np.asarray(group_indices)[np.argsort(rows[group_indices])]
        shard_scenes = {int(rows[index]): scenes[index] for index in indices if scenes[index] is not None}
        selection = ShardSelection(
            str(shard), rows[indices].tolist(), digests[indices].tolist(), indices.tolist(), shard_scenes
        )
        selections.append(selection)
    return selections


def compute_table_order(selections: list[ShardSelection]) -> Ints:
    """Return the permutation that puts the concatenated rows of `selections` back in table order."""
    return np.argsort(np.concatenate([selection.table_indices for selection in selections]))
