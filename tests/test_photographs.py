"""Quality on real photographs, with default settings. docs/development.md describes the data directory.

COMMONSIGHT_TEST_DATA names it; without that, these tests are skipped. If COMMONSIGHT_TEST_STORES names
another, the stores are kept there, and later runs refit from the features that they hold.
"""

import os
from pathlib import Path
from random import Random

import pandas as pd
import pytest

import commonsight

DATA = os.environ.get("COMMONSIGHT_TEST_DATA")
STORES = os.environ.get("COMMONSIGHT_TEST_STORES")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not DATA, reason="COMMONSIGHT_TEST_DATA is not set")]

# The set, how many of its labels and images to take, and the minimum value of each metric.
# A floor is three or four points under the measured value, since processors round differently, and
# further where that can merge two kinds.
COLLECTIONS = {
    "objects": ("vehicles", 5, 200, {"accuracy": 96, "corloc": 92}),
    "many-kinds": ("caltech101", 15, 240, {"accuracy": 96}),
    "related-kinds": ("grocery", 10, 200, {"accuracy": 85}),
    "scenes": ("scenes", 8, 200, {"accuracy": 92}),
    "junk": ("half-junk", 6, 220, {"accuracy": 90}),
    "one-kind": ("raccoon", 1, 100, {"accuracy": 97, "corloc": 90}),
    "cluttered": ("voc2007", 20, 200, {"corloc": 76, "ap50": 31}),
}


def sample_paths(directory, label_count, image_count):
    """Return a seeded sample of `image_count` files, from a seeded sample of `label_count` labels."""
    truth = pd.read_csv(directory / "truth.csv")
    random = Random(0)
    selected = truth[truth["label"].isin(random.sample(sorted(set(truth["label"])), label_count))]
    return [str(directory / path) for path in random.sample(sorted(set(selected["path"])), image_count)]


@pytest.mark.parametrize("name", COLLECTIONS)
def test_quality_is_above_its_floor(name, client, tmp_path):
    source, label_count, image_count, floors = COLLECTIONS[name]
    directory = Path(DATA, source).resolve()
    store_directory = Path(STORES or tmp_path)
    store_directory.mkdir(parents=True, exist_ok=True)
    listing = store_directory / f"{name}.txt"
    listing.write_text("\n".join(sample_paths(directory, label_count, image_count)))

    result = commonsight.discover(listing, store_directory / name, client=client, refit=True, prune=True)
    metrics = result.evaluate(directory / "truth.csv")
    measured = {metric: round(metrics[metric], 1) for metric in floors}
    print(f"{name}: {len(result.categories)} categories, {measured}")
    assert metrics["images"] == image_count
    assert all(metrics[metric] >= floor for metric, floor in floors.items()), (measured, floors)
