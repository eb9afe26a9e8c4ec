"""The stages "Choosing exemplars" and "Matching": match each sampled image with its nearest exemplars."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from commonsight.catalog.shard_selection import ShardSelection, group_by_shard
from commonsight.execution.executor import sort_longest_first
from commonsight.pipelines.base import Pipeline
from commonsight.pipelines.observations import Observations
from commonsight.planning.context import RunContext
from commonsight.storage.blocks import read_block_if_valid, write_block
from commonsight.storage.models import read_bank, write_bank
from commonsight.storage.records import from_arrays, to_arrays
from commonsight.storage.store import Store
from commonsight.tasks.sample import TrainingSample, compute_observations_key
from commonsight.vision.features import Features
from commonsight.vision.matching.exemplars import ExemplarBank


def choose_exemplars(context: RunContext, sample: TrainingSample) -> str:
    """Write the exemplar bank, and return its key."""
    return context.executor.call(_write_bank, context.pipeline, sample)


def match_sample(context: RunContext, sample: TrainingSample, bank_key: str) -> TrainingSample:
    """Store each image's observations under the bank `bank_key`. Return `sample` with its `match_score`."""
    scores = np.zeros(len(sample.images))
    selections = sort_longest_first(group_by_shard(sample.images))
    shared_arguments = sample.store, context.pipeline, bank_key, context.settings.runtime.device
    results = context.executor.map_jobs("Matching", _match_selection, selections, *shared_arguments)
    for selection, selection_scores in results:
        scores[selection.table_indices] = selection_scores
    return replace(sample, images=sample.images.assign(match_score=scores), bank_key=bank_key)


def observe_images(
    pipeline: Pipeline, images: Sequence[Features], digests: Sequence[str], bank: ExemplarBank, device: str
) -> list[Observations]:
    """Return the observations of `images`, rounded so that they equal those read back from the store."""
    if not images:
        return []
    observations = pipeline.compute_observations(images, digests, bank, device)
    return from_arrays(Observations, to_arrays(observations))


def _write_bank(pipeline: Pipeline, sample: TrainingSample) -> str:
    base = read_bank(sample.store, sample.base.bank) if sample.base else None
    key = sample.get_key("bank")
    write_bank(sample.store, key, pipeline.build_bank(sample, base))
    return key


def _match_selection(
    selection: ShardSelection, store: Store, pipeline: Pipeline, bank_key: str, device: str
) -> list[float]:
    key = compute_observations_key(selection, bank_key)
    images = selection.read_features(store)
    bank = read_bank(store, bank_key)
    block = read_block_if_valid(store, key)
    if block:
        observations = from_arrays(Observations, block.arrays)
    else:
        observations = observe_images(pipeline, images, selection.digests, bank, device)
        write_block(store, key, to_arrays(observations))
    return [pipeline.compute_match_score(*pair, bank) for pair in zip(images, observations, strict=True)]
