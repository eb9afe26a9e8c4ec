"""The events that are detected from the image tables before and after a run."""

import pandas as pd

from commonsight.execution.partitions import Partitioner
from commonsight.orchestration.events import detect_events


def make_images(statuses, source="a", category=0):
    paths = [f"{source}/{index}" for index in range(len(statuses))]
    return pd.DataFrame({"path": paths, "source": source, "status": statuses, "category": category})


PREVIOUS_IMAGES = make_images(["ok"] * 900 + ["off_topic"] * 100)


def get_event_metrics(images, removed_count=0, previous_images=PREVIOUS_IMAGES):
    categories = images.groupby("category").size().rename("images").reset_index()
    tables = map(Partitioner().from_value, (previous_images, images))
    return {event.name: event.metrics for event in detect_events(*tables, categories, removed_count)}


def test_an_unchanged_store_or_a_typical_batch_has_no_events():
    typical_batch = make_images(["ok"] * 88 + ["off_topic"] * 12, "b")
    assert get_event_metrics(PREVIOUS_IMAGES) == {}
    assert get_event_metrics(pd.concat([PREVIOUS_IMAGES, typical_batch])) == {}


def test_a_new_category_and_a_rise_in_junk_are_events():
    batch = make_images(["ok", "off_topic"] * 10, "b", category=1)
    assert get_event_metrics(pd.concat([PREVIOUS_IMAGES, batch])) == {
        "category.added": {"category": 1, "images": 20},
        "junk.jumped": {"images": 10, "share": 0.5, "before": 0.1},
    }


def test_a_shrunken_source_is_an_event_with_an_escaped_name():
    previous_images = make_images(["ok"] * 10, "a\x1b")
    assert get_event_metrics(previous_images[3:], 3, previous_images) == {
        "source.shrank": {"source": r"a\x1b", "images": 7, "before": 10}
    }
