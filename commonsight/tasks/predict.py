"""The stage "Localising": fold each shard's images into the model, and store the predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import pandas as pd

from commonsight.base.arrays import Floats
from commonsight.base.tables import is_in
from commonsight.catalog.shard_selection import ShardSelection, group_by_shard
from commonsight.catalog.unique_images import UniqueImages
from commonsight.catalog.vector_space import VectorSpace
from commonsight.pipelines.base import Pipeline
from commonsight.pipelines.observations import Observations, Prediction
from commonsight.planning.context import RunContext
from commonsight.planning.results import Baseline, LearningResult
from commonsight.storage.blocks import compute_block_key, read_block_if_valid, write_block
from commonsight.storage.manifest import ModelKeys
from commonsight.storage.models import read_model
from commonsight.storage.records import read_records, to_arrays
from commonsight.storage.store import Store
from commonsight.tasks.match import observe_images
from commonsight.tasks.sample import TrainingSample, read_observations
from commonsight.vision.features import Features


@dataclass(frozen=True)
class Predictor:
    """The keys and settings of a stored model, in a form that can be sent to the workers."""

    store: Store
    pipeline: Pipeline
    model: ModelKeys | None
    device: str
    space: VectorSpace

    @classmethod
    def from_run(cls, context: RunContext, learning: LearningResult) -> Self:
        """Return the predictor of the model that this run learned or kept."""
        device = context.settings.runtime.device
        return cls(context.store, context.pipeline, learning.model.keys, device, learning.space)

    def __call__(
        self,
        images: Sequence[Features],
        digests: Sequence[str],
        vectors: Floats,
        observations: Mapping[int, Observations] | None = None,
    ) -> list[Prediction]:
        """Return the prediction for each of `images`. `observations` has any existing ones, by index."""
        if not (self.model and images):
            return [Prediction.create_off_topic(image) for image in images]
        learned_model = read_model(self.store, self.model, self.pipeline)
        observed = dict(observations or {})
        unobserved = [index for index in range(len(images)) if index not in observed]
        new_observations = observe_images(
            self.pipeline,
            [images[index] for index in unobserved],
            [digests[index] for index in unobserved],
            learned_model.bank,
            self.device,
        )
        observed.update(zip(unobserved, new_observations, strict=True))
        all_observations = [observed[index] for index in range(len(images))]
        localised = self.pipeline.localise(images, all_observations, learned_model)
        return self.pipeline.classify(images, digests, vectors, localised, learned_model)

    def reclassify(
        self,
        images: Sequence[Features],
        digests: Sequence[str],
        vectors: Floats,
        predictions: Sequence[Prediction],
    ) -> list[Prediction]:
        """Return `predictions` with their categories under the current cut. Masks and boxes are kept."""
        assert self.model
        learned_model = read_model(self.store, self.model, self.pipeline)
        return self.pipeline.classify(images, digests, vectors, predictions, learned_model)


@dataclass(frozen=True)
class _PredictionJob:
    """One shard to predict. Existing predictions are kept, except for those of `sampled` images."""

    selection: ShardSelection
    sampled: ShardSelection | None  # its images in the training sample, which already have observations
    previous_key: str  # of its existing predictions, or ""
    recut: bool  # whether its existing predictions must be reclassified

    def __len__(self) -> int:
        if self.previous_key and not self.recut:
            return len(self.sampled or ())
        return len(self.selection)


def predict_shards(
    context: RunContext,
    baseline: Baseline,
    unique_images: UniqueImages,
    learning: LearningResult,
    sample: TrainingSample | None,
) -> dict[str, str]:
    """Return the key of each shard's predictions. Those of `baseline` are kept, except in a refit."""
    predictor = Predictor.from_run(context, learning)
    recut = learning.is_recut
    sampled = {selection.shard: selection for selection in group_by_shard(sample.images)} if sample else {}
    previous_keys = {} if learning.is_refit else baseline.predictions
    keys = {shard: previous_keys.get(shard, "") for shard in unique_images.shards}
    pending_keys = {shard: key for shard, key in keys.items() if recut or not key or shard in sampled}
    if pending_keys:
        images = unique_images.table[["digest", "shard", "row", "scene"]]
        jobs = images.map(_create_jobs, pending_keys, sampled, recut)
        keys.update(jobs.run_jobs("Localising", _predict_shard, predictor))
    return keys


def _create_jobs(
    images: pd.DataFrame, pending_keys: dict[str, str], sampled: dict[str, ShardSelection], recut: bool
) -> list[_PredictionJob]:
    is_pending = is_in(images["shard"], pd.Series(list(pending_keys), dtype="str"))
    selections = group_by_shard(images[is_pending])
    return [
        _PredictionJob(selection, sampled.get(selection.shard), pending_keys[selection.shard], recut)
        for selection in selections
    ]


def _predict_shard(job: _PredictionJob, predictor: Predictor) -> tuple[str, str]:
    """Write the predictions of the job's shard. Return the shard's key and the predictions' key."""
    store = predictor.store
    model = predictor.model
    shard = job.selection.shard
    key = compute_block_key("findings", shard, model, job.previous_key)
    if read_block_if_valid(store, key):
        return shard, key
    vectors = predictor.space.read_shard_vectors(store, job.selection)
    digests = dict(zip(job.selection.rows, job.selection.digests, strict=True))
    previous = read_records(store, job.previous_key, Prediction) if job.previous_key else []
    all_rows = range(len(vectors))
    observed = {}
    if job.sampled and model:
        stored_observations = read_observations(store, job.sampled, model.bank)
        observed = dict(zip(job.sampled.rows, stored_observations, strict=True))

    rows_to_predict = [row for row in all_rows if row in observed or not previous]
    rows_to_read = all_rows if job.recut else rows_to_predict
    images = dict(zip(rows_to_read, read_records(store, shard, Features, rows_to_read), strict=True))
    if previous and job.recut:
        all_digests = [digests.get(row, "") for row in all_rows]
        previous = predictor.reclassify(list(images.values()), all_digests, vectors, previous)

    observations = {index: observed[row] for index, row in enumerate(rows_to_predict) if row in observed}
    new_predictions = predictor(
        [images[row] for row in rows_to_predict],
        [digests.get(row, "") for row in rows_to_predict],
        vectors[rows_to_predict],
        observations,
    )
    predictions = dict(enumerate(previous))
    predictions.update(zip(rows_to_predict, new_predictions, strict=True))
    write_block(store, key, to_arrays([predictions[row] for row in all_rows]))
    return shard, key
