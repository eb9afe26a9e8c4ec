"""Computing a store's metrics against a truth file. docs/evaluation.md defines each metric."""

import io
from typing import Any, Required, TypedDict, cast

import numpy as np
import pandas as pd

from commonsight.base.arrays import Array, Bools, Floats
from commonsight.catalog.snapshot import Snapshot, is_likely
from commonsight.catalog.views import RANKING_FILE
from commonsight.datasets.class_names import BACKGROUND
from commonsight.datasets.labels import read_matched_labels
from commonsight.evaluation import metrics
from commonsight.storage.schema import BOX_COLUMNS
from commonsight.vision.localise.objects import compute_iou

# Relevance grades of search results, which name no category. Only the first counts as relevant.
GRADES = ("good", "ok", "junk")
RECALLS = (15, 25, 50, 75, 90, 100)


class Evaluation(TypedDict, total=False):
    """The metrics that apply to a truth file, in percent."""

    images: Required[int]
    missing: Required[int]  # images of the truth file that the store lacks, which are left out
    accuracy: float
    corloc: float
    ap50: float
    ap50_by_category: float
    all_right: float
    all_right_top: float
    patch_accuracy: float
    eer: float
    roc_area: float
    ap: float
    engine_ap: float
    precision_at: dict[int, float]  # by recall


def evaluate_snapshot(snapshot: Snapshot, file: str) -> Evaluation:
    """Return every metric that applies to the truth `file`, over its images that are in `snapshot`."""
    truth = read_matched_labels(file, snapshot.images)
    missing = truth.path[truth.image < 0].nunique()
    truth = truth[truth.image >= 0]
    rows, indices = np.unique(truth.image, return_inverse=True)
    images = snapshot.images.iloc[rows].reset_index(drop=True)
    truth = truth.assign(image=indices)
    values: dict[str, Any] = {"images": len(images), "missing": int(missing)}

    is_graded = truth.label.isin([*GRADES, BACKGROUND]).all() and (truth.label == GRADES[0]).any()
    is_object = truth.label == GRADES[0] if is_graded else truth.label != BACKGROUND
    truth = truth[is_object]
    truth = truth.assign(label=pd.factorize(truth.label, sort=True)[0])
    labels = np.zeros((len(images), truth.label.nunique()), bool)
    labels[truth.image, truth.label] = True
    categories = images.category.fillna(-1).to_numpy(np.int64)
    if not is_graded:
        values["accuracy"] = 100 * metrics.compute_accuracy(categories, labels)
    if truth.x0.notna().any():
        category_labels = metrics.map_categories_to_labels(categories, labels)
        values |= _compute_box_metrics(snapshot, images, truth, category_labels)
    is_relevant = labels.sum(axis=1) > 0
    if 0 < is_relevant.sum() < len(images):
        values |= _compute_ranking_metrics(snapshot, images, is_relevant)
    return cast(Evaluation, values)


def _compute_box_metrics(
    snapshot: Snapshot, images: pd.DataFrame, truth: pd.DataFrame, category_labels: dict[int, int]
) -> dict[str, float]:
    """Return the metrics of boxes and patches in percent. `category_labels` maps categories to labels."""
    boxed = truth.dropna(subset=BOX_COLUMNS)
    main_boxes = images[BOX_COLUMNS].to_numpy(float, na_value=np.nan)[boxed.image]
    main_ious = compute_iou(main_boxes, boxed[BOX_COLUMNS].to_numpy())
    hits = pd.Series(main_ious >= metrics.MIN_IOU)
    # An image with an object but no true box is left out. On background, every box is a false positive.
    scored = images.drop(list(set(truth.image) - set(boxed.image)))
    image_paths = scored.path.rename_axis("image").reset_index()
    detected = snapshot.objects.merge(image_paths, on="path")
    detected["label"] = detected.category.map(category_labels)
    by_label = [
        _compute_ap50(detected[detected.label == label], true_objects)
        for label, true_objects in boxed.groupby("label")
    ]
    values: dict[str, Any] = {
        "corloc": hits.groupby(boxed.image.to_numpy()).any().mean(),
        "ap50": _compute_ap50(detected, boxed),
        "ap50_by_category": np.mean(by_label),
    }
    values |= _compute_all_right(scored, detected, boxed)
    posterior, inside = _label_patches(snapshot, scored, _group_by_image(boxed, BOX_COLUMNS))
    if len(posterior):
        values["patch_accuracy"] = metrics.compute_patch_accuracy(posterior, inside)
    return {name: 100 * float(fraction) for name, fraction in values.items()}


def _compute_all_right(
    images: pd.DataFrame, detected: pd.DataFrame, true_objects: pd.DataFrame
) -> dict[str, float]:
    """Return the fraction of `ok` images whose likely boxes all match, overall and in the top tenth."""
    images = images[images.status == "ok"]
    likely = _group_by_image(detected[is_likely(detected)], BOX_COLUMNS)
    boxes = _group_by_image(true_objects, BOX_COLUMNS)
    no_boxes = np.empty((0, 4))
    pairs = ((likely.get(image, no_boxes), boxes.get(image, no_boxes)) for image in images.index)
    is_correct = np.array([_are_boxes_correct(predicted, expected) for predicted, expected in pairs])
    ranks = images.groupby("category")["rank"]
    is_top = (ranks.rank() <= np.ceil(ranks.transform("size") / 10)).to_numpy(bool)
    if not len(images):
        return {}
    return {"all_right": is_correct.mean(), "all_right_top": is_correct[is_top].mean()}


def _are_boxes_correct(predicted: Array, expected: Array) -> bool:
    """Return whether the `predicted` boxes match the `expected` boxes one to one."""
    return len(predicted) == len(expected) and bool(metrics.match_boxes(predicted, expected).all())


def _group_by_image(table: pd.DataFrame, columns: list[str]) -> dict[object, Array]:
    values = table[columns].to_numpy(float)
    return {image: values[rows] for image, rows in table.groupby("image").indices.items()}


def _compute_ap50(detected: pd.DataFrame, true_objects: pd.DataFrame) -> float:
    detections = _group_by_image(detected, [*BOX_COLUMNS, "score"])
    boxes = _group_by_image(true_objects, BOX_COLUMNS)
    images = np.union1d(detected.image, true_objects.image)
    return metrics.compute_ap50(
        [detections.get(image, np.empty((0, 5))) for image in images],
        [boxes.get(image, np.empty((0, 4))) for image in images],
    )


def _label_patches(
    snapshot: Snapshot, images: pd.DataFrame, boxes: dict[object, Array]
) -> tuple[Floats, Bools]:
    """Return each patch's P(object), and whether its centre is in a true box, for images with `boxes`."""
    posteriors = [np.empty(0)]
    inside = [np.empty(0, bool)]
    for shard, members in images.loc[list(boxes)].groupby("shard"):
        predictions = snapshot.read_predictions(str(shard))
        sides = members[["width", "height"]].max(axis=1)
        for image, row, side in zip(members.index, members.row, sides, strict=True):
            centres = predictions[row].frames[:, None, :, 2].astype(float) * side
            within = (centres >= boxes[image][:, :2]) & (centres < boxes[image][:, 2:])
            posteriors.append(predictions[row].posterior)
            inside.append(within.all(axis=2).any(axis=1))
    return np.concatenate(posteriors), np.concatenate(inside)


def _compute_ranking_metrics(
    snapshot: Snapshot, images: pd.DataFrame, is_relevant: Bools
) -> dict[str, object]:
    """Return how well `score`, and ranking.csv if it exists, put the relevant images first."""
    scores = images.score.to_numpy(float, na_value=-1)
    values = {
        "eer": metrics.compute_equal_error_rate(scores, is_relevant),
        "roc_area": metrics.compute_roc_area(scores, is_relevant),
    }
    if RANKING_FILE in snapshot.store.list():
        text = io.BytesIO(snapshot.store.read(RANKING_FILE))
        ranking = pd.read_csv(text, dtype={"path": str}, keep_default_na=False, na_values={"engine_rank": ""})
        ranking = ranking.set_index("path").reindex(images.path)
        scores = -ranking["rank"].to_numpy(float, na_value=np.inf)
        if ranking.engine_rank.notna().any():
            engine = -ranking.engine_rank.to_numpy(float, na_value=np.inf)
            values["engine_ap"] = metrics.compute_average_precision(engine, is_relevant)
    values["ap"] = metrics.compute_average_precision(scores, is_relevant)
    precision, recall = metrics.compute_precision_recall(scores, is_relevant)
    curve = {percent: 100 * float(precision[np.searchsorted(recall, percent / 100)]) for percent in RECALLS}
    return {name: 100 * fraction for name, fraction in values.items()} | {"precision_at": curve}
