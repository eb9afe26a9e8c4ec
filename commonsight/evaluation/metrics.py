"""The metrics of quality, as functions from arrays to a fraction between 0 and 1."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from commonsight.base.arrays import Array, Bools, Floats, Ints
from commonsight.vision.localise.objects import compute_iou

# A box is correct if its intersection over union with a true box is at least this.
MIN_IOU = 0.5
# The fraction of patches, the most confident ones, that `compute_patch_accuracy` scores.
CONFIDENT_FRACTION = 0.2


def map_categories_to_labels(categories: Ints, labels: Bools) -> dict[int, int]:
    """Return the one-to-one map from categories to labels that makes the most images correct.

    `categories` has shape (image_count,), with -1 for none. `labels` has shape (image_count, label_count): an
    image may have several, and a background image has none.
    """
    category_numbers = np.unique(categories[categories >= 0])
    contingency = np.zeros((len(category_numbers), labels.shape[1]), np.int64)
    images, columns = np.nonzero(labels & (categories >= 0)[:, None])
    np.add.at(contingency, (np.searchsorted(category_numbers, categories[images]), columns), 1)
    rows, columns = linear_sum_assignment(contingency, maximize=True)
    return {int(category_numbers[i]): int(j) for i, j in zip(rows, columns, strict=True) if contingency[i, j]}


def compute_accuracy(categories: Ints, labels: Bools) -> float:
    """Return the fraction of images correct under the best map. A background image must have no category."""
    is_correct = (categories < 0) & ~labels.any(axis=1)
    for category, label in map_categories_to_labels(categories, labels).items():
        is_correct |= (categories == category) & labels[:, label]
    return float(is_correct.mean())


# scikit-learn gives the same curves, but would add 50 MB to the installation and 0.8 s of import time.
def _count_positives(scores: Array, positive: Bools) -> tuple[Ints, Ints]:
    """Return the true and false positive counts at each distinct threshold, from the highest down."""
    order = np.argsort(-scores, kind="stable")
    sorted_scores = scores[order]
    is_last_of_tie = np.append(sorted_scores[1:] != sorted_scores[:-1], True)
    boundaries = np.flatnonzero(is_last_of_tie)
    true_positives = np.cumsum(positive[order].astype(np.int64))[boundaries]
    return true_positives, boundaries + 1 - true_positives


def _compute_roc_curve(scores: Array, positive: Bools) -> tuple[Floats, Floats]:
    true_positives, false_positives = _count_positives(scores, positive)
    false_positive_rates = np.append(0, false_positives / false_positives[-1])
    true_positive_rates = np.append(0, true_positives / true_positives[-1])
    return false_positive_rates, true_positive_rates


def compute_roc_area(scores: Array, positive: Bools) -> float:
    """Return the area under the ROC curve of `scores` for the `positive` images."""
    false_positives, true_positives = _compute_roc_curve(scores, positive)
    return float(np.trapezoid(true_positives, false_positives))


def compute_equal_error_rate(scores: Array, positive: Bools) -> float:
    """Return the false positive rate where the ROC curve's false negative rate equals it."""
    false_positives, true_positives = _compute_roc_curve(scores, positive)
    return float(np.interp(1, false_positives + true_positives, false_positives))


def compute_precision_recall(scores: Array, positive: Bools) -> tuple[Floats, Floats]:
    """Return the precision and the recall at each distinct threshold of `scores`, from the highest down."""
    true_positives, false_positives = _count_positives(scores, positive)
    return true_positives / (true_positives + false_positives), true_positives / true_positives[-1]


def compute_average_precision(scores: Array, positive: Bools) -> float:
    """Return the uninterpolated mean of the precisions at each threshold, weighted by the gain in recall."""
    precision, recall = compute_precision_recall(scores, positive)
    return float(precision @ np.diff(recall, prepend=0))


def compute_patch_accuracy(posterior: Floats, inside: Bools) -> float:
    """Return the accuracy of `posterior` on the patches whose P(object) is nearest to 0 or 1.

    Patches tied at the cut-off count by their mean accuracy, so their order does not matter.
    """
    confidence = np.abs(posterior - 0.5)
    is_correct = (posterior > 0.5) == inside
    scored_count = max(1, round(CONFIDENT_FRACTION * len(posterior)))
    min_confidence = np.sort(confidence)[-scored_count]
    above_cutoff = is_correct[confidence > min_confidence]
    tied_count = scored_count - len(above_cutoff)
    tied_accuracy = is_correct[confidence == min_confidence].mean()
    return float((above_cutoff.sum() + tied_count * tied_accuracy) / scored_count)


def match_boxes(boxes: Array, true_boxes: Array) -> Bools:
    """Return a mask of the correct `boxes`, taken in order. Each of `true_boxes` matches at most once."""
    is_unmatched = np.ones(len(true_boxes))
    is_correct = np.zeros(len(boxes), bool)
    for index, ious in enumerate(compute_iou(boxes[:, None], true_boxes)):
        unmatched_ious = ious * is_unmatched
        if unmatched_ious.max(initial=0) >= MIN_IOU:
            is_correct[index] = True
            is_unmatched[unmatched_ious.argmax()] = 0
    return is_correct


def compute_ap50(detected: Sequence[Array], true_boxes: Sequence[Array]) -> float:
    """Return COCO's AP50 for one class.

    For each image, `detected` has shape (n, 5), a box and its score, and `true_boxes` has shape (m, 4).
    """
    negative_scores = []
    true_positives = []
    for detections, boxes in zip(detected, true_boxes, strict=True):
        ordered = detections[np.argsort(-detections[:, 4], kind="stable")]
        negative_scores += (-ordered[:, 4]).tolist()
        true_positives += match_boxes(ordered[:, :4], boxes).tolist()
    order = np.argsort(negative_scores, kind="stable")
    correct_counts = np.cumsum(np.array(true_positives, bool)[order])
    precision = np.append(correct_counts / np.arange(1, len(correct_counts) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    recall = correct_counts / sum(len(boxes) for boxes in true_boxes)
    recall_levels = np.linspace(0, 1, 101)
    return float(envelope[np.searchsorted(recall, recall_levels)].mean())
