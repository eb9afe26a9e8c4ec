"""The review queue: the images whose correction would help most."""

import pandas as pd

from commonsight.catalog.lookup import read_vectors
from commonsight.catalog.snapshot import Snapshot
from commonsight.clustering.graph import Graph
from commonsight.clustering.merging import TreeParameters
from commonsight.clustering.review_queue import select_for_review

# The queue is chosen from a sample of this size, so that its cost does not grow with the store.
MAX_UNREVIEWED = 2_500
MAX_REVIEWED = 500
MAX_SHARDS = 200


def build_review_queue(snapshot: Snapshot, count: int) -> pd.DataFrame:
    """Return up to `count` rows of `snapshot.images`, best first. None has been corrected or confirmed."""
    images = snapshot.images
    images = images[images["status"].isin(["ok", "off_topic"]) & ~images["blank"]]
    sampled_shards = sorted(snapshot.shards)[:MAX_SHARDS]
    images = images[images["shard"].isin(sampled_shards)].sort_values("digest")
    is_reviewed = images["corrected"].eq(True).fillna(False)
    images = pd.concat([images[is_reviewed].head(MAX_REVIEWED), images[~is_reviewed].head(MAX_UNREVIEWED)])
    if len(images) < 2:
        return images[:0]
    graph = Graph.from_vectors(read_vectors(snapshot, images), TreeParameters.neighbour_count)
    groups = images["category"].fillna(-1).to_numpy(int)
    indices = select_for_review(graph, groups, is_reviewed[images.index].to_numpy(bool), count)
    return images.iloc[indices]
