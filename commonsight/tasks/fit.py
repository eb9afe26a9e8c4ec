"""The stage "Fitting topics": EM, as map-reduce over counts that stay on the workers."""

import functools
import operator
from dataclasses import replace

import numpy as np

from commonsight.base.arrays import Floats
from commonsight.catalog.shard_selection import ShardSelection, compute_table_order, group_by_shard
from commonsight.clustering.numbering import assign_category_numbers
from commonsight.pipelines.base import Pipeline
from commonsight.planning.context import RunContext
from commonsight.planning.results import ModelState
from commonsight.storage.models import read_bank, read_topics, write_topics
from commonsight.storage.store import Store
from commonsight.tasks.sample import TrainingSample, read_observations
from commonsight.topics import em
from commonsight.topics.model import TopicModel
from commonsight.topics.sensors.base import PatchObservations

_WorkerImages = list[PatchObservations]  # the data that one worker holds
_WorkerState = tuple[em.Counts, Floats]  # those images' counts, and their P(z|d)


def fit_topics(context: RunContext, sample: TrainingSample, state: ModelState) -> ModelState:
    """Fit the topic model to `sample` and store it. Return `state` with the keys of its blocks."""
    executor = context.executor
    pipeline = context.pipeline
    store = sample.store
    selections = group_by_shard(sample.images)
    model = executor.call(_initialise_model, pipeline, sample, state.next_category)
    resident = executor.load_resident(_load_images, selections, store, pipeline, sample.bank_key)

    def compute_e_step(tables: em.Tables, step: int) -> Floats:
        if model.has_latent_sensors and step % pipeline.latent_update_interval == 0:
            resident.step(_update_latent_readings, replace(model, tables=tables))
        return _sum_statistics(resident.step(_compute_expected_counts, tables))

    initial_statistics = _sum_statistics(resident.step(_initialise_counts, pipeline, model))
    initial_tables = em.compute_m_step(initial_statistics, model.tables)
    fitted_tables = em.fit_em(compute_e_step, em.compute_m_step, initial_tables, pipeline.steps)
    model = replace(model, tables=fitted_tables)
    scores = np.concatenate(resident.step(_score_images, pipeline, model))
    if len(scores):
        model = executor.call(pipeline.calibrate, sample, model, scores[compute_table_order(selections)])
    if sample.base:
        model = read_topics(store, sample.base.topics, pipeline).concatenate(model)
    executor.call(write_topics, store, sample.get_key("topics"), model)

    next_category = max(state.next_category, int(model.category_numbers.max()) + 1)
    return replace(
        state,
        bank=sample.bank_key,
        topics=sample.get_key("topics"),
        embedding_mean=sample.embedding_mean,
        training_population=state.training_population if sample.base else sample.population,
        next_category=next_category,
    )


def _initialise_model(pipeline: Pipeline, sample: TrainingSample, next_category: int) -> TopicModel:
    model = pipeline.create_initial_model(sample)
    groups = sample.clusters.groups
    histories = sample.images["history"].to_numpy()
    is_member = groups >= 0
    category_numbers = assign_category_numbers(
        groups[is_member], model.category_numbers >= 0, histories[is_member], next_category
    )
    return replace(model, category_numbers=category_numbers)


def _sum_statistics(worker_statistics: list[Floats]) -> Floats:
    return functools.reduce(operator.add, worker_statistics)


def _load_images(
    selections: list[ShardSelection], store: Store, pipeline: Pipeline, bank_key: str
) -> _WorkerImages:
    bank = read_bank(store, bank_key)
    images = []
    for selection in selections:
        features = selection.read_features(store)
        observations = read_observations(store, selection, bank_key)
        pairs = zip(features, observations, strict=True)
        images += [pipeline.build_patch_observations(*pair, bank) for pair in pairs]
    return images


def _initialise_counts(
    images: _WorkerImages, _: None, pipeline: Pipeline, model: TopicModel
) -> tuple[_WorkerState, Floats]:
    estimates = [model.create_initial_counts(image, pipeline.estimate_initial_posterior) for image in images]
    image_counts, posteriors = zip(*estimates, strict=True)
    counts = em.Counts.join(image_counts)
    topic_weights = counts.create_uniform_topic_weights()
    statistics = em.accumulate_counts(counts, np.concatenate(posteriors), model.tables)
    return (counts, topic_weights), statistics


def _update_latent_readings(
    images: _WorkerImages, _: _WorkerState, model: TopicModel
) -> tuple[_WorkerState, None]:
    counts = em.Counts.join([model.read_sensors(image, training=True).counts for image in images])
    topic_weights = em.fold_in(counts, model.tables)[0]
    return (counts, topic_weights), None


def _compute_expected_counts(
    _: _WorkerImages, state: _WorkerState, tables: em.Tables
) -> tuple[_WorkerState, Floats]:
    counts, topic_weights = state
    statistics, topic_weights = em.compute_e_step(counts, topic_weights, tables)
    return (counts, topic_weights), statistics


def _score_images(
    images: _WorkerImages, state: _WorkerState, pipeline: Pipeline, model: TopicModel
) -> tuple[_WorkerState, list[float]]:
    return state, pipeline.compute_training_scores(images, model)
