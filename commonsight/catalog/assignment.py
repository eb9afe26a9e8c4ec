"""`assign_categories`: the one function that determines each image's category and status."""

from typing import Any

import numpy as np
import pandas as pd

from commonsight.base.arrays import Floats
from commonsight.base.tables import build_table, is_in
from commonsight.catalog.prediction_tables import convert_boxes_to_pixels
from commonsight.corrections.log import DROPPED
from commonsight.corrections.replay import DROPPED_REASON, UserLabels
from commonsight.storage.schema import BOX_COLUMNS, IMAGE_COLUMNS
from commonsight.topics.confidence import apply_box_confidence

FLAG_PENALTY = 0.5  # multiplies the score of an image that has any flag


def assign_categories(inputs: pd.DataFrame, has_calibrated_boxes: bool, labels: UserLabels) -> pd.DataFrame:
    """Return `inputs` with IMAGE_COLUMNS, but no ranks yet.

    Each step overrides those before it: the model's prediction, the family, the duplicate's original, and the
    user's `labels`. `inputs` holds whole families, with INPUT_COLUMNS, RELATION_COLUMNS, `flags` and the
    columns of a prediction table. With `has_calibrated_boxes`, box confidence counts towards the score.
    """
    images, typicality = _apply_predictions(inputs, has_calibrated_boxes)
    images = _apply_families(images, typicality)
    images = _apply_duplicates(images)
    return apply_user_labels(images, labels)


def apply_user_labels(images: pd.DataFrame, labels: UserLabels) -> pd.DataFrame:
    """Return `images` with the categories and statuses that `labels` give. `predicted` is the old category.

    This is the last step of `assign_categories`. A reader applies it alone to published rows, to show
    corrections that no run has processed yet.
    """
    images = images.assign(predicted=images["category"])
    if labels.categories:
        user_categories = labels.get_categories(images)
        is_dropped = user_categories.eq(DROPPED).fillna(False)
        sets_status = user_categories.notna() & (images["status"] != "duplicate")
        images = images.assign(
            category=images["category"].mask(user_categories.notna(), user_categories.mask(is_dropped)),
            status=images["status"].mask(sets_status, "ok").mask(sets_status & is_dropped, "off_topic"),
            reason=images["reason"].mask(sets_status, None).mask(sets_status & is_dropped, DROPPED_REASON),
        )
    is_corrected = is_in(images["digest"], pd.Series(labels.edited_digests, dtype="str"))
    return images.assign(nearest=images["category"].fillna(images["nearest"]), corrected=is_corrected)


def _apply_predictions(inputs: pd.DataFrame, has_calibrated_boxes: bool) -> tuple[pd.DataFrame, Floats]:
    """Return the images with their boxes in pixels and final scores, and their scores without the boxes."""
    images = inputs.reset_index(drop=True)
    images[BOX_COLUMNS] = convert_boxes_to_pixels(images)
    images.loc[images["blank"], ["category", "leaf", "score"]] = np.nan, np.nan, 0.0
    penalties = np.where(images["flags"].notna(), FLAG_PENALTY, 1)
    typicality = images["score"].to_numpy()
    scores = typicality
    if has_calibrated_boxes:
        scores = apply_box_confidence(typicality, images["confidence"].to_numpy())
    images = images.assign(score=(scores * penalties).round(9), angle=images["angle"].round(1))
    return images, typicality * penalties


def _apply_families(images: pd.DataFrame, typicality: Floats) -> pd.DataFrame:
    """Give a rotated, cropped or mirrored copy the category of its family's most typical image.

    The encoder may not recognise such a copy. An image with the same framing as its family's representative
    keeps its own category, since another object may have entered the scene, unless it is the only such image.
    """
    columns = ["category", "nearest", "leaf"]
    members = images[["digest", "head", "same_frame", *columns]].assign(score=typicality)
    members = members[images["head"].notna() & images["original"].isna()].drop_duplicates("digest")
    same_frame_counts = members.groupby("head")["same_frame"].transform("sum")
    is_representative = members["head"] == members["digest"]
    members = members[(same_frame_counts == 1) | ~members["same_frame"].astype(bool) | is_representative]
    best_members = members.dropna(subset="category").sort_values(["score", "digest"])
    best_members = best_members.drop_duplicates("head", keep="last")
    follows_family = is_in(images["digest"], members["digest"]) & is_in(images["head"], best_members["head"])
    family_values = best_members.set_index("head")[columns].loc[images["head"][follows_family]]
    images = images.copy(deep=False)
    images.loc[follows_family, columns] = family_values.to_numpy()
    return images


def _apply_duplicates(images: pd.DataFrame) -> pd.DataFrame:
    """Give each duplicate the category of its original, and every image its `status` and `reason`."""
    originals = _find_originals(images)
    is_unreadable = images["digest"].isna()
    is_duplicate = ~is_unreadable & (originals["path"] != images["path"])
    # The first case that holds applies.
    cases: list[tuple[Any, str, str | None]] = [
        (is_unreadable, "unreadable", None),
        (is_duplicate & images["original"].isna(), "duplicate", "an exact copy"),
        (is_duplicate, "duplicate", "a near copy"),
        (images["blank"], "off_topic", "a blank image"),
        (originals["category"].isna(), "off_topic", "it is like no category"),
        (~is_unreadable, "ok", None),
    ]
    conditions, statuses, reasons = zip(*cases, strict=True)
    case_indices = np.argmax(conditions, axis=0)
    images = images.assign(
        category=originals["category"],
        duplicate_of=originals["path"].where(is_duplicate),
        status=pd.array(statuses, "str").take(case_indices),
        reason=images["reason"].where(is_unreadable, pd.array(reasons, "str").take(case_indices)),
    )
    dtypes = {name: str(dtype) for name, dtype in images.dtypes.items()}
    return build_table(dtypes | IMAGE_COLUMNS, images)


def _find_originals(images: pd.DataFrame) -> pd.DataFrame:
    """Return, for each of `images`, the `path` and `category` of the one copy that is not a duplicate.

    Among exact copies, that is the one that the last run `kept`, or else the one with the shortest path.
    """
    readable = images[["digest", "path", "category", "kept"]].dropna(subset="digest")
    copies = readable[readable["digest"].duplicated(keep=False)]
    copies = copies.assign(path_length=copies["path"].str.len())
    copies = copies.sort_values(["kept", "path_length", "path"], ascending=[False, True, True])
    originals = readable.drop(copies.index[copies["digest"].duplicated()])
    original_digests = images["original"].fillna(images["digest"])
    return original_digests.to_frame("digest").merge(originals, how="left")
