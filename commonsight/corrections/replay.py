"""Resolving the replayed edit log to category numbers, and applying it to the table of objects."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from commonsight.base.tables import build_table, is_in
from commonsight.corrections.log import Box, Corrections, Target
from commonsight.storage.schema import BOX_COLUMNS, IMAGE_COLUMNS, OBJECT_COLUMNS

# The `reason` of an image that the user dropped.
DROPPED_REASON = "you dropped it"


@dataclass(frozen=True)
class UserLabels:
    """The user's corrections, with every class name resolved to a category number or DROPPED."""

    categories: dict[str, int]  # by digest; a near copy's label is under the digest of its original
    boxes: dict[str, list[Box]]  # by digest, all of an image's boxes, the main one first
    edited_digests: list[str]  # the images that the user labelled or boxed individually

    def get_categories(self, images: pd.DataFrame) -> pd.Series[int]:
        """Return the category that the user gave each of `images`, or NA."""
        return images["original"].fillna(images["digest"]).map(self.categories).astype("Int64")


def number_classes(
    classes: dict[str, int], next_category: int, names: Iterable[str]
) -> tuple[dict[str, int], int]:
    """Return `classes` and `next_category` after each new one of `names` has taken a number.

    Names that differ only in letter case are one class.
    """
    classes = dict(classes)
    folded_names = {name.casefold() for name in classes}
    for name in names:
        if name.casefold() not in folded_names:
            folded_names.add(name.casefold())
            classes[name] = next_category
            next_category += 1
    return classes, next_category


def resolve_targets(targets: Iterable[Target], classes: dict[str, int]) -> list[int]:
    """Return the category number, or DROPPED, of each of `targets`. `classes` maps names to numbers."""
    numbers = {name.casefold(): number for name, number in classes.items()}
    return [numbers[target.casefold()] if isinstance(target, str) else target for target in targets]


def get_labelled_digests(corrections: Corrections) -> pd.Series[str]:
    """Return the digests of the images whose category `corrections` sets."""
    return pd.Series([*corrections.group_labels, *corrections.labels], dtype="str")


def resolve_user_labels(
    images: pd.DataFrame, corrections: Corrections, classes: dict[str, int], learned_hash: str | None
) -> UserLabels:
    """Return the labels that `corrections` gives `images`, which must include the labelled ones.

    `learned_hash` identifies the constraints that the model's tree was cut with, and is None if it has no
    tree. Merges, splits and drops of whole categories count as labels until the model has learned them.
    """
    group_targets = {} if learned_hash == corrections.constraints_hash else corrections.group_labels
    targets = group_targets | corrections.labels
    labelled_images = images[is_in(images["digest"], get_labelled_digests(corrections))]
    original_digests = labelled_images["original"].fillna(labelled_images["digest"])
    originals = dict(zip(labelled_images["digest"], original_digests, strict=True))
    numbers = zip(targets, resolve_targets(targets.values(), classes), strict=True)
    categories = {originals[digest]: number for digest, number in numbers if digest in originals}

    box_targets = list({box.target for boxes in corrections.boxes.values() for box in boxes})
    box_numbers = dict(zip(box_targets, resolve_targets(box_targets, classes), strict=True))
    resolved_boxes = {
        digest: [box._replace(target=box_numbers[box.target]) for box in boxes]
        for digest, boxes in corrections.boxes.items()
    }
    return UserLabels(categories, resolved_boxes, [*corrections.labels, *corrections.boxes])


def correct_objects(
    images: pd.DataFrame, objects: pd.DataFrame, labels: UserLabels
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `images` and `objects` with the user's boxes, and with objects that follow their image's label.

    `images` comes from `apply_user_labels`. The categories in `objects` match its `predicted` column.
    """
    if labels.categories:
        image_rows = pd.Index(images["path"]).get_indexer(pd.Index(objects["path"]))
        columns = images["predicted"], images["category"], labels.get_categories(images).notna()
        predicted, category, is_labelled = (
            column.iloc[image_rows].set_axis(objects.index) for column in columns
        )
        has_image_category = (objects["object"] == 0) | objects["category"].eq(predicted).fillna(False)
        follows_image = is_labelled & (has_image_category | category.isna())
        objects = objects.assign(category=objects["category"].mask(follows_image, category))
    if labels.boxes:
        images, objects = _replace_boxes(images, objects, labels.boxes)
    return build_table(IMAGE_COLUMNS, images), build_table(OBJECT_COLUMNS, objects)


def _replace_boxes(
    images: pd.DataFrame, objects: pd.DataFrame, user_boxes: dict[str, list[Box]]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return both tables with `user_boxes` in place of those images' boxes. An image may have none."""
    rows = [(digest, index, *box) for digest, boxes in user_boxes.items() for index, box in enumerate(boxes)]
    drawn = pd.DataFrame(rows, columns=["digest", "object", *BOX_COLUMNS, "target"])
    drawn = drawn.astype({"digest": "str", "object": int, "target": int}).assign(score=1.0)
    is_edited = is_in(images["digest"], pd.Series(list(user_boxes), dtype="str"))
    edited_images = images[is_edited]
    drawn = edited_images[["path", "digest", "category"]].merge(drawn, on="digest")
    # The main box has its image's category, and so has every box of an image without one.
    has_own_category = (drawn["object"] > 0) & drawn["category"].notna()
    drawn["category"] = drawn["category"].mask(has_own_category, drawn["target"].where(drawn["target"] >= 0))

    main_boxes = drawn[drawn["object"] == 0].set_index("path")[BOX_COLUMNS].reindex(edited_images["path"])
    main_boxes = main_boxes.astype("Int64").set_axis(edited_images.index).reindex(images.index)
    box_columns = {column: images[column].mask(is_edited, main_boxes[column]) for column in BOX_COLUMNS}
    images = images.assign(**box_columns)
    unedited_objects = objects[~is_in(objects["path"], edited_images["path"])]
    objects = pd.concat([unedited_objects, build_table(OBJECT_COLUMNS, drawn)])
    image_rows = pd.Index(images["path"]).get_indexer(pd.Index(objects["path"]))
    return images, objects.iloc[image_rows.argsort(kind="stable")].reset_index(drop=True)
