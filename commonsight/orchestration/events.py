"""Detecting the changes in a run that an operator should know about. They are emitted as Prefect events."""

from collections import Counter
from typing import Any, NamedTuple

import pandas as pd

from commonsight.base.formatting import format_count
from commonsight.base.terminal import escape_controls
from commonsight.execution.partitions import Table

# A status "jumps" if its fraction of the run's images exceeds its previous fraction by at least this much,
MIN_JUMP_FRACTION = 0.1
# and at least this many images have newly got it. Fewer may be chance.
MIN_JUMP_IMAGES = 5
JUMP_EVENT_NAMES = {"off_topic": "junk.jumped", "unreadable": "unreadable.jumped"}
# The key under which images that are new to the store are counted, next to the statuses.
_NEW_TO_STORE = "new"


class Event(NamedTuple):
    """An event's name, a sentence for people, and the payload values for automations."""

    name: str
    message: str
    metrics: dict[str, Any]


def detect_events(
    previous_images: Table, images: Table, categories: pd.DataFrame, removed_count: int
) -> list[Event]:
    """Compare the image tables from before and after a run. A store's first run has no events."""
    previous_counts = _count_images(previous_images)
    if previous_counts.empty:
        return []
    events = _detect_new_categories(previous_counts, categories)
    events += _detect_status_jumps(previous_counts, previous_images, images)
    if removed_count:
        events += _detect_shrunken_sources(previous_counts, _count_images(images))
    return events


def _detect_new_categories(previous_counts: pd.DataFrame, categories: pd.DataFrame) -> list[Event]:
    is_new = ~categories["category"].isin(previous_counts["category"].dropna())
    events = []
    for row in categories[is_new].to_dict("records"):
        message = f"Category {row['category']} is new, with {format_count(row['images'], 'image')}."
        payload = {"category": row["category"], "images": row["images"]}
        events.append(Event("category.added", message, payload))
    return events


def _detect_status_jumps(previous_counts: pd.DataFrame, previous_images: Table, images: Table) -> list[Event]:
    # Only images that are new or changed status count. Otherwise a large store would hide one bad batch.
    previous_statuses = previous_images[["path", "status"]].shuffle("path")
    statuses = images[["path", "status"]].shuffle("path")
    transitions = sum(statuses.collect(_count_transitions, previous_statuses), Counter[str]())

    events = []
    for status, event_name in JUMP_EVENT_NAMES.items():
        image_count = transitions[status]
        fraction = image_count / max(transitions[_NEW_TO_STORE], image_count, 1)
        previous_count = previous_counts["images"][previous_counts["status"] == status].sum()
        previous_fraction = float(previous_count / previous_counts["images"].sum())
        if image_count >= MIN_JUMP_IMAGES and fraction >= previous_fraction + MIN_JUMP_FRACTION:
            message = (
                f"{image_count:,} more images are {status}: "
                f"{fraction:.0%} of this run's, from {previous_fraction:.0%} before."
            )
            metrics = {"images": image_count, "share": fraction, "before": previous_fraction}
            events.append(Event(event_name, message, metrics))
    return events


def _detect_shrunken_sources(previous_counts: pd.DataFrame, counts: pd.DataFrame) -> list[Event]:
    sizes = counts.groupby("source")["images"].sum()
    events = []
    for source, previous_size in previous_counts.groupby("source")["images"].sum().items():
        size = int(sizes.get(source, 0))
        if size < previous_size:
            source_name = escape_controls(str(source))
            message = f"{source_name} has {format_count(size, 'image')}, and had {previous_size:,}."
            metrics = {"source": source_name, "images": size, "before": previous_size}
            events.append(Event("source.shrank", message, metrics))
    return events


def _count_images(images: Table) -> pd.DataFrame:
    """Return the number of `images` by source, status and category. A key may repeat across partitions."""
    return pd.concat(images[["source", "status", "category"]].collect(_count_equal_rows))


def _count_equal_rows(images: pd.DataFrame) -> pd.DataFrame:
    return images.value_counts(dropna=False).rename("images").reset_index()


def _count_transitions(images: pd.DataFrame, previous_images: pd.DataFrame) -> Counter[str]:
    """Count the `images` that newly have each status, and those that are new to the store."""
    previous_statuses = images[["path"]].merge(previous_images.drop_duplicates("path"), how="left")["status"]
    counts = Counter(images["status"][images["status"] != previous_statuses].tolist())
    counts[_NEW_TO_STORE] = int(previous_statuses.isna().sum())
    return counts
