"""Re-ranking a search engine's results, once they have been discovered."""

import posixpath
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from commonsight.base.arrays import Floats
from commonsight.base.csv_writer import encode_csv
from commonsight.catalog.lookup import read_vectors
from commonsight.catalog.snapshot import Snapshot
from commonsight.catalog.views import RANKING_FILE, write_view
from commonsight.settings import WebAccess
from commonsight.sources import is_list, list_sources
from commonsight.topics import reranking

# Numbers in file names count as ranks only if they are mostly distinct and close together.
MIN_DISTINCT_FRACTION = 0.8
MAX_MEDIAN_GAP = 10
# A search's results are numbered from near 0. Those of a later page may start in the hundreds.
MAX_FIRST_RANK = 1000
_NUMBER = re.compile(r"(?<!\d)\d{1,9}(?!\d)")
_HASH = re.compile(r"(?i)(?<![a-z\d])(?=[a-f\d]*\d[a-f])[a-f\d]{8,}(?![a-z\d])")


def parse_engine_ranks(paths: Sequence[str]) -> Floats:
    """Return the search engine's rank in the file name of each of `paths`, or NaN.

    If names hold several numbers, the position with the most distinct values is used. Dates, hashes and
    catalogue numbers are too far apart to be ranks, and are ignored.
    """
    directories, names = zip(*(posixpath.split(path.replace("\\", "/")) for path in paths), strict=True)
    name_numbers = [_NUMBER.findall(_HASH.sub("", posixpath.splitext(name)[0])) for name in names]
    best_numbers = np.full(len(paths), np.nan)
    max_distinct = 0
    for field in (0, -1, 1, -2):
        numbers = np.array([_get_number(matches, field) for matches in name_numbers])
        numbered = pd.DataFrame({"directory": directories, "number": numbers}).dropna()
        values = np.unique(numbered.number)
        distinct_count = len(numbered.drop_duplicates())
        has_many_repeats = distinct_count < MIN_DISTINCT_FRACTION * len(numbered)
        is_mostly_missing = 2 * len(numbered) < len(paths)
        if distinct_count <= max_distinct or has_many_repeats or is_mostly_missing:
            continue
        median_gap = np.median(np.diff(values, prepend=values[0] - 1))
        if median_gap <= MAX_MEDIAN_GAP and values[0] <= MAX_FIRST_RANK:
            best_numbers = numbers
            max_distinct = distinct_count
    return best_numbers


def _get_number(numbers: list[str], index: int) -> float:
    """Return `numbers[index]` as a float, or NaN if `index` is out of range."""
    return float(numbers[index]) if -len(numbers) <= index < len(numbers) else np.nan


def write_ranking(
    snapshot: Snapshot,
    source: str,
    method: str,
    web: WebAccess,
    query_scores: pd.Series[float] | None = None,
) -> pd.DataFrame:
    """Rank the images of `source`, and write and return ranking.csv.

    Copies are adjacent, and unreadable files come last. `query_scores` says how well each row of
    `snapshot.images` matches the text that was searched for.
    """
    items = list_sources([source], snapshot.store.url, web, snapshot.images)
    stored_images = snapshot.images.assign(fit=query_scores).drop_duplicates("locator")
    images = items[["locator"]].merge(stored_images, on="locator")
    numbers = np.arange(1, len(images) + 1) if is_list(source) else parse_engine_ranks(images.path.tolist())
    images["engine_rank"] = pd.Series(numbers).astype("Int64")
    images["engine_position"] = np.nan_to_num(numbers, nan=np.inf)
    images["original_path"] = images.duplicate_of.fillna(images.path)

    readable = images[images.shard.notna()]
    originals = readable.sort_values(["engine_position", "digest"]).drop_duplicates("original_path")
    positions = originals.engine_position.to_numpy()
    has_engine_order = images.engine_rank.notna().any()
    if method == "guided" and has_engine_order:
        relevance = reranking.score_by_similarity(read_vectors(snapshot, originals), positions)
    else:
        nearest = originals.nearest.to_numpy(np.int64, na_value=-1)
        has_category = originals.category.notna().to_numpy()
        topic_scores = reranking.score_by_topic(
            nearest, originals.score.to_numpy(float), has_category, positions
        )
        relevance = reranking.average_ranks(topic_scores, positions)
    if query_scores is not None:
        relevance = reranking.blend_text_scores(relevance, originals.fit.to_numpy(float))
    scores = _rescale_scores(pd.Series(relevance, originals.original_path))
    images["score"] = images.original_path.map(scores)

    ranking = images.sort_values(
        ["score", "engine_position", "digest"], ascending=[False, True, True], ignore_index=True
    )
    ranking = ranking.assign(rank=ranking.index + 1)
    ranking = ranking[["path", "rank", "engine_rank", "score"]].round(6)
    write_view(snapshot.store, RANKING_FILE, encode_csv(ranking))
    return ranking


def _rescale_scores(scores: pd.Series[float]) -> pd.Series[float]:
    """Return `scores` mapped linearly to the range from 0 to 1. If all are equal, they become 1."""
    score_range = scores.max() - scores.min()
    if not score_range:
        return scores * 0 + 1
    return (scores - scores.min()) / score_range
