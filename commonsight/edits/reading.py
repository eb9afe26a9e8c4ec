"""Reading an `Edit` from labels and boxes in a table, from COCO JSON, or from an edited results.csv."""

import logging
from pathlib import Path
from typing import Any

import pandas as pd

from commonsight.base.formatting import format_count
from commonsight.base.table_reader import read_table
from commonsight.catalog.snapshot import Snapshot
from commonsight.corrections.log import DROPPED, Box, Edit, Target
from commonsight.datasets.class_names import BACKGROUND
from commonsight.datasets.formats.label_table import LABEL_COLUMNS, parse_boxes, parse_labels
from commonsight.datasets.labels import find_images, read_labels
from commonsight.edits import TargetResolver, clip_box
from commonsight.errors import UsageError
from commonsight.sources.items import get_file_kind
from commonsight.storage.schema import BOX_COLUMNS
from commonsight.vision.localise.objects import LIKELY_OBJECT_SCORE

log = logging.getLogger(__name__)

# The columns of a label table, an edited results.csv or an edited objects.csv that are used, besides `path`.
_EDIT_COLUMNS = (*LABEL_COLUMNS, "status", "category", "name", "object")


def read_edit(snapshot: Snapshot, source: str | pd.DataFrame) -> Edit:
    """Return the edit in `source`. Every row of a label table counts; of results and boxes, only changes."""
    file = source if isinstance(source, str) else "the table"
    if isinstance(source, pd.DataFrame):
        table = source.astype("str").fillna("").rename(columns=str.lower).reset_index(drop=True)
        labels = _read_label_rows(snapshot, table, file)
    elif _is_table_file(source):
        labels = _read_label_rows(snapshot, read_table(source, extra_columns=_EDIT_COLUMNS), file)
    else:
        labels = read_labels(source)
    labels["image"] = find_images(labels, file, snapshot.images)
    is_readable = snapshot.images["digest"].notna().reindex(labels["image"], fill_value=False).to_numpy()
    is_found = (labels["image"] >= 0) & is_readable
    missing_paths = labels["path"][~is_found]
    if missing_count := missing_paths.nunique():
        if not is_found.any():
            raise UsageError(f"{file} names no readable image of the store, such as {labels['path'].iloc[0]}")
        count_text = format_count(missing_count, "image")
        log.warning("Left out %s that the store lacks, such as %s.", count_text, missing_paths.iloc[0])
    return _build_edit(snapshot, labels[is_found], Path(file).name)


def _is_table_file(source: str) -> bool:
    """Return whether `source` is read as a table, rather than as COCO JSON or a labelled data set."""
    if get_file_kind(source) not in ("list", "parquet", "unknown"):
        return False
    return not (source.lower().endswith(".json") or Path(source).is_dir())


def _read_label_rows(snapshot: Snapshot, table: pd.DataFrame, file: str) -> pd.DataFrame:
    if "path" not in table:
        raise UsageError(f"{file} has no column named path")
    if {"label", "status", "category"} <= set(table):  # The table of images, with labels added to it.
        added_labels = table.pop("label").replace("", None)
        table = table.assign(category=added_labels.fillna(table["category"]))
    if "label" in table or "category" not in table:
        return parse_labels(table, file)
    if "object" in table:  # An edited objects.csv.
        table = table[(table["category"] != "") | (table["object"] == "0")]
        table = table.assign(label=table["category"].replace("", BACKGROUND))
        return parse_labels(table, file).assign(unsure=True)
    return _select_changed_rows(snapshot, table, file)


def _select_changed_rows(snapshot: Snapshot, table: pd.DataFrame, file: str) -> pd.DataFrame:
    """Return, as labels, the rows of an edited results.csv with a new status, category, name or box."""
    rows = find_images(table, file, snapshot.images)
    current = snapshot.images.reindex(rows).set_axis(table.index)
    cells = table.reindex(columns=["status", "category", "name"], fill_value="")
    status = cells["status"].str.lower().str.replace("[ -]", "_", regex=True)
    category = cells["category"].str.removesuffix(".0")
    is_valid_status = status.isin(["", "ok", "off_topic", "duplicate", "unreadable"])
    if not is_valid_status.all():
        line = table.index[~is_valid_status][0]
        raise UsageError(
            f"{file}, line {line}: the status must be ok or off_topic, not {cells['status'][line]!r}"
        )

    current_category = current["category"].astype("str").fillna("")
    unedited_names = cells["name"].groupby(category).transform(lambda names: names.mode()[0])
    is_renamed = (cells["name"] != unedited_names) & (cells["name"] != "")
    is_restored = (status == "ok") & (current["status"] == "off_topic")
    # In order of precedence: a new category, a new name, then the nearest category of a restored image.
    label = category.where(category != current_category)
    label = label.fillna(cells["name"].where(is_renamed))
    label = label.fillna(current["nearest"].astype("str").where(is_restored))
    is_dropped = (label == "") | ((status == "off_topic") & (current["status"] == "ok"))
    label = label.mask(is_dropped, BACKGROUND)

    boxes = parse_boxes(table, file)
    box_differences = (boxes - current[BOX_COLUMNS].astype(float)).abs()
    has_new_box = box_differences.gt(0).any(axis=1)
    row_labels = label.fillna(current_category.replace("", BACKGROUND))
    label_rows = boxes.where(has_new_box).assign(path=table["path"], name=row_labels)
    # A row that matches no stored image is kept, so that `read_edit` reports it.
    is_selected = label.notna() | has_new_box | current["path"].isna()
    return label_rows[is_selected].assign(main_only=True)


def _build_edit(snapshot: Snapshot, rows: pd.DataFrame, file: str) -> Edit:
    """Return the edit that applies the labels and boxes in `rows`, which were read from `file`."""
    targets = TargetResolver(snapshot)
    images = snapshot.images.loc[rows["image"].unique()]
    rows_by_image = _group_rows(rows, "image")
    stored_objects = snapshot.objects[snapshot.objects["path"].isin(images["path"])]
    objects_by_path = _group_rows(stored_objects, "path")
    mentioned_targets = {targets(name) for name in rows["name"].unique()}
    labels: dict[str, Target] = {}
    boxes: dict[str, list[Box]] = {}
    image: Any
    for image in images.itertuples():
        current_category = _convert_to_target(image.category)
        image_rows = rows_by_image[image.Index]
        row_targets = [targets(row.name, current_category) for row in image_rows]
        label = current_category if current_category in row_targets else row_targets[0]

        stored_boxes, likely_boxes = _list_stored_boxes(objects_by_path.get(image.path, []))
        drawn = [
            clip_box([row.x0, row.y0, row.x1, row.y1], image.width, image.height, target)
            for row, target in zip(image_rows, row_targets, strict=True)
            if pd.notna(row.x0)
        ]
        if drawn:
            secondary_boxes = likely_boxes[1:]
            if "main_only" in rows:
                drawn += secondary_boxes
            # A file cannot hold the boxes of categories that it never mentions, so those are kept.
            drawn += [
                box for box in secondary_boxes if box.target not in mentioned_targets and box not in drawn
            ]
            has_new_box = not _is_subset_of_boxes(drawn, stored_boxes)
            has_deleted_box = not _is_subset_of_boxes(likely_boxes, drawn)
            if has_new_box or has_deleted_box:
                boxes[image.digest] = sorted(drawn, key=lambda box: box.target != label)

        confirms_label = not (drawn or "origin" in rows or "unsure" in rows)
        if label != current_category or confirms_label:
            original_digest = image.digest if pd.isna(image.original) else image.original
            labels[original_digest] = label
    corrected_count = len({*labels, *boxes})
    summary = f"Corrected {format_count(corrected_count, 'image')} from {file}"
    return Edit(summary, labels, boxes=boxes, claims_category=True)


def _list_stored_boxes(objects: list[Any]) -> tuple[list[Box], list[Box]]:
    """Return the boxes of one image's `objects`, and the likely ones among them, which include the first."""
    boxes = []
    likely_boxes = []
    for index, row in enumerate(objects):
        box = Box(row.x0, row.y0, row.x1, row.y1, _convert_to_target(row.category))
        boxes.append(box)
        if index == 0 or (row.score >= LIKELY_OBJECT_SCORE and box.target != DROPPED):
            likely_boxes.append(box)
    return boxes, likely_boxes


def _group_rows(table: pd.DataFrame, column: str) -> dict[Any, list[Any]]:
    rows: dict[Any, list[Any]] = {}
    for row in table.itertuples():
        rows.setdefault(getattr(row, column), []).append(row)
    return rows


def _convert_to_target(category: Any) -> int:
    return DROPPED if pd.isna(category) else int(category)


def _is_subset_of_boxes(boxes: list[Box], others: list[Box]) -> bool:
    """Return whether each of `boxes` is in `others`, to within the one pixel that rounding may move it."""
    return all(any(_is_same_box(box, other) for other in others) for box in boxes)


def _is_same_box(box: Box, other: Box) -> bool:
    corner_pairs = zip(box[:4], other[:4], strict=True)
    return box.target == other.target and all(abs(a - b) <= 1 for a, b in corner_pairs)
