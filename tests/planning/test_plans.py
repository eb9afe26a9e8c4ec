from dataclasses import replace

import pytest

from commonsight.pipelines import create_pipeline
from commonsight.planning.plans import Extend, Keep, Recut, Refit, StoreStatus, plan_ingest, plan_learning
from commonsight.settings import ModelSettings, UpdateRequest
from commonsight.storage.manifest import Manifest

# A store whose model was learned from 100 images with the default settings.
MANIFEST = Manifest(
    run=1,
    settings=ModelSettings().to_stored(),
    shards={"shards/a": "findings/a", "shards/b": "findings/b"},
    bank_key="models/bank",
    topics_key="models/topics",
    tree_key="models/tree",
    image_count_at_fit=100,
)
NO_TREE = replace(MANIFEST, tree_key=None)
SIFT = replace(NO_TREE, settings=ModelSettings(features="sift").to_stored())
THREE_CATEGORIES = replace(MANIFEST, settings=ModelSettings(categories=3).to_stored())

UNCHANGED = StoreStatus(stored_count=100)
ADDED = replace(UNCHANGED, added_count=10, pending_count=10)
LABELLED = replace(UNCHANGED, edit_log_hash="log", constraints_hash="labels")
BOXED = replace(UNCHANGED, edit_log_hash="log")
EMPTY_REQUEST = UpdateRequest()


def override_settings(**overrides):
    return UpdateRequest(model_overrides=overrides)


def mark_damaged(key):
    return replace(UNCHANGED, damaged_blocks=frozenset([key]))


def build_arguments(manifest, status, request):
    settings = request.resolve_model_settings(manifest.settings)
    return manifest, status, request, settings, create_pipeline(settings)


LEARNING_CASES = {
    "new store": (Manifest(), ADDED, EMPTY_REQUEST, 10, Refit()),
    "new store with no usable image": (Manifest(), ADDED, EMPTY_REQUEST, 0, Keep()),
    "no change": (MANIFEST, UNCHANGED, EMPTY_REQUEST, 100, Keep()),
    "removed images": (MANIFEST, replace(UNCHANGED, removed_count=10), EMPTY_REQUEST, 90, Keep()),
    "added images": (MANIFEST, ADDED, EMPTY_REQUEST, 110, Extend()),
    "almost doubled": (MANIFEST, ADDED, EMPTY_REQUEST, 199, Extend()),
    "doubled": (MANIFEST, ADDED, EMPTY_REQUEST, 200, Refit()),
    "added images, fixed category count": (THREE_CATEGORIES, ADDED, EMPTY_REQUEST, 110, Keep()),
    "added images, SIFT": (SIFT, ADDED, EMPTY_REQUEST, 110, Keep()),
    "added images, no stored tree": (NO_TREE, ADDED, EMPTY_REQUEST, 110, Refit()),
    "refit": (MANIFEST, UNCHANGED, UpdateRequest(refit=True), 100, Refit()),
    "same seed": (MANIFEST, UNCHANGED, override_settings(seed=0), 100, Keep()),
    "other seed": (MANIFEST, UNCHANGED, override_settings(seed=1), 100, Refit()),
    "other granularity": (MANIFEST, UNCHANGED, override_settings(granularity=2), 100, Recut()),
    "other granularity and seed": (
        MANIFEST,
        UNCHANGED,
        override_settings(granularity=2, seed=1),
        100,
        Refit(),
    ),
    "other granularity, added images": (MANIFEST, ADDED, override_settings(granularity=2), 110, Refit()),
    "other category count, SIFT": (SIFT, UNCHANGED, override_settings(categories=2), 100, Refit()),
    "classes need the second network": (MANIFEST, UNCHANGED, override_settings(classes=["a"]), 100, Refit()),
    "examples": (MANIFEST, UNCHANGED, UpdateRequest(examples="examples.csv"), 100, Recut()),
    "labels": (MANIFEST, LABELLED, EMPTY_REQUEST, 100, Recut()),
    "labels, added images": (
        MANIFEST,
        replace(LABELLED, pending_count=1),
        EMPTY_REQUEST,
        101,
        Extend(recut=True),
    ),
    "labels, doubled": (
        MANIFEST,
        replace(LABELLED, pending_count=100),
        EMPTY_REQUEST,
        200,
        Refit(recut=True),
    ),
    "labels, no stored tree": (NO_TREE, LABELLED, EMPTY_REQUEST, 100, Refit()),
    "labels, SIFT": (SIFT, LABELLED, EMPTY_REQUEST, 100, Keep()),
    "boxes": (MANIFEST, BOXED, EMPTY_REQUEST, 100, Keep()),
    "damaged model": (MANIFEST, mark_damaged("models/topics"), EMPTY_REQUEST, 100, Refit()),
    "damaged predictions": (MANIFEST, mark_damaged("findings/a"), EMPTY_REQUEST, 100, Keep()),
    "forget with pending labels": (MANIFEST, LABELLED, UpdateRequest(forget=["a.jpg"]), 99, Keep()),
}


@pytest.mark.parametrize("case", LEARNING_CASES)
def test_plan_learning(case):
    manifest, status, request, image_count, expected = LEARNING_CASES[case]
    assert plan_learning(*build_arguments(manifest, status, request), image_count) == expected


# The last two values are whether the store is up to date, and the image count that sizes the cluster.
INGEST_CASES = {
    "no change": (MANIFEST, UNCHANGED, EMPTY_REQUEST, True, 10),
    "new store": (Manifest(), StoreStatus(), EMPTY_REQUEST, False, 0),
    "added images": (MANIFEST, ADDED, EMPTY_REQUEST, False, 20),
    "removed images": (MANIFEST, replace(UNCHANGED, removed_count=1), EMPTY_REQUEST, False, 10),
    "moved images": (MANIFEST, replace(UNCHANGED, moved_count=1), EMPTY_REQUEST, False, 10),
    "renamed images": (MANIFEST, replace(UNCHANGED, renamed_count=1), EMPTY_REQUEST, False, 10),
    "unmeasured rows": (MANIFEST, replace(UNCHANGED, has_unmeasured_rows=True), EMPTY_REQUEST, False, 10),
    "stored secrets": (MANIFEST, replace(UNCHANGED, has_stored_secrets=True), EMPTY_REQUEST, False, 10),
    "stale views": (MANIFEST, replace(UNCHANGED, has_stale_views=True), EMPTY_REQUEST, False, 10),
    "damaged predictions": (MANIFEST, mark_damaged("findings/a"), EMPTY_REQUEST, False, 10),
    "new edit": (MANIFEST, BOXED, EMPTY_REQUEST, False, 10),
    "published edit": (replace(MANIFEST, corrections_hash="log"), BOXED, EMPTY_REQUEST, True, 10),
    "first index": (MANIFEST, UNCHANGED, UpdateRequest(index=True), False, 10),
    "existing index": (replace(MANIFEST, embeddings={}), UNCHANGED, UpdateRequest(index=True), True, 10),
    "other granularity": (MANIFEST, UNCHANGED, override_settings(granularity=2), False, 10),
    "refit": (MANIFEST, UNCHANGED, UpdateRequest(refit=True), False, 10),
    "refine": (MANIFEST, UNCHANGED, UpdateRequest(refine=[]), False, 100),
    "stop refining": (MANIFEST, UNCHANGED, UpdateRequest(stop_refining=True), False, 100),
    "forget": (MANIFEST, UNCHANGED, UpdateRequest(forget=["a.jpg"]), False, 2),
}


@pytest.mark.parametrize("case", INGEST_CASES)
def test_plan_ingest(case):
    manifest, status, request, is_up_to_date, image_count = INGEST_CASES[case]
    plan = plan_ingest(*build_arguments(manifest, status, request))
    assert (plan.is_up_to_date, plan.image_count) == (is_up_to_date, image_count)
