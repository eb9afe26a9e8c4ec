"""The sensors of TSI-pLSA and RTSI-pLSA, which read a patch relative to the object's latent pose."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from commonsight.base.arrays import Floats, Ints
from commonsight.topics import poses
from commonsight.topics.em import Counts, compute_object_posterior
from commonsight.topics.keypoint_topics import MIN_OBJECT_MATCH_SCORE
from commonsight.topics.sensors.base import FittedModel, PatchObservations, Reading, Sensor


@dataclass(frozen=True)
class Heading(Sensor):
    """P(w,φ|z): the word, jointly with the patch's orientation φ relative to the object's.

    It must follow a `TemplateCell` sensor, which estimates the pose.
    """

    name = "heading"
    latent = True

    def bins(self, word_count: int) -> int:
        """Return the number of (word, heading bin) pairs."""
        return word_count * poses.HEADING_BIN_COUNT

    def observe(self, image: PatchObservations, reading: Reading, object_posterior: Floats | None) -> Reading:
        """Return `reading` with each patch's (word, heading bin) index at `reading.pose` added."""
        assert reading.pose is not None
        _, heading_bins = poses.RADIAL_TEMPLATE.assign_cells(image.positions, image.headings, reading.pose)
        return reading.with_sensor(image.words.astype(int) * poses.HEADING_BIN_COUNT + heading_bins)


@dataclass(frozen=True)
class TemplateCell(Sensor):
    """P(w,x|z): the word, jointly with its template cell x at the best pose (the RTSI paper, section 2.3)."""

    name = "place"
    latent = True

    template: poses.Template = poses.BOX_TEMPLATE

    def bins(self, word_count: int) -> int:
        """Return the number of (word, cell) pairs."""
        return word_count * self.template.cell_count

    def observe(self, image: PatchObservations, reading: Reading, object_posterior: Floats | None) -> Reading:
        """Return `reading` with the cells added, at the upright pose fitted to `object_posterior`."""
        assert object_posterior is not None
        pose = self.template.propose_poses(image.positions, object_posterior + 1e-4)[0]
        return self._read_at_pose(image, reading.counts, pose, votes=0)

    def update(
        self, image: PatchObservations, reading: Reading, model: FittedModel, training: bool
    ) -> Reading:
        """Return `reading` with the cells added, at the pose with the most votes under any object topic.

        In `training`, poses are upright, as in the RTSI paper.
        """
        poses_and_votes = []
        for topic in reading.counts.topics[0, :-1]:
            patch_weights, log_ratios = self._compute_pose_evidence(image, reading.counts, topic, model)
            proposals = self.template.propose_poses(image.positions, patch_weights)
            poses_and_votes.append(
                self.template.find_best_pose(image.positions, image.headings, log_ratios, proposals, training)
            )
        pose, votes = max(poses_and_votes, key=lambda pose_and_votes: pose_and_votes[1])
        return self._read_at_pose(image, reading.counts, pose, votes)

    @abstractmethod
    def _compute_pose_evidence(
        self, image: PatchObservations, counts: Counts, topic: int, model: FittedModel
    ) -> tuple[Floats, Floats]:
        """Return the `weights` for `Template.propose_poses`, and the `log_ratios` for `find_best_pose`."""

    def _read_at_pose(self, image: PatchObservations, counts: Counts, pose: Floats, votes: float) -> Reading:
        cells, _ = self.template.assign_cells(image.positions, image.headings, pose)
        bins = image.words.astype(int) * self.template.cell_count + cells
        return Reading(counts.with_sensor(bins), pose, votes)

    def _compute_log_ratios(self, words: Ints, counts: Counts, topic: int, model: FittedModel) -> Floats:
        """Return log(½ + ½ P(w,φ|x,z) / P(w,φ|scenery)) for z = `topic`, and 0 for the outside cell.

        The result has shape (patch_count, cell_count, HEADING_BIN_COUNT).
        """
        cell_table = model.get_table(self.name)
        heading_table = model.get_table(Heading.name)
        assert cell_table is not None
        scenery_likelihoods = model.tables.probabilities[0][words, counts.topics[0, -1]]
        joint_probabilities = cell_table[:, topic].reshape(-1, self.template.cell_count)
        cell_likelihoods = joint_probabilities[words] / joint_probabilities.sum(axis=0)
        cell_ratios = (cell_likelihoods / scenery_likelihoods[:, None]).astype(np.float32)
        heading_ratios = np.ones((len(words), poses.HEADING_BIN_COUNT), np.float32)
        if heading_table is not None:
            heading_ratios[:] = heading_table[:, topic].reshape(-1, poses.HEADING_BIN_COUNT)[words]
            heading_ratios /= heading_ratios.mean(axis=1, keepdims=True)
        log_ratios: Floats = np.log((1 + cell_ratios[:, :, None] * heading_ratios[:, None]) / 2)
        log_ratios[:, 0] = 0
        return log_ratios


@dataclass(frozen=True)
class TemplateCellFromPosterior(TemplateCell):
    """Estimates the pose from the posterior, for models whose other sensors localise better than words.

    A patch inside the template adds `posterior_weight * (posterior - neutral_posterior)` to the votes.
    """

    posterior_weight: float = 4  # higher lets the posterior override the learned P(w,x|z)
    neutral_posterior: float = 0.3  # higher gives smaller poses

    def _compute_pose_evidence(
        self, image: PatchObservations, counts: Counts, topic: int, model: FittedModel
    ) -> tuple[Floats, Floats]:
        object_posterior = compute_object_posterior(counts, model.tables)
        log_ratios = self._compute_log_ratios(image.words, counts, topic, model)
        log_ratios[:, 1:] += self.posterior_weight * (
            object_posterior[:, None, None] - self.neutral_posterior
        )
        return object_posterior, log_ratios


@dataclass(frozen=True)
class TemplateCellFromWords(TemplateCell):
    """Proposes poses from the positions of the object topic's words, as in the RTSI paper."""

    # A patch's weight is P(object|w) to this power. Higher ignores more clutter, but uses fewer patches.
    sharpness: int = 4
    min_object_match_score: float = MIN_OBJECT_MATCH_SCORE
    # In training, the pseudo-counts of an image's (object, scenery) topics are multiplied by one of these
    # pairs, according to its match score. That keeps the topics from drifting while poses are learned.
    prior_factors_with_object: tuple[int, int] = (100, 1)
    prior_factors_without_object: tuple[int, int] = (0, 1_000)

    def observe(self, image: PatchObservations, reading: Reading, object_posterior: Floats | None) -> Reading:
        """Return `reading` with the cells added, at the upright pose fitted to the squared rewards."""
        return super().observe(image, reading, image.values["reward"] ** 2)

    def update(
        self, image: PatchObservations, reading: Reading, model: FittedModel, training: bool
    ) -> Reading:
        """Return `reading` with the cells added. In `training`, also scale its prior by the match score."""
        if training:
            has_object = image.match_score > self.min_object_match_score
            object_factor, scenery_factor = (
                self.prior_factors_with_object if has_object else self.prior_factors_without_object
            )
            prior = reading.counts.prior
            factors = np.full(prior.shape[1], object_factor, np.float32)
            factors[-1] = scenery_factor
            reading = Reading(replace(reading.counts, prior=prior * factors))
        return super().update(image, reading, model, training)

    def _compute_pose_evidence(
        self, image: PatchObservations, counts: Counts, topic: int, model: FittedModel
    ) -> tuple[Floats, Floats]:
        scenery_topic = counts.topics[0, -1]
        word_likelihoods = model.tables.probabilities[0][image.words]
        object_likelihoods, scenery_likelihoods = word_likelihoods[:, [topic, scenery_topic]].T
        patch_weights = (object_likelihoods / (object_likelihoods + scenery_likelihoods)) ** self.sharpness
        return patch_weights, self._compute_log_ratios(image.words, counts, topic, model)
