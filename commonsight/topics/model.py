"""The topic model over patches: its sensors, their tables, and the conversion of an image to counts.

Each of the G groups of images has two topics: z = g for its object, and z = G + g for its scenery.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from commonsight.base.arrays import Floats, Ints, compute_offsets
from commonsight.topics.em import Counts, Tables, fold_in
from commonsight.topics.sensors.base import PatchObservations, Reading, Sensor


@dataclass(frozen=True)
class TopicPriors:
    """The tuned values of the Dirichlet priors on P(z|d) and on the tables."""

    # An image may use the object topics of this many nearest groups. Each adds to the cost of a step.
    candidate_count: int = 2
    # Of the softmax over cosines that splits pseudo-counts among those topics. Lower favours the nearest.
    temperature: float = 0.05
    # The total for the object topics, and equally for the scenery. More keeps P(z|d) near half for each.
    pseudo_counts: float = 50.0
    smoothing: float = 0.5  # the pseudo-count on each cell of a table. More flattens rare words' evidence
    shared_scenery: bool = False  # whether all groups have one scenery topic, as in the papers


@dataclass(frozen=True)
class FoldInResult:
    """The result of folding one image into a fitted model."""

    object_weights: dict[int, float]  # P(z|d) of the object topic of each candidate group
    scenery_weight: float  # P(z|d) of the scenery topic
    posterior: Floats  # (patch_count,): P(object|d,w,r)
    pose: Floats | None  # as in `Reading`
    votes: float  # as in `Reading`

    @property
    def group(self) -> int:
        """The group whose object topic has the highest P(z|d)."""
        return max(self.object_weights, key=self.object_weights.__getitem__)


@dataclass(frozen=True)
class TopicModel:
    """Sensors, their probability tables, and the groups of images that the topics belong to."""

    sensors: tuple[Sensor, ...]
    priors: TopicPriors
    tables: Tables
    centres: Floats  # (group_count, dimension_count): the normalised mean image vectors
    # (group_count,): a member's minimum cosine with its centre or, with keypoints, its minimum score
    thresholds: Floats
    category_numbers: Ints  # (group_count,): the category number, or -1 for clutter
    # With keypoints and the reward, an image's `vector @ direction` is added to the log-odds of P(object|d).
    direction: Floats = field(default_factory=lambda: np.zeros(0))

    @property
    def has_latent_sensors(self) -> bool:
        """Whether any sensor's readings depend on the tables."""
        return self.sensors[-1].latent

    def get_table(self, sensor_name: str) -> Floats | None:
        """Return the named sensor's table, of shape (bin_count, topic_count), or None if it is absent."""
        for sensor, table in zip(self.sensors, self.tables.probabilities, strict=True):
            if sensor.name == sensor_name:
                return table
        return None

    def create_initial_counts(
        self, image: PatchObservations, estimate_posterior: Callable[[PatchObservations, Counts], Floats]
    ) -> tuple[Counts, Floats]:
        """Return the counts of `image` and initial posteriors for EM, of shape (patch_count, slot_count).

        `estimate_posterior` returns each patch's P(object) from the readings of the non-latent sensors. That
        probability goes to the object topic of the nearest group, and the remainder to the scenery topic.
        """
        reading = self._read_non_latent_sensors(image)
        object_posterior = estimate_posterior(image, reading.counts)
        for sensor in self.sensors:
            if sensor.latent:
                reading = sensor.observe(image, reading, object_posterior)
        posteriors = np.zeros((len(object_posterior), reading.counts.topics.shape[1]))
        posteriors[:, 0] = object_posterior
        posteriors[:, -1] = 1 - object_posterior
        return reading.counts, posteriors

    def read_sensors(self, image: PatchObservations, training: bool = False) -> Reading:
        """Return all sensors' readings of `image`. The latent sensors use the current tables."""
        reading = self._read_non_latent_sensors(image)
        for sensor in self.sensors:
            if sensor.latent:
                reading = sensor.update(image, reading, self, training)
        return reading

    def fold_in(self, images: Sequence[PatchObservations]) -> list[FoldInResult]:
        """Run EM on each of `images` with the tables fixed, and return one result per image."""
        readings = [self.read_sensors(image) for image in images]
        counts = Counts.join([reading.counts for reading in readings])
        topic_weights, posteriors = fold_in(counts, self.tables)
        object_posteriors = np.split(1 - posteriors[:, -1], counts.offsets[1:-1])
        results = []
        for reading, topics, weights, posterior in zip(
            readings, counts.topics, topic_weights, object_posteriors, strict=True
        ):
            object_weights = dict(zip(topics[:-1].tolist(), weights[:-1].tolist(), strict=True))
            results.append(FoldInResult(object_weights, weights[-1], posterior, reading.pose, reading.votes))
        return results

    def concatenate(self, other: Self) -> Self:
        """Return a model with this model's groups followed by those of `other`.

        Each group keeps its own table columns, except that shared sensors use this model's for all groups.
        """
        group_count = len(self.centres) + len(other.centres)
        probabilities = []
        for sensor, table, other_table in zip(
            self.sensors, self.tables.probabilities, other.tables.probabilities, strict=True
        ):
            if sensor.shared:
                probabilities.append(table[:, [0, -1]].repeat(group_count, axis=1))
            else:
                objects, scenery = np.hsplit(table, 2)
                other_objects, other_scenery = np.hsplit(other_table, 2)
                probabilities.append(np.hstack([objects, other_objects, scenery, other_scenery]))
        tables = create_uniform_tables(self.sensors, self.priors, len(probabilities[0]), group_count)
        return replace(
            self,
            tables=replace(tables, probabilities=tuple(probabilities)),
            centres=np.vstack([self.centres, other.centres]),
            thresholds=np.concatenate([self.thresholds, other.thresholds]),
            category_numbers=np.concatenate([self.category_numbers, other.category_numbers]),
        )

    def _read_non_latent_sensors(self, image: PatchObservations) -> Reading:
        """Return the candidate topics of `image`, their prior, and the non-latent sensors' readings."""
        cosines = self.centres @ image.vector
        nearest_groups = np.argsort(-cosines, kind="stable")[: self.priors.candidate_count]
        weights = np.exp((cosines[nearest_groups] - cosines[nearest_groups[0]]) / self.priors.temperature)
        prior = np.append(weights / weights.sum(), 1) * self.priors.pseudo_counts
        scenery_topic = len(self.centres) + nearest_groups[0]
        topics = np.append(nearest_groups, scenery_topic)
        bin_dtype = np.uint16 if self.tables.row_offsets[-1] < 2**16 else np.uint32
        empty_counts = Counts(
            offsets=compute_offsets([len(image.words)]),
            readings=np.empty((len(image.words), 0), bin_dtype),
            topics=topics[None].astype(np.int32),
            prior=prior[None].astype(np.float32),
        )
        reading = Reading(empty_counts)
        for sensor in self.sensors:
            if not sensor.latent:
                reading = sensor.observe(image, reading, None)
        return reading


def create_uniform_tables(
    sensors: Sequence[Sensor], priors: TopicPriors, word_count: int, group_count: int
) -> Tables:
    """Return a uniform table of shape (bin_count, 2 * group_count) for each sensor, with its topic ties."""
    topics = np.arange(2 * group_count)
    shared_ties = topics // group_count
    per_group_ties = np.minimum(topics, group_count) if priors.shared_scenery else topics
    bin_counts = [sensor.bins(word_count) for sensor in sensors]
    return Tables(
        tuple(np.full((bin_count, len(topics)), 1 / bin_count) for bin_count in bin_counts),
        tuple(shared_ties if sensor.shared else per_group_ties for sensor in sensors),
        tuple(sensor.weight for sensor in sensors),
        priors.smoothing,
    )
