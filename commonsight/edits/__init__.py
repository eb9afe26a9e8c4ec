"""Building an `Edit` from a user's action, against the store's current results."""

import re
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime

import pandas as pd

from commonsight.base.formatting import format_count
from commonsight.catalog.snapshot import Snapshot
from commonsight.corrections.log import DROPPED, Box, Edit, Target
from commonsight.datasets.categories import find_categories
from commonsight.datasets.class_names import BACKGROUND, normalize_labels
from commonsight.errors import UsageError
from commonsight.storage.names import UNNAMED_PREFIX, validate_name

_NUMBER = re.compile(r"(?:category[ _-]?)?(\d+)(?:\.0)?")
_OFF_TOPIC = re.compile(rf"{BACKGROUND}|off[ _-]topic(-\d+)?")


class TargetResolver:
    """Resolves a label to a category (by number or name), to the background, or else to a new class."""

    def __init__(self, snapshot: Snapshot) -> None:
        categories = snapshot.categories.sort_values("images", ascending=False, kind="stable")
        self._names = snapshot.names
        self._valid_numbers = {
            *categories["category"].tolist(),
            *snapshot.effective_manifest.classes.values(),
        }
        name_labels = normalize_labels(categories["name"])
        self._numbers_by_label = categories.groupby(name_labels)["category"].agg(list).to_dict()
        self._labels: dict[str, str] = {}
        self._spellings: dict[str, str] = {}

    def __call__(self, name: str, current_category: int | None = None) -> Target:
        """Return the target of `name`. If several categories have that name, prefer `current_category`."""
        if name not in self._labels:
            [self._labels[name]] = normalize_labels(pd.Series([validate_name(name)], dtype="str"))
        label = self._labels[name]
        if not label:
            raise UsageError("a label is empty")
        if numbers := self._numbers_by_label.get(label):
            if current_category is not None and current_category in numbers:
                return current_category
            return int(numbers[0])
        if _OFF_TOPIC.fullmatch(label):
            return DROPPED
        if number_match := _NUMBER.fullmatch(label):
            if int(number_match[1]) not in self._valid_numbers:
                raise UsageError(
                    f"there is no category {number_match[1]}; a new one needs a name that is no number"
                )
            return int(number_match[1])
        return self._spellings.setdefault(label, validate_name(name))

    def format_target(self, target: Target) -> str:
        """Return `target` as the history displays it."""
        return target if isinstance(target, str) else self._names.get(target) or f"category {target}"


def list_original_digests(images: pd.DataFrame) -> list[str]:
    """Return the digests that edits of `images` are recorded under. A duplicate uses its original's."""
    return list(dict.fromkeys(images["original"].fillna(images["digest"]).dropna().tolist()))


def label_images(snapshot: Snapshot, images: pd.DataFrame, label: str | None) -> Edit:
    """Return an edit that gives `images` the `label`. None confirms each one's nearest category."""
    targets = TargetResolver(snapshot)
    if label is None:
        images = images.dropna(subset=["digest", "nearest"])
        categories = images["category"].fillna(images["nearest"]).tolist()
        labels = dict(zip(images["original"].fillna(images["digest"]), categories, strict=True))
        return Edit(f"Kept {format_count(len(labels), 'image')}", labels)
    target = targets(label)
    labels = dict.fromkeys(list_original_digests(images), target)
    image_count_text = format_count(len(labels), "image")
    if target == DROPPED:
        return Edit(f"Dropped {image_count_text}", labels)
    return Edit(f"Moved {image_count_text} to {targets.format_target(target)}", labels)


def set_boxes(snapshot: Snapshot, image: pd.DataFrame, boxes: Sequence[tuple[Sequence[float], str]]) -> Edit:
    """Return an edit that replaces all boxes of `image`. The image takes the first box's label."""
    targets = TargetResolver(snapshot)
    row = image.iloc[0]
    current_category = DROPPED if pd.isna(row["category"]) else int(row["category"])
    new_boxes = [
        clip_box(corners, int(row["width"]), int(row["height"]), targets(label, current_category))
        for corners, label in boxes
    ]
    labels: dict[str, Target] = {}
    if new_boxes and new_boxes[0].target != current_category:
        original_digest = list_original_digests(image)[0]
        labels[original_digest] = new_boxes[0].target
    summary = f"Set {format_count(len(new_boxes), 'box')} on an image"
    return Edit(summary, labels, boxes={row["digest"]: new_boxes})


def clip_box(corners: Sequence[float], width: int, height: int, target: Target) -> Box:
    """Return `corners` as a box of integer pixels, clipped to an image of `width` by `height`."""
    limits = (width, height, width, height)
    x0, y0, x1, y1 = (round(min(max(value, 0), limit)) for value, limit in zip(corners, limits, strict=True))
    if x0 >= x1 or y0 >= y1:
        corners_text = ", ".join(f"{value:g}" for value in corners)
        raise UsageError(f"the box {corners_text} is empty in an image of {width}×{height}")
    return Box(x0, y0, x1, y1, target)


def merge_categories(snapshot: Snapshot, categories: Sequence[int | str]) -> Edit:
    """Return an edit that merges `categories` into the first of them."""
    matches = [number for category in categories for number in find_categories(snapshot.categories, category)]
    numbers = list(dict.fromkeys(matches))
    if len(numbers) < 2:
        raise UsageError("a merge needs two different categories")
    format_target = TargetResolver(snapshot).format_target
    groups = _label_members(snapshot, numbers, numbers[0])
    merged_names = ", ".join(map(format_target, numbers[1:]))
    return Edit(f"Merged {merged_names} into {format_target(numbers[0])}", group_labels=groups)


def split_category(snapshot: Snapshot, category: int | str, parts: Sequence[int] | None = None) -> Edit:
    """Return an edit that makes one category of the subcategories `parts`, or one of each but the largest."""
    number = find_categories(snapshot.categories, category)[0]
    members = _select_members(snapshot, [number])
    category_name = TargetResolver(snapshot).format_target(number)
    subcategories = sorted(members["subcategory"].dropna().unique().tolist())
    if parts is None:
        selected = subcategories[1:]
    else:
        selected = [subcategory for subcategory in subcategories if subcategory in parts]
    if not 0 < len(selected) < len(subcategories):
        raise UsageError(
            f"cannot split {category_name}: `parts` must be a non-empty proper subset of "
            f"its subcategories {subcategories}"
        )
    new_class = UNNAMED_PREFIX + uuid.uuid4().hex[:8]
    targets: dict[int, Target] = {
        subcategory: f"{new_class}{subcategory}" if parts is None else new_class for subcategory in selected
    }
    groups = {
        digest: targets.get(subcategory, number)
        for digest, subcategory in zip(members["digest"], members["subcategory"].fillna(-1), strict=True)
    }
    return Edit(f"Split {category_name}", group_labels=groups)


def drop_category(snapshot: Snapshot, category: int | str) -> Edit:
    """Return an edit that makes the images of `category` off topic."""
    numbers = find_categories(snapshot.categories, category)
    groups = _label_members(snapshot, numbers, DROPPED)
    category_name = TargetResolver(snapshot).format_target(numbers[0])
    return Edit(f"Dropped {category_name}", group_labels=groups)


def undo_edit(snapshot: Snapshot, edit_id: str | None = None) -> Edit:
    """Return an edit that reverts the edit `edit_id`, or by default the last one that is still in effect."""
    log = snapshot.corrections
    active_ids = [
        entry_id
        for entry_id, entry in log.edits.items()
        if entry_id not in log.undone_ids and (edit_id or not entry.undone_edit_id)
    ]
    if edit_id and edit_id not in active_ids:
        raise UsageError(f"there is no correction {edit_id} to undo")
    if not active_ids:
        raise UsageError("there is no correction to undo")
    edit_id = edit_id or active_ids[-1]
    return Edit(f"Undid: {log.edits[edit_id].summary}", undone_edit_id=edit_id)


def build_history(snapshot: Snapshot) -> pd.DataFrame:
    """Return a row for each edit, oldest first: its `id`, `time`, `summary`, and whether it was `undone`."""
    log = snapshot.corrections
    rows = []
    for edit_id, edit in log.edits.items():
        # An id starts with a 20-digit timestamp in nanoseconds, so its first 11 digits are the seconds.
        time = datetime.fromtimestamp(int(edit_id[:11]), UTC)
        rows.append((edit_id, time.isoformat(), edit.summary, edit_id in log.undone_ids))
    return pd.DataFrame(rows, columns=["id", "time", "summary", "undone"])


def _label_members(snapshot: Snapshot, numbers: list[int], target: Target) -> dict[str, Target]:
    """Return a map from the digest of each `ok` image in the categories `numbers` to `target`."""
    members = _select_members(snapshot, numbers)
    return dict.fromkeys(list_original_digests(members), target)


def _select_members(snapshot: Snapshot, numbers: list[int]) -> pd.DataFrame:
    images = snapshot.images
    return images[(images["status"] == "ok") & images["category"].isin(numbers)]
