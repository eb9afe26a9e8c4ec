"""Finding duplicates and families from the stored sketches and thumbnails."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from commonsight.base.arrays import Array, Ints
from commonsight.base.tables import build_table, is_in
from commonsight.catalog.shard_selection import ShardSelection, group_by_shard
from commonsight.catalog.unique_images import UniqueImages
from commonsight.execution.partitions import Partitioner, Table, compute_aligned_column, look_up_rows
from commonsight.storage.records import read_thumbnails
from commonsight.storage.schema import MEASURE_COLUMNS, RELATION_COLUMNS
from commonsight.storage.store import Store
from commonsight.tasks.deduplicate.measure import compute_flags
from commonsight.tasks.deduplicate.search import PENDING_ORDER, build_order_keys, find_candidate_pairs
from commonsight.vision.families import Grouping, RelationCache, group_related_images

# The fewest and most pairs in a job. A job reads every shard with one of its images, and holds 4 KB an image.
JOB_PAIR_RANGE = (20, 10_000)
_MEMBER_COLUMNS = ["digest", "shard", "row", "order", "head", "same_frame", "may_copy"]
# A pair's two images, and the representative (`head`) of each one's family.
_PAIR_COLUMNS = ["image", "other", "image_head", "other_head"]
_RELATED_DTYPES = dict.fromkeys(_PAIR_COLUMNS, "str") | {"relation": "int64"}
_GROUPED_DTYPES = {"digest": "str", "shard": "str"} | RELATION_COLUMNS


@dataclass(frozen=True)
class _PairJob:
    """Some pairs of images to compare or group."""

    images: pd.DataFrame  # in order of precedence
    pairs: Ints  # each row has two indices into `images`, and then their relation if it is known

    def __len__(self) -> int:
        return len(self.pairs)

    def load_relations(self, store: Store) -> RelationCache:
        """Return an object that computes the relations between `images` from their thumbnails."""
        thumbnails = [b""] * len(self.images)

        def read_shard(selection: ShardSelection) -> None:
            stored = read_thumbnails(store, selection.shard)
            for index, row in zip(selection.table_indices, selection.rows, strict=True):
                thumbnails[index] = stored[row]

        store.map_concurrently(read_shard, group_by_shard(self.images))
        return RelationCache(thumbnails)


def find_relations(partitioner: Partitioner, unique_images: UniqueImages) -> Table:
    """Return the updated RELATION_COLUMNS of each of `unique_images`, with new copies marked `unconfirmed`.

    An image that was an original stays one. Among new copies, the largest with no flag is the original.
    """
    table = unique_images.table
    columns = ["digest", "shard", "row", "blank", "width", "height", "unmeasured"]
    referenced_images = look_up_rows(table, ["original", "head"], table[["digest"]])
    reopened = table[[*columns, *MEASURE_COLUMNS, *RELATION_COLUMNS]].map(
        _reset_stale_relations, referenced_images, unique_images.flag_reference
    )
    images, pending_counts = reopened.persist_with_metadata()
    grouped = images.distribute([build_table(_GROUPED_DTYPES)] * images.partition_count)
    if sum(pending_counts):
        compared = images[["digest", "order", "compared"]].map(_select_compared, table[["sketch"]]).persist()
        pairs = find_candidate_pairs(compared, sum(pending_counts)).shuffle("other")
        if pairs.row_count:
            grouped = _group_candidates(partitioner, images[_MEMBER_COLUMNS], pairs)
    relations = images[["digest", *RELATION_COLUMNS]].map(_update_relations, grouped).persist()
    originals = look_up_rows(relations, ["original"], relations[["digest", "head"]])
    return relations.map(_inherit_families, originals)


def _reset_stale_relations(
    unique_images: pd.DataFrame, referenced_images: pd.DataFrame, flag_reference: pd.DataFrame
) -> tuple[pd.DataFrame, int]:
    """Return the images without stale relations and with their precedence `order`, and the pending count."""
    is_missing = {
        name: unique_images[name].notna() & ~is_in(unique_images[name], referenced_images["digest"])
        for name in ("original", "head")
    }
    may_copy = unique_images["unmeasured"] | is_missing["original"]
    is_pending = may_copy | is_missing["head"]
    original = unique_images["original"].mask(may_copy)
    is_compared = original.isna() & ~unique_images["blank"]
    area = (unique_images["width"] * unique_images["height"]).astype("int64")
    is_flagged = compute_flags(unique_images, flag_reference).notna()
    # The sort keys, by priority: already compared before pending, unflagged before flagged, larger first.
    order = is_pending * PENDING_ORDER + is_flagged * (PENDING_ORDER // 2) + (PENDING_ORDER // 4 - area)
    images = unique_images[["digest", "shard", "row"]].assign(
        original=original,
        head=unique_images["head"].mask(is_pending),
        same_frame=unique_images["same_frame"].fillna(False).astype(bool) & ~is_pending,
        may_copy=may_copy,
        compared=is_compared,
        order=order,
    )
    return images, int((is_pending & is_compared).sum())


def _select_compared(images: pd.DataFrame, sketches: pd.DataFrame) -> pd.DataFrame:
    return images[["digest", "order"]].assign(sketch=sketches["sketch"])[images["compared"]]


def _group_candidates(partitioner: Partitioner, images: Table, pairs: Table) -> Table:
    """Verify the candidate `pairs` on any worker, and then group each connected component in one job."""

    def get_job_size(pairs: Table) -> int:
        return int(np.clip(math.ceil(pairs.row_count / partitioner.executor.thread_count), *JOB_PAIR_RANGE))

    paired_images = look_up_rows(pairs, _PAIR_COLUMNS[:2], images)
    jobs = pairs.map(_create_verification_jobs, paired_images, get_job_size(pairs))
    related = jobs.run_to_table(
        "Comparing", _verify_pairs, build_table(_RELATED_DTYPES), partitioner.store, unit="pair"
    )
    if not related.row_count:
        return images.distribute([build_table(_GROUPED_DTYPES)] * images.partition_count)
    components = compute_aligned_column(related.map(_hash_pair_digests), _label_components, "component")
    related = related.map(_assign_components, components).shuffle("component")
    related_images = look_up_rows(related, _PAIR_COLUMNS, images)
    jobs = related.map(_create_grouping_jobs, related_images, get_job_size(related))
    grouped = jobs.run_to_table("", _group_images, build_table(_GROUPED_DTYPES), partitioner.store)
    return grouped.shuffle("shard")


def _index_pairs(pairs: pd.DataFrame, images: pd.DataFrame) -> tuple[pd.DataFrame, Ints]:
    """Return `images` in order of precedence, and the two indices into them of each of `pairs`."""
    images = images.iloc[np.argsort(build_order_keys(images))].reset_index(drop=True)
    digests = pd.Index(images["digest"])
    indices = [digests.get_indexer(pd.Index(pairs[column])) for column in _PAIR_COLUMNS[:2]]
    return images, np.column_stack(indices)


def _create_job(images: pd.DataFrame, pairs: Ints, representatives: Ints | None = None) -> _PairJob:
    """Return a job of `pairs`, with only the `images` that they refer to.

    With `representatives`, the index of each image's representative or -1, the job includes those too.
    """
    endpoints = pairs[:, :2]
    referenced = endpoints if representatives is None else [endpoints, representatives[endpoints]]
    indices = np.setdiff1d(referenced, [-1])
    job_images = images.iloc[indices].reset_index(drop=True)
    job_pairs = np.column_stack([indices.searchsorted(endpoints), pairs[:, 2:]])
    return _PairJob(job_images, job_pairs)


def _create_verification_jobs(
    candidates: pd.DataFrame, images: pd.DataFrame, job_size: int
) -> list[_PairJob]:
    """Return jobs in which pairs with the same earlier image are adjacent, so its keypoints are reused."""
    images, pairs = _index_pairs(candidates, images)
    pairs = pairs[np.lexsort(pairs.T)]
    return [_create_job(images, pairs[start : start + job_size]) for start in range(0, len(pairs), job_size)]


def _verify_pairs(job: _PairJob, store: Store) -> pd.DataFrame:
    """Return the related pairs of `job`, each with its `relation`."""
    relations = job.load_relations(store)
    pair_relations = np.array([relations(*pair) for pair in job.pairs.tolist()])
    columns = (
        job.images[column].array.take(indices) for column in ("digest", "head") for indices in job.pairs.T
    )
    pairs = pd.DataFrame(dict(zip(_PAIR_COLUMNS, columns, strict=True))).assign(relation=pair_relations)
    return pairs[pair_relations > 0]


def _hash_pair_digests(related: pd.DataFrame) -> pd.DataFrame:
    """Return `related` with digests hashed to integers. A collision only puts two components in one job."""
    digests = {
        column: related[column].fillna(related[column.removesuffix("_head")]).to_numpy(object)
        for column in _PAIR_COLUMNS
    }
    hashes = {column: pd.util.hash_array(values, categorize=False) for column, values in digests.items()}
    return pd.DataFrame(hashes)


def _label_components(pairs: Table) -> Table:
    """Return `pairs` with a `component` column. One task processes all of them, at 48 bytes a pair."""
    return pairs.merge_partitions().map(_wrap_as_job).run_to_table("", _compute_components, pd.DataFrame())


def _wrap_as_job(pairs: pd.DataFrame) -> list[pd.DataFrame]:
    return [pairs]


def _compute_components(pairs: pd.DataFrame) -> pd.DataFrame:
    codes, nodes = pd.factorize(pairs[_PAIR_COLUMNS].to_numpy().ravel())
    endpoints = codes.reshape(len(pairs), -1)
    # Connect each pair's `image` with its `other` and with both representatives.
    edges = np.repeat(endpoints[:, 0], 3), endpoints[:, 1:].ravel()
    graph = coo_array((np.ones(len(edges[0]), bool), edges), (len(nodes), len(nodes)))
    _, node_components = connected_components(graph, directed=False)
    return pairs.assign(component=node_components[endpoints[:, 0]])


def _assign_components(related: pd.DataFrame, components: Array) -> pd.DataFrame:
    return related.assign(component=components)


def _create_grouping_jobs(related: pd.DataFrame, images: pd.DataFrame, job_size: int) -> list[_PairJob]:
    """Return jobs of about `job_size` pairs, none of which divides a connected component."""
    images, pairs = _index_pairs(related, images)
    components = related["component"].to_numpy()
    representatives = _index_representatives(images)
    order = np.lexsort((pairs[:, 1], pairs[:, 0], components))
    sorted_pairs = np.column_stack([pairs, related["relation"]])[order]
    component_starts = np.searchsorted(components[order], components[order])
    batch_starts = np.flatnonzero(np.diff(component_starts // job_size)) + 1
    batches = np.split(sorted_pairs, batch_starts)
    return [_create_job(images, batch, representatives) for batch in batches if len(batch)]


def _index_representatives(images: pd.DataFrame) -> Ints:
    return np.asarray(pd.Index(images["digest"]).get_indexer(pd.Index(images["head"])))


def _group_images(job: _PairJob, store: Store) -> pd.DataFrame:
    relations = job.load_relations(store)
    images = job.images
    verified_relations = {(image, other): relation for image, other, relation in job.pairs.tolist()}
    relations.cached_relations.update(verified_relations)
    no_originals = np.full(len(images), -1)
    previous = Grouping(no_originals, _index_representatives(images), images["same_frame"].to_numpy())
    grouping = group_related_images(relations, job.pairs[:, :2], previous, images["may_copy"].to_numpy())
    digests = images["digest"].array
    original, representative = (digests.take(indices, allow_fill=True) for indices in grouping[:2])
    images = images.assign(original=original, head=representative, same_frame=grouping.same_frame)
    return build_table(_GROUPED_DTYPES, images)


def _update_relations(images: pd.DataFrame, grouped: pd.DataFrame) -> pd.DataFrame:
    updates = images[["digest"]].merge(grouped, how="left")
    columns = {name: images[name].mask(updates["shard"].notna(), updates[name]) for name in RELATION_COLUMNS}
    return images.assign(**columns, unconfirmed=updates["original"].notna()).astype({"same_frame": bool})


def _inherit_families(relations: pd.DataFrame, originals: pd.DataFrame) -> pd.DataFrame:
    """Return `relations` with each copy in the family of its original."""
    original_rows = relations[["original"]].merge(
        originals, how="left", left_on="original", right_on="digest"
    )
    return relations.assign(head=original_rows["head"].fillna(relations["head"]).astype("str"))
