"""Initial topics and detection thresholds for keypoints.

A keypoint's appearance is too weak to separate objects from clutter, so an object is defined as what other
images match. An image's match score is its mean number of matches with its exemplars, divided by the number
expected by chance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from commonsight.base.arrays import Bools, Floats, Ints, compute_offsets, fit_kmeans
from commonsight.topics import em

# An image is assumed to contain an object above this match score. A lower value accepts more clutter, and a
# higher one misses weakly textured objects.
MIN_OBJECT_MATCH_SCORE = 1.35


class _PlsaFit(NamedTuple):
    """The result of EM from one random initialisation."""

    log_posterior: float
    smoothed_counts: Floats  # (word_count, topic_count): the expected counts plus the pseudo-count
    topic_weights: Floats  # (image_count, topic_count): P(z|d)


@dataclass(frozen=True)
class Plsa:
    """Plain pLSA from random initialisations, which initialises the reward paper's baselines A1 to A3."""

    max_object_topics: int = 8  # the scenery topic is additional. A step's cost grows with the topics
    restart_count: int = 3  # more avoid more local optima, at a proportional cost
    steps: int = 60  # of EM, for each restart
    smoothing: float = 0.5  # the pseudo-count on each cell of P(w|z)

    def estimate_object_probabilities(
        self, image_words: Sequence[Ints], word_count: int, object_count: int, match_scores: Floats, seed: int
    ) -> Floats:
        """Return P(object|w), of shape (word_count,), from the restart with the highest log posterior.

        `image_words` holds each image's words. pLSA fits `object_count` object topics and a scenery topic,
        which is identified as the topic whose images have the lowest `match_scores`.
        """
        rng = np.random.default_rng(seed)
        topic_count = min(object_count, self.max_object_topics) + 1
        counts = em.Counts(
            compute_offsets([len(words) for words in image_words]),
            np.concatenate(image_words)[:, None],
            np.tile(np.arange(topic_count, dtype=np.int32), (len(image_words), 1)),
            np.ones((len(image_words), topic_count), np.float32),
        )
        initial_tables = [
            rng.dirichlet(np.ones(word_count), topic_count).T for _ in range(self.restart_count)
        ]
        fits = [self._fit_table(counts, initial_table) for initial_table in initial_tables]
        _, smoothed_counts, topic_weights = max(fits, key=lambda fit: fit.log_posterior)
        scenery_topic = (np.log1p(match_scores) @ topic_weights / topic_weights.sum(axis=0)).argmin()
        return np.asarray(1 - smoothed_counts[:, scenery_topic] / smoothed_counts.sum(axis=1), np.float32)

    def _fit_table(self, counts: em.Counts, initial_table: Floats) -> _PlsaFit:
        """Run EM from P(w|z) = `initial_table`, of shape (word_count, topic_count)."""
        expected_counts = initial_table
        topic_weights = counts.create_uniform_topic_weights()

        def run_e_step(tables: em.Tables, _: int) -> Floats:
            nonlocal expected_counts, topic_weights
            expected_counts, topic_weights = em.compute_e_step(counts, topic_weights, tables)
            return expected_counts

        untied_labels = np.arange(initial_table.shape[1])
        tables = em.Tables((initial_table,), (untied_labels,), (1.0,), self.smoothing)
        tables = em.fit_em(run_e_step, em.compute_m_step, tables, self.steps)
        log_posterior = em.compute_log_posterior(counts, topic_weights, tables)
        return _PlsaFit(log_posterior, expected_counts + self.smoothing, topic_weights)


@dataclass(frozen=True)
class Detection:
    """The tuned values and the rules that decide which images contain an object."""

    min_object_match_score: float = MIN_OBJECT_MATCH_SCORE
    # A group is a category if the upper quartile of its match scores reaches this. Lower admits clutter.
    min_category_match_score: float = 2.0
    # The lower mode of the log match scores is attributed to chance if its interquartile range is below this.
    max_chance_iqr: float = 0.25
    # In choosing a threshold, a gap of 1 in the log-odds offsets this fraction of misclassified images.
    gap_weight: float = 0.05
    # A template fits its training objects better than new ones, so its threshold's odds are scaled by this.
    pose_discount: float = 0.8
    max_pose_miss_rate: float = 0.05  # the fraction of training objects that may fall below that threshold
    ridge: float = 4.0  # the L2 penalty in `fit_direction`. Less overfits the sample
    direction_scale: float = 8.0  # the difference in log-odds between typical object and clutter vectors

    def fit_direction(self, vectors: Floats, has_object: Bools) -> Floats:
        """Return the (dimension_count,) weights of a ridge regression of `has_object` on `vectors`.

        `vectors` has shape (image_count, dimension_count). The weights are scaled to give log-odds.
        """
        vectors = vectors.astype(np.float64)
        gram = vectors.T @ vectors + self.ridge * np.eye(vectors.shape[1])
        coefficients = np.linalg.solve(gram, vectors.T @ (has_object - has_object.mean()))
        return np.asarray(self.direction_scale * coefficients)

    def choose_threshold(self, scores: Floats, match_scores: Floats, has_pose: bool = False) -> float:
        """Return the threshold on the model's `scores` that best agrees with the images' `match_scores`.

        Both have shape (image_count,), and `scores` are in [0, 1). `has_pose` is true for TSI and RTSI.
        """
        has_object = match_scores > self._choose_match_threshold(match_scores)
        odds = scores / (1 - scores)
        if has_pose and has_object.any() and not has_object.all():
            middle_odds = np.sqrt(np.median(odds[has_object]) * np.median(odds[~has_object]))
            threshold_odds = self.pose_discount * middle_odds
            max_threshold = np.quantile(scores[has_object], self.max_pose_miss_rate)
            return float(min(threshold_odds / (1 + threshold_odds), max_threshold))
        order = np.argsort(scores, kind="stable")
        # The error rate of a threshold just below each sorted score, up to a constant.
        error_rates = np.cumsum(np.append(0, np.where(has_object[order], 1, -1)))[:-1] / len(scores)
        gaps = np.nan_to_num(np.diff(np.log(odds[order]), prepend=np.nan))
        rejected_count = int((error_rates - self.gap_weight * gaps).argmin())
        bounds = np.concatenate([[0], scores[order], scores[order[-1:]]])
        return float(bounds[rejected_count : rejected_count + 2].mean())

    def _choose_match_threshold(self, match_scores: Floats) -> float:
        """Return the match score above which an image contains an object.

        If the lower mode of `match_scores` is narrow, it is used as this collection's chance level.
        """
        log_scores = np.log(match_scores + 1e-3).clip(-0.5)
        boundary = find_mode_boundary(log_scores)
        lower_mode = np.append(log_scores[log_scores < boundary], log_scores.min())
        lower_quartile, median, upper_quartile = np.quantile(lower_mode, [0.25, 0.5, 0.75])
        is_narrow = upper_quartile - lower_quartile < self.max_chance_iqr
        if is_narrow and median < np.log(self.min_category_match_score):
            return float(min(np.exp(boundary), self.min_object_match_score * np.exp(median)))
        return self.min_object_match_score


def adjust_probability(probability: float, vector: Floats, direction: Floats) -> float:
    """Return `probability`, P(object|d), with `vector @ direction` added to its log-odds.

    An empty `direction` adds nothing.
    """
    odds_ratio = np.exp(vector @ direction) if len(direction) else 1.0
    return float(probability * odds_ratio / (probability * odds_ratio + 1 - probability))


def find_mode_boundary(values: Floats) -> float:
    """Return the midpoint of the two k-means centres of `values`, initialised by a split at the mean."""
    initial_centres = values.mean() + np.array([-1e-6, 1e-6])
    return float(fit_kmeans(values.astype(float), initial_centres).mean())
