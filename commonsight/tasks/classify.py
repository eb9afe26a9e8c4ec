"""The stage "Classifying": label other images with a store's model, and store nothing."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pandas as pd
from PIL import Image

from commonsight.base.tables import build_table
from commonsight.catalog.assignment import assign_categories
from commonsight.catalog.prediction_tables import (
    PredictionSummary,
    build_object_table,
    build_prediction_table,
)
from commonsight.catalog.ranks import add_ranks
from commonsight.catalog.snapshot import Snapshot
from commonsight.catalog.tables import read_table
from commonsight.catalog.vector_space import VectorSpace
from commonsight.catalog.views import build_results_table
from commonsight.corrections.replay import UserLabels
from commonsight.execution.executor import Executor
from commonsight.execution.fanout import Crashed
from commonsight.pipelines import create_pipeline
from commonsight.pipelines.base import Pipeline
from commonsight.settings import Settings
from commonsight.storage.models import read_bank
from commonsight.storage.records import from_arrays, to_arrays
from commonsight.storage.schema import INPUT_COLUMNS, MEASURE_COLUMNS, RELATION_COLUMNS, unpack_records
from commonsight.storage.weights import create_encoder
from commonsight.tasks.deduplicate.measure import compute_flags, measure_thumbnails
from commonsight.tasks.embed import extract_with_embeddings
from commonsight.tasks.extract import build_result_table, report_crash, split_into_shards, split_items
from commonsight.tasks.predict import Predictor
from commonsight.vision.encoders.base import Encoder
from commonsight.vision.features import Features
from commonsight.vision.matching.exemplars import ExemplarBank
from commonsight.vision.rotation import RotatedView, find_best_rotation

POSE_COLUMNS = ["centre_x", "centre_y", "radius"]


def classify_items(
    executor: Executor, snapshot: Snapshot, settings: Settings, items: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows of results.csv and objects.csv for `items`. TSI and RTSI add POSE_COLUMNS."""
    predictor = Predictor(
        snapshot.store,
        create_pipeline(settings.model),
        snapshot.manifest.model_keys,
        settings.runtime.device,
        VectorSpace.from_manifest(snapshot.manifest),
    )
    jobs = split_into_shards(items, settings.runtime, executor.thread_count)
    results = executor.map_jobs("Classifying", _classify_shard, jobs, settings, predictor, split=split_items)
    result_tables = []
    summaries = []
    for job, result in results:
        if isinstance(result, Crashed):
            result_tables.append(build_result_table(report_crash(job, result)))
        else:
            result_table, job_summaries = result
            result_tables.append(result_table)
            summaries += job_summaries

    inputs = items[["path", "locator"]].merge(pd.concat(result_tables).drop(columns="path"), on="locator")
    if summaries:
        predictions = pd.concat(summaries).drop_duplicates("digest")
    else:
        predictions = build_prediction_table([], [])
    inputs = build_table(INPUT_COLUMNS | MEASURE_COLUMNS | RELATION_COLUMNS, inputs)
    flag_columns = [*MEASURE_COLUMNS, "width", "height", "blank"]
    flag_reference = read_table(snapshot.store, snapshot.manifest, "images", flag_columns)
    inputs = inputs.assign(flags=compute_flags(inputs, flag_reference), kept=False)
    inputs = inputs.merge(predictions, on="digest", how="left")

    no_labels = UserLabels({}, {}, [])
    images = add_ranks(assign_categories(inputs, predictor.pipeline.calibrated_boxes, no_labels))
    table = build_results_table(images, snapshot.names)
    if settings.model.variant.template and summaries:
        sides = images[["width", "height"]].max(axis=1).astype(float)
        table = table.join(images[POSE_COLUMNS].mul(sides, axis=0).round(1))
    return table, build_object_table(images)


def _classify_shard(
    items: pd.DataFrame, settings: Settings, predictor: Predictor
) -> tuple[pd.DataFrame, list[pd.DataFrame]]:
    """Return the read results of `items`, and a list of their prediction table: empty if none is readable."""
    views: list[RotatedView] = []
    encoder = create_encoder(settings)
    encode_upright = None
    # Invariant features need only the vote of eq. 4 to find the angle. Others are extracted at several.
    if settings.model.variant.estimates_rotation and not encoder.rotation_invariant and predictor.model:
        bank = read_bank(predictor.store, predictor.model.bank)
        encode_upright = partial(_encode_upright, encoder, predictor.pipeline, bank, views)
    results, arrays = extract_with_embeddings(items, settings, encode_upright)
    if not arrays:
        return build_result_table(results), []
    digests = list(dict.fromkeys(result["digest"] for result in results if "digest" in result))
    predictions = predictor(from_arrays(Features, arrays), digests, predictor.space.transform_arrays(arrays))
    # Map each prediction back from its rotated view. `views` is empty if no image was rotated.
    for prediction, view in zip(predictions, views, strict=False):
        prediction.objects[:, 2:] = view.transform_boxes(prediction.objects[:, 2:])
        prediction.pose[:] = view.transform_circle(prediction.pose)
    rows = range(len(digests))
    prediction_summary = PredictionSummary.from_arrays(to_arrays(predictions), list(rows))
    summary = build_prediction_table(digests, [prediction_summary])
    poses = pd.DataFrame([prediction.pose[:3] for prediction in predictions], digests, POSE_COLUMNS)
    thumbnails = [record["thumbnail"].tobytes() for record in unpack_records(arrays, ["thumbnail"], rows)]
    measures = pd.DataFrame(measure_thumbnails(thumbnails), digests, list(MEASURE_COLUMNS))
    return build_result_table(results).join(measures, on="digest"), [summary.join(poses, on="digest")]


def _encode_upright(
    encoder: Encoder,
    pipeline: Pipeline,
    bank: ExemplarBank,
    views: list[RotatedView],
    images: Iterable[Image.Image],
) -> Iterator[Features]:
    """Yield each image's features at the rotation that best matches its exemplars. Append it to `views`."""

    def score_similarity(image: Features) -> float:
        words = bank.codebook.assign_words(bank.codebook.project(image.descriptors))
        cosines = bank.vectors @ pipeline.embed(image.vector, words, bank)
        return float(np.sort(cosines)[-pipeline.matched :].mean())

    for image in images:
        features, view = find_best_rotation(image, encoder.encode, score_similarity)
        views.append(view)
        yield features
