"""The stages of `audit`: find wrong labels, leaks between splits, duplicates, outliers and flags."""

import numpy as np
import pandas as pd

from commonsight.base.arrays import Bools
from commonsight.base.tables import build_table
from commonsight.catalog.lookup import read_vectors
from commonsight.catalog.snapshot import Snapshot
from commonsight.clustering.label_check import LabelCheck, LabelScores
from commonsight.datasets.class_names import normalize_labels
from commonsight.datasets.formats.class_directories import infer_labels_from_paths
from commonsight.datasets.labels import read_matched_labels
from commonsight.errors import UsageError
from commonsight.execution.executor import Executor
from commonsight.sources.matching import match_image_rows
from commonsight.storage.schema import ISSUE_COLUMNS

MAX_REFERENCES = 20_000  # the most images that the others are checked against
JOB_SIZE = 4_096
# An outlier's similarity to its neighbours is below this fraction of its label's median.
OUTLIER_FRACTION = 0.5
# The severity of the kinds of issue that have no measure of their own.
ISSUE_SCORES = {"leak": 0.9, "conflict": 0.95, "flag": 0.4, "duplicate": 0.2}


def read_labelled_set(snapshot: Snapshot, sources: list[str], label_files: list[str]) -> pd.DataFrame:
    """Return a row for each label of each readable image: `image`, `name`, `label` and `split`.

    The labels come from `label_files`, or else from the directories of the images in `sources`.
    """
    images = snapshot.images
    if label_files:
        file_labels = [read_matched_labels(label_file, images) for label_file in label_files]
        labels = pd.concat(file_labels).query("image >= 0")
    else:
        is_in_sources = match_image_rows(images, sources, snapshot.store.url)[0]
        source_images = images[is_in_sources]
        labels = infer_labels_from_paths(source_images["path"]).assign(image=source_images.index)
        labels["label"] = normalize_labels(labels["name"])
        if labels["label"].nunique() < 2 and labels["split"].nunique() < 2:
            raise UsageError("the images are not in class directories; give their labels with --labels")
    is_readable = images["digest"].notna().to_numpy()
    labels = labels[is_readable[labels["image"]]]
    return labels[["image", "name", "label", "split"]].drop_duplicates(["image", "label", "split"])


def find_issues(executor: Executor, snapshot: Snapshot, labels: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of issues.csv for `labels`, worst first."""
    images = snapshot.images.loc[labels["image"].unique()]
    images = images.assign(family_key=images["head"].fillna(images["digest"]))
    class_labels = labels[labels["label"] != ""]
    names = class_labels.drop_duplicates("label").set_index("label")["name"].sort_index()
    split_members = labels.join(images[["path", "family_key"]], on="image")
    issue_tables = [
        _find_leaks(split_members.drop_duplicates(["image", "split"])),
        _find_duplicates(images, labels.assign(name=labels["label"].map(names))),
        _list_flags(images),
        *_check_against_neighbours(executor, snapshot, images, class_labels, names),
    ]
    issues = build_table(ISSUE_COLUMNS, pd.concat(issue_tables))
    issues = issues.round({"score": 3}).drop_duplicates(["path", "issue"])
    return issues.sort_values(["score", "issue", "path"], ascending=[False, True, True], ignore_index=True)


def _find_leaks(images: pd.DataFrame) -> pd.DataFrame:
    """Return the `images` that are not in the first split of their family. The training split is first."""
    images = images[images["split"] != ""]
    order = images["split"].map({"train": 0, "val": 1}).fillna(2)
    ordered_images = images.assign(order=order).sort_values(["order", "split", "path"])
    first_members = ordered_images.drop_duplicates("family_key")[["family_key", "path", "split"]]
    pairs = images.merge(first_members, on="family_key", suffixes=("", "_first"))
    pairs = pairs[pairs["split"] != pairs["split_first"]]
    detail = "in " + pairs["split"] + ', and from the same picture or scene as "' + pairs["path_first"]
    detail = detail + '" in ' + pairs["split_first"]
    return pairs.assign(issue="leak", score=ISSUE_SCORES["leak"], detail=detail)


def _find_duplicates(images: pd.DataFrame, labels: pd.DataFrame) -> pd.DataFrame:
    """Return the copies among `images`. A copy whose `labels` differ from its original's scores higher."""
    images = images.assign(original_digest=images["original"].fillna(images["digest"]))
    has_copies = images.duplicated("original_digest", keep=False)
    images = images[has_copies].sort_values("duplicate_of", na_position="first")
    copy_labels = labels[labels["image"].isin(images.index)].dropna(subset="name").sort_values("label")
    images["names"] = copy_labels.groupby("image")["name"].agg(", ".join).astype("str")
    originals = images.drop_duplicates("original_digest")
    pairs = images.merge(originals, on="original_digest", suffixes=("", "_kept"))
    pairs = pairs[pairs["path"] != pairs["path_kept"]]
    are_both_labelled = pairs["names"].notna() & pairs["names_kept"].notna()
    is_conflict = (pairs["names"] != pairs["names_kept"]) & are_both_labelled
    copy_detail = 'a copy of "' + pairs["path_kept"] + '"'
    original_detail = copy_detail + ", labelled " + pairs["names_kept"]
    conflict_detail = "labelled " + pairs["names"] + ", but " + original_detail
    detail = copy_detail.mask(is_conflict, conflict_detail)
    scores = np.where(is_conflict, ISSUE_SCORES["conflict"], ISSUE_SCORES["duplicate"])
    return pairs[["path"]].assign(issue="duplicate", score=scores, detail=detail)


def _list_flags(images: pd.DataFrame) -> pd.DataFrame:
    flags = images[["path"]].assign(issue=images["flags"].str.split()).explode("issue").dropna()
    return flags.assign(score=ISSUE_SCORES["flag"], detail="beside the rest of the collection")


def _check_against_neighbours(
    executor: Executor,
    snapshot: Snapshot,
    images: pd.DataFrame,
    labels: pd.DataFrame,
    names: pd.Series[str],
) -> list[pd.DataFrame]:
    """Return a table of wrong labels and one of outliers, or no tables if there are under two references."""
    first_labels = labels.drop_duplicates("image").set_index("image")["label"]
    family_codes, _ = pd.factorize(images["family_key"])
    images = images.assign(first=first_labels, family=family_codes).dropna(subset="first")
    images = images[~images["blank"]].sort_values("digest")
    references = _select_references(images)
    if len(references) < 2:
        return []
    images = images.assign(reference_index=references.index.get_indexer(images.index)).sort_values("shard")
    labels = labels.assign(column=names.index.get_indexer(pd.Index(labels["label"])))[["image", "column"]]

    def create_job(rows: pd.DataFrame) -> tuple[pd.DataFrame, Bools]:
        row_labels = labels[labels["image"].isin(rows.index)]
        matrix = np.zeros((len(rows), len(names)), bool)
        matrix[rows.index.get_indexer(pd.Index(row_labels["image"])), row_labels["column"]] = True
        return rows[["shard", "row", "family", "reference_index"]], matrix

    # A new snapshot has loaded no table, so it is cheap to send to the workers.
    bare_snapshot = Snapshot(snapshot.store, snapshot.manifest)
    label_check = executor.call(_fit_label_check, create_job(images.loc[references.index]), bare_snapshot)
    jobs = [create_job(images[start : start + JOB_SIZE]) for start in range(0, len(images), JOB_SIZE)]
    results = executor.map_jobs(
        "Checking", _check_labels, jobs, bare_snapshot, label_check, size=lambda job: len(job[0])
    )
    score_tables = [pd.DataFrame(job_scores._asdict(), rows.index) for (rows, _), job_scores in results]
    return _build_label_issues(images.join(pd.concat(score_tables)), names)


def _select_references(images: pd.DataFrame) -> pd.DataFrame:
    """Return one of `images` for each family, taken round-robin from the labels up to MAX_REFERENCES."""
    originals_first = images.sort_values("duplicate_of", na_position="first", kind="stable")
    references = originals_first.drop_duplicates("family_key")
    label_ranks = references.groupby("first").cumcount()
    return references.loc[label_ranks.sort_values(kind="stable").index[:MAX_REFERENCES]]


def _build_label_issues(images: pd.DataFrame, names: pd.Series[str]) -> list[pd.DataFrame]:
    """Return the wrong labels and the outliers among `images`, which has the fields of `LabelScores`."""
    median_similarity = images.groupby("first")["neighbour_cosine"].transform("median")
    is_outlier = images["neighbour_cosine"] < OUTLIER_FRACTION * median_similarity
    label_scores = LabelScores(*(images[name].to_numpy() for name in LabelScores._fields))
    mislabelled = images[label_scores.is_contradicted & ~is_outlier]
    outliers = images[is_outlier]
    suggested_names = names.iloc[mislabelled["other_label"]].set_axis(mislabelled.index)
    current_names = mislabelled["first"].map(names).astype("str")
    score_margins = mislabelled["other_label_score"] - mislabelled["label_score"]
    wrong_label_issues = mislabelled[["path"]].assign(
        issue="wrong_label",
        score=(0.5 + score_margins / 2).clip(upper=1),
        detail="labelled " + current_names + ", but likely " + suggested_names,
    )
    relative_similarity = outliers["neighbour_cosine"] / median_similarity[is_outlier]
    outlier_issues = outliers[["path"]].assign(
        issue="outlier", score=(1 - relative_similarity).clip(upper=1), detail="like no other image"
    )
    return [wrong_label_issues, outlier_issues]


def _fit_label_check(job: tuple[pd.DataFrame, Bools], snapshot: Snapshot) -> LabelCheck:
    images, labels = job
    return LabelCheck(read_vectors(snapshot, images), labels, images["family"].to_numpy())


def _check_labels(
    job: tuple[pd.DataFrame, Bools], snapshot: Snapshot, label_check: LabelCheck
) -> LabelScores:
    images, labels = job
    return label_check(
        read_vectors(snapshot, images),
        labels,
        images["family"].to_numpy(),
        images["reference_index"].to_numpy(),
    )
