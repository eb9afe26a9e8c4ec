"""Builds what the page shows: one table of all images in display order, and a summary of that table.

The table lists each category's images by descending score, and then the images of the other statuses. So a
category or a status is a contiguous range of rows, and an image's id is its row number. The page's
`types.d.ts` describes every key of the summary.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from commonsight.base.arrays import Array, compute_offsets
from commonsight.base.formatting import STATUSES
from commonsight.base.table_reader import parse_table
from commonsight.base.tables import is_in
from commonsight.catalog.lookup import read_vectors
from commonsight.catalog.snapshot import Snapshot
from commonsight.catalog.tables import open_published_table
from commonsight.errors import UsageError
from commonsight.execution.partitions import Partitioner, Table, compute_ranks, look_up_rows
from commonsight.report import pages
from commonsight.report.files import add_data_files
from commonsight.report.json_arrays import join_as_list, serialize_rows
from commonsight.report.layout import compute_layout
from commonsight.report.packs import list_pack_files, write_packs
from commonsight.storage.schema import IMAGE_COLUMNS, ISSUE_COLUMNS, ISSUES_FILE
from commonsight.vision.localise.objects import LIKELY_OBJECT_SCORE

PAGE_SIZE = 1000  # rows in one data file
HISTOGRAM_BINS = 32
SUBCATEGORY_PREVIEW_COUNT = 4  # images on the card of a subcategory
MAX_MAP_POINTS = 1500
MIN_MAP_POINTS_PER_CATEGORY = 8
MAX_MAP_SHARDS = 200  # shards whose vectors may be read for the map

# Indices in `STATUSES`.
_OK = 0
_OFF_TOPIC = 1
_REQUIRED_COLUMNS = [
    name
    for name in IMAGE_COLUMNS
    if name in {*pages.STORED_COLUMNS, "locator", "digest", "duplicate_of", "shard", "row", "head", "family"}
]


class ReportContents(NamedTuple):
    """The summary to embed in the page, and the names of all data files that the page can load."""

    summary: dict[str, Any]
    pack_files: Table  # has one column, `name`
    other_files: set[str]


class _PartitionCounts(NamedTuple):
    """One partition's contribution to the summary."""

    status_counts: Array
    categories: pd.DataFrame  # by category: `start`, `count`, and the range of `negative_score`
    secondary_counts: pd.Series[int]  # by category: images of other categories that contain its object
    added_counts: pd.Series[int]  # by run: the images that it added
    moved_count: int  # images whose category the last run changed


def write_contents(partitioner: Partitioner, snapshot: Snapshot, existing_files: Table) -> ReportContents:
    """Write the data files for `snapshot`, and build the summary. `existing_files` are not rewritten."""
    manifest = snapshot.manifest
    images = open_published_table(partitioner, manifest, "images")[_REQUIRED_COLUMNS].persist()
    objects = open_published_table(partitioner, manifest, "objects")
    image_count = images.row_count
    sort_keys = images[["status", "category", "score", "rank"]].map(_compute_sort_keys)
    ordering = sort_keys.map(_add_ids, compute_ranks(sort_keys)).persist()
    ids = ordering[["id"]].map(_get_ids)

    packs = write_packs(images, manifest.shards, existing_files)
    paths = images[["path"]].map(_add_ids, ids)
    related_groups, related_summary = pages.write_related_groups(images, ids, PAGE_SIZE)
    image_packs = look_up_rows(images, ["shard"], packs, "shard")
    originals = look_up_rows(images, ["duplicate_of"], paths, "path")
    rows = images.map(pages.serialize_images, objects, ids, image_packs, originals, related_groups)
    rows, counts = rows.map(_attach_counts, images, objects, ordering, snapshot.run).persist_with_metadata()

    page_files = pages.write_pages(rows, "id", image_count, PAGE_SIZE)
    index_files = pages.write_index(rows, image_count)
    issues = _write_issues(snapshot, paths)
    subcategory_previews = ordering.map(_select_subcategory_previews, images[["subcategory"]]).gather()
    summary = {
        "url": snapshot.store.url,
        "count": image_count,
        "columns": pages.COLUMNS,
        "likelyObject": LIKELY_OBJECT_SCORE,
        "pageRows": PAGE_SIZE,
        "pages": page_files,
        "groups": _summarize_statuses(counts),
        "categories": _summarize_categories(snapshot, ordering, counts),
        "parts": _summarize_subcategories(subcategory_previews),
        "kin": related_summary,
        "issues": issues,
        "index": index_files,
        "corrections": manifest.corrections_hash,
        "map": _build_map(snapshot, ordering, images[["digest", "shard", "row"]]),
        "news": _summarize_changes(snapshot, counts, image_count),
    }
    issue_files = [issue["file"] for issue in issues or ()]
    other_files = {*page_files, *index_files, *related_summary["pages"], *issue_files}
    return ReportContents(summary, packs.map(list_pack_files), other_files)


def _compute_sort_keys(images: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that sort `images` into display order. `category` is -1 unless an image is ok."""
    status = np.argmax([images["status"] == name for name in STATUSES], axis=0)
    return pd.DataFrame(
        {
            "status": status,
            "category": np.where(status == _OK, images["category"].to_numpy(np.int64, na_value=-1), -1),
            "negative_score": -images["score"].to_numpy(float, na_value=0),
            "rank": images["rank"].to_numpy(np.int64, na_value=0),
        }
    )


def _add_ids(table: pd.DataFrame, ids: Array) -> pd.DataFrame:
    return table.assign(id=ids)


def _get_ids(ordering: pd.DataFrame) -> Array:
    return ordering["id"].to_numpy()


def _attach_counts(
    rows: pd.DataFrame, images: pd.DataFrame, objects: pd.DataFrame, ordering: pd.DataFrame, run_number: int
) -> tuple[pd.DataFrame, _PartitionCounts]:
    """Return `rows` unchanged with the partition's counts, so that one pass computes both."""
    secondary_objects = objects[(objects["object"] > 0) & (objects["score"] >= LIKELY_OBJECT_SCORE)]
    image_indices = pages.find_image_indices(images, secondary_objects)
    object_categories = secondary_objects["category"].to_numpy(np.int64, na_value=-1)
    is_in_ok_image = ordering["status"].to_numpy()[image_indices] == _OK
    is_other_category = is_in_ok_image & (object_categories != ordering["category"].to_numpy()[image_indices])
    containing_images = pd.Series(image_indices[is_other_category])
    categories = ordering[ordering["status"] == _OK].groupby("category")
    partition_counts = _PartitionCounts(
        status_counts=np.bincount(ordering["status"], minlength=len(STATUSES)),
        categories=categories.agg(
            start=("id", "min"),
            count=("id", "size"),
            max_negative_score=("negative_score", "max"),
            min_negative_score=("negative_score", "min"),
        ),
        secondary_counts=containing_images.groupby(object_categories[is_other_category]).nunique(),
        added_counts=images["added"].value_counts(),
        moved_count=int(images["recategorised"].eq(run_number).sum()),
    )
    return rows, partition_counts


def _summarize_statuses(counts: list[_PartitionCounts]) -> dict[str, dict[str, int]]:
    """Return the range of rows of each status."""
    offsets = compute_offsets(np.sum([partition.status_counts for partition in counts], axis=0)).tolist()
    return {
        status: {"start": offsets[index], "count": offsets[index + 1] - offsets[index]}
        for index, status in enumerate(STATUSES)
    }


def _summarize_changes(
    snapshot: Snapshot, counts: list[_PartitionCounts], image_count: int
) -> dict[str, Any]:
    """Return what the last run changed. The images of a store's first run do not count as new."""
    added_counts = pd.concat([partition.added_counts for partition in counts]).groupby(level=0).sum()
    # This is not `snapshot.run`, so that images stay new after a run that only learned from corrections.
    last_adding_run = int(added_counts.index.max()) if image_count else 0
    return {
        "run": snapshot.run if snapshot.run > 1 else None,
        "newest": last_adding_run if last_adding_run > 1 else None,
        "count": int(added_counts[last_adding_run]) if last_adding_run > 1 else 0,
        "moved": sum(partition.moved_count for partition in counts),
        "text": snapshot.changes.format_summary(),
    }


def _summarize_categories(
    snapshot: Snapshot, ordering: Table, counts: list[_PartitionCounts]
) -> list[dict[str, Any]]:
    """Return each category's range of rows, range of scores and histogram of scores."""
    by_category = pd.concat([partition.categories for partition in counts]).groupby(level=0)
    categories = by_category.agg(
        {"start": "min", "count": "sum", "max_negative_score": "max", "min_negative_score": "min"}
    )
    # Subtraction, unlike negation, cannot give -0.0.
    categories["min_score"] = 0 - categories["max_negative_score"]
    categories["max_score"] = 0 - categories["min_negative_score"]
    secondary_counts = pd.concat([partition.secondary_counts for partition in counts]).groupby(level=0).sum()
    creation_runs = {entry["category"]: entry["added"] for entry in snapshot.manifest.categories}
    histograms = np.sum(ordering.collect(_compute_histograms, categories), axis=0).tolist()
    return [
        {
            "category": record["category"],
            "start": record["start"],
            "count": record["count"],
            "least": record["min_score"],
            "most": record["max_score"],
            "added": creation_runs.get(record["category"]),
            "also": int(secondary_counts.get(record["category"], 0)),
            "histogram": histogram,
        }
        for record, histogram in zip(categories.reset_index().to_dict("records"), histograms, strict=True)
    ]


def _compute_histograms(ordering: pd.DataFrame, categories: pd.DataFrame) -> Array:
    """Return one partition's counts of scores, of shape (category_count, HISTOGRAM_BINS)."""
    ok_images = ordering[ordering["status"] == _OK]
    category_indices = categories.index.searchsorted(ok_images["category"])
    min_scores = categories["min_score"].to_numpy()[category_indices]
    max_scores = categories["max_score"].to_numpy()[category_indices]
    scores = -ok_images["negative_score"].to_numpy()
    fractions = (scores - min_scores) / np.maximum(max_scores - min_scores, 1e-9)
    bins = (fractions * (HISTOGRAM_BINS - 1e-6)).astype(int)
    counts = np.bincount(category_indices * HISTOGRAM_BINS + bins, minlength=len(categories) * HISTOGRAM_BINS)
    return counts.reshape(-1, HISTOGRAM_BINS)


def _select_subcategory_previews(ordering: pd.DataFrame, images: pd.DataFrame) -> pd.DataFrame:
    """Return the first few rows of each subcategory in one partition.

    `count` is the subcategory's size in its first row and 0 in the others, so that it can be summed.
    """
    rows = ordering[["category", "id"]].assign(subcategory=images["subcategory"])
    rows = rows[ordering["status"] <= _OFF_TOPIC].dropna().sort_values("id")
    subcategories = rows.groupby(["category", "subcategory"])["id"]
    positions = subcategories.cumcount()
    sizes = subcategories.transform("size").where(positions == 0, 0)
    return rows.assign(count=sizes)[positions < SUBCATEGORY_PREVIEW_COUNT]


def _summarize_subcategories(previews: pd.DataFrame) -> dict[str, list[dict[str, Any]]]:
    """Return the size and first image ids of each subcategory, for the categories that have several.

    The groups of off-topic images are listed under category -1.
    """
    previews = previews.sort_values(["category", "subcategory", "id"])
    rows = previews[["category", "subcategory", "count", "id"]].to_numpy(int).tolist()
    categories: dict[str, dict[int, dict[str, Any]]] = {}
    for category, subcategory, image_count, image_id in rows:
        subcategories = categories.setdefault(str(category), {})
        entry = subcategories.setdefault(subcategory, {"part": subcategory, "count": 0, "best": []})
        entry["count"] += image_count
        entry["best"] = [*entry["best"], image_id][:SUBCATEGORY_PREVIEW_COUNT]
    return {category: list(entries.values()) for category, entries in categories.items() if len(entries) > 1}


def _write_issues(snapshot: Snapshot, paths: Table) -> list[dict[str, Any]] | None:
    """Write a file of image ids and details for each kind of issue in `issues.csv`, and list those files.

    Return None if the store has no readable `issues.csv`.
    """
    if ISSUES_FILE not in snapshot.store.list():
        return None
    try:
        issues = parse_table(snapshot.store.read(ISSUES_FILE), ISSUES_FILE, ["path"])
    except UsageError:  # The user has saved the file in another format, which must not fail the run.
        return None
    issues = issues.reindex(columns=list(ISSUE_COLUMNS)).astype({"path": "str", "detail": "str"})
    issues = issues.merge(paths.map(_select_paths, issues["path"]).gather(), on="path")
    entries = []
    for issue, rows in issues.groupby("issue", sort=False):
        [file_name] = add_data_files(snapshot.store, [join_as_list(serialize_rows(rows[["id", "detail"]]))])
        entries.append({"issue": issue, "count": len(rows), "file": file_name})
    return entries


def _select_paths(images: pd.DataFrame, paths: pd.Series[str]) -> pd.DataFrame:
    return images[is_in(images["path"], paths)]


def _build_map(snapshot: Snapshot, ordering: Table, images: Table) -> list[list[Any]]:
    """Return `[x, y, id, category]` for a sample of the `ok` and off-topic images."""
    shards = pd.Series(np.random.default_rng(0).permutation(snapshot.shards)[:MAX_MAP_SHARDS], dtype="str")
    sample = images.map(_select_map_candidates, ordering, shards).reduce(_sample_map_images)
    if sample.empty:
        return []
    positions = compute_layout(read_vectors(snapshot, sample)).astype(float).round(3).tolist()
    points = zip(positions, sample["id"].tolist(), sample["category"].tolist(), strict=True)
    return [[x, y, image_id, category if category >= 0 else None] for (x, y), image_id, category in points]


def _select_map_candidates(
    images: pd.DataFrame, ordering: pd.DataFrame, shards: pd.Series[str]
) -> pd.DataFrame:
    is_candidate = (ordering["status"] <= _OFF_TOPIC) & is_in(images["shard"], shards)
    return images.assign(**ordering[["id", "category"]])[is_candidate]


def _sample_map_images(candidates: pd.DataFrame) -> pd.DataFrame:
    """Return a few `candidates` of each category, and then others in digest order, which is pseudorandom."""
    candidates = candidates.sort_values(["digest", "id"])
    priorities = np.minimum(candidates.groupby("category").cumcount(), MIN_MAP_POINTS_PER_CATEGORY)
    return candidates.iloc[np.argsort(priorities, kind="stable")[:MAX_MAP_POINTS]]
