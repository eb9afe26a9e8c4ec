"""Selecting the images and objects of an export, and assigning their classes and splits."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from commonsight.base.tables import is_in
from commonsight.catalog.snapshot import Snapshot
from commonsight.corrections.replay import DROPPED_REASON
from commonsight.datasets.categories import CategorySelector, get_class_names, resolve_categories
from commonsight.datasets.file_names import compute_export_stems
from commonsight.datasets.image_lists import ImageList, find_listed_rows
from commonsight.datasets.splits import assign_splits, build_split_notes
from commonsight.errors import UsageError
from commonsight.topics.confidence import compute_box_confidence
from commonsight.vision.flags import FLAGS
from commonsight.vision.localise.objects import LIKELY_OBJECT_SCORE

# An image is `incomplete` if the export omits an object of an exported class that has at least this score.
INCOMPLETE_OBJECT_SCORE = 0.25


@dataclass(frozen=True, kw_only=True)
class SelectionOptions:
    """The options of `export` that decide what it contains. docs/exports.md describes each."""

    only: ImageList | None = None
    categories: CategorySelector = None
    exclude: CategorySelector = None
    min_score: float = 0.0
    min_scores: Mapping[Any, float] | None = None
    top: int | None = None
    main_only: bool = False
    complete_only: bool = False
    min_confidence: float = 0.0
    min_object_score: float | None = None
    duplicates: bool = False
    off_topic: str | None = None
    exclude_flags: str | Iterable[str] | None = None
    validation: float = 0.2

    def __post_init__(self) -> None:
        for score in (self.min_score, *(self.min_scores or {}).values()):
            _check_unit_interval("--min-score", score)
        if self.min_object_score is not None:
            _check_unit_interval("--min-object-score", self.min_object_score)
        _check_unit_interval("--min-confidence", self.min_confidence)
        if self.top is not None and self.top < 1:
            raise UsageError(f"--top must be at least 1, not {self.top}")
        if self.off_topic not in (None, "groups", "nearest"):
            raise UsageError(f"--off-topic must be groups or nearest, not {self.off_topic!r}")
        if not 0 <= self.validation < 1:
            raise UsageError(f"--validation must be a fraction from 0 to below 1, not {self.validation}")

    @property
    def object_threshold(self) -> float:
        """The minimum score of an exported object other than its image's main object."""
        if self.main_only:
            return math.inf
        return LIKELY_OBJECT_SCORE if self.min_object_score is None else self.min_object_score


@dataclass(frozen=True)
class Selection:
    """The contents of an export."""

    images: pd.DataFrame
    """The snapshot's image columns, with `label`, `split`, `confidence`, `incomplete` and `stem`."""
    objects: pd.DataFrame
    """The snapshot's object columns, with `label`."""
    class_names: list[str]
    """In the order of their indices."""
    notes: list[str]
    """Warnings for the user."""


def select_contents(snapshot: Snapshot, options: SelectionOptions) -> Selection:
    """Apply `options` to the tables of `snapshot`. Raise UsageError if no image remains.

    An image is selected by its main object. Its other objects are included if they are of an exported
    category and reach `options.object_threshold`.
    """
    thresholds = _resolve_thresholds(snapshot.categories, options)
    all_class_names = get_class_names(snapshot.categories)
    class_by_category = {number: name for number, name in all_class_names.items() if number in thresholds}
    objects = snapshot.objects
    has_exported_class = objects.category.isin(class_by_category)
    is_included = (objects["object"] == 0) | (
        has_exported_class & (objects.score >= options.object_threshold)
    )
    omitted_objects = objects[has_exported_class & ~is_included]

    candidates = _filter_images(_add_export_columns(snapshot, omitted_objects), options)
    images, class_names = _assign_classes(candidates, class_by_category, thresholds, options.off_topic)
    images = images.sort_values("score", ascending=False).groupby("label").head(options.top or len(images))
    if images.empty:
        raise UsageError("there is nothing to export: no `ok` image passes the filters")
    images = images.assign(split=assign_splits(images, options.validation))
    notes = build_split_notes(images, options.validation)
    if options.duplicates:
        originals = images.set_index("path")[["label", "split"]]
        images = pd.concat([images, candidates.join(originals, on="duplicate_of", how="inner")])

    objects = objects[is_included & is_in(objects.path, images.path)]
    image_labels = objects.path.map(images.set_index("path").label)
    object_labels = objects.category.map(class_by_category).where(objects["object"] > 0, image_labels)
    return Selection(images.sort_index(), objects.assign(label=object_labels), class_names, notes)


def _check_unit_interval(option: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise UsageError(f"{option} must be from 0 to 1, not {value}")


def _resolve_thresholds(categories: pd.DataFrame, options: SelectionOptions) -> dict[int, float]:
    """Map the number of each category to export to the minimum score of its images."""
    overrides = {
        number: score
        for selector, score in (options.min_scores or {}).items()
        for number in resolve_categories(categories, selector)
    }
    included = resolve_categories(categories, options.categories) or set(categories.category.tolist())
    excluded = resolve_categories(categories, options.exclude)
    return {number: overrides.get(number, options.min_score) for number in included - excluded}


def _add_export_columns(snapshot: Snapshot, omitted_objects: pd.DataFrame) -> pd.DataFrame:
    """Return all of `snapshot.images`, with the columns `stem`, `confidence` and `incomplete`."""
    images = snapshot.images
    objects = snapshot.objects
    is_main = objects["object"] == 0
    confidences = compute_box_confidence(objects.score.to_numpy(), np.flatnonzero(is_main))
    confidence_by_path = pd.Series(confidences, objects.path[is_main])
    incomplete_paths = omitted_objects.path[omitted_objects.score >= INCOMPLETE_OBJECT_SCORE]
    return images.assign(
        stem=compute_export_stems(images),
        # An image has no box only if the user deleted it, which is certain.
        confidence=images.path.map(confidence_by_path).fillna(1).round(6),
        incomplete=is_in(images.path, incomplete_paths),
    )


def _filter_images(images: pd.DataFrame, options: SelectionOptions) -> pd.DataFrame:
    """Apply `--min-confidence`, `--complete-only`, `--only` and `--exclude-flag` to a store's `images`."""
    passes = images.confidence >= options.min_confidence
    if options.complete_only:
        passes &= ~images.incomplete
    if options.only is not None:
        passes &= images.index.isin(find_listed_rows(images, options.only))
    return images[passes & ~_has_any_flag(images, options.exclude_flags)]


def _has_any_flag(images: pd.DataFrame, flags: str | Iterable[str] | None) -> pd.Series[bool]:
    """Return a mask of the `images` that have at least one of `flags`. The value "all" matches any flag."""
    if isinstance(flags, str):
        flags = [flags]
    requested = {flag.lower() for flag in flags or ()}
    unknown = requested - {*FLAGS, "all"}
    if unknown:
        raise UsageError(f"--exclude-flag must be one of {', '.join(FLAGS)} or all, not {min(unknown)!r}")
    if not requested:
        return pd.Series(False, images.index)
    pattern = "." if "all" in requested else "|".join(requested)
    return images["flags"].str.contains(pattern, na=False)


def _assign_classes(
    images: pd.DataFrame,
    class_by_category: dict[int, str],
    thresholds: dict[int, float],
    off_topic: str | None,
) -> tuple[pd.DataFrame, list[str]]:
    """Return the `images` that reach their category's threshold, with a `label` column, and the class names.

    `off_topic` adds the off-topic images, except blank ones and those that the user dropped.
    """
    categories = images.category.where(images.status == "ok")
    is_off_topic = (images.status == "off_topic") & ~images.blank & images.reason.ne(DROPPED_REASON)
    if off_topic == "nearest":
        categories = categories.mask(is_off_topic, images.nearest)
    reaches_threshold = images.score >= categories.map(thresholds).astype(float)
    labelled = images.assign(label=categories.map(class_by_category))[reaches_threshold]
    class_names = list(class_by_category.values())
    if off_topic == "groups":
        group_labels = "off-topic-" + images.subcategory.fillna(0).astype("str")
        off_topic_images = images[is_off_topic].assign(label=group_labels)
        class_names.extend(off_topic_images.sort_values("subcategory").label)
        labelled = pd.concat([labelled, off_topic_images])
    return labelled, list(dict.fromkeys(class_names))
