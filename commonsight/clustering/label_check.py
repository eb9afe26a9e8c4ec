"""Detection of wrong labels, by predicting each image's label from the other labelled images."""

from typing import NamedTuple

import numpy as np

from commonsight.base.arrays import Bools, Floats, Ints, normalize_vectors
from commonsight.clustering.graph import Neighbours, split_row_blocks

NEIGHBOUR_COUNT = 10  # that vote on a label. More are less noisy, but outvote rare labels
RIDGE = 1.0  # the regression's L2 penalty. Less fits the wrong labels too
# A label is contradicted if it scores below MAX_CONTRADICTED_SCORE and another label scores more than
# MIN_SCORE_MARGIN higher. Looser values find more wrong labels, and report more correct ones.
MAX_CONTRADICTED_SCORE = 0.1
MIN_SCORE_MARGIN = 0.2
MIN_IMAGES_PER_LABEL = 4  # a label with fewer images cannot be scored reliably, and is never contradicted


class LabelScores(NamedTuple):
    """The result of `LabelCheck`. Each array has shape (image_count,)."""

    label_score: Floats  # the highest score of any label that the image has
    other_label_score: Floats  # the highest score of any label that it does not have
    other_label: Ints  # the index of that other label
    neighbour_cosine: Floats  # the image's weighted mean cosine with its nearest neighbours

    @property
    def is_contradicted(self) -> Bools:
        """A mask of the images whose labels are probably wrong."""
        return (self.label_score < MAX_CONTRADICTED_SCORE) & (
            self.other_label_score - self.label_score > MIN_SCORE_MARGIN
        )


class LabelCheck:
    """Scores labels by the mean of a nearest-neighbour vote and a ridge regression, both leave-one-out.

    The vote alone flags images near a class boundary, and the regression alone misses rare labels.
    """

    def __init__(self, vectors: Floats, labels: Bools, families: Ints) -> None:
        """Fit to the references' unit `vectors`, multi-hot `labels` and near-duplicate `families`.

        `labels` has shape (reference_count, label_count).
        """
        self._vectors = vectors
        self._labels = labels
        self._families = families
        self._mean_vector = vectors.mean(axis=0)
        self._has_enough_images = labels.sum(axis=0) >= MIN_IMAGES_PER_LABEL
        design = self._build_design_matrix(vectors)
        gram = design.T @ design + RIDGE * np.eye(design.shape[1])
        self._inverse_gram = np.linalg.inv(gram).astype(np.float32)
        self._coefficients = self._inverse_gram @ (design.T @ labels.astype(np.float32))

    def __call__(
        self, vectors: Floats, labels: Bools, families: Ints, reference_indices: Ints
    ) -> LabelScores:
        """Return the label scores of some images. References in an image's own family do not vote.

        `reference_indices` is each image's index among the references, or -1. The rest is as in `__init__`.
        """
        slices = (slice(rows.start, rows.stop) for rows in split_row_blocks(len(vectors)))
        block_scores = [
            self._score_block(vectors[rows], labels[rows], families[rows], reference_indices[rows])
            for rows in slices
        ]
        return LabelScores(*map(np.concatenate, zip(*block_scores, strict=True)))

    def _score_block(
        self, vectors: Floats, labels: Bools, families: Ints, reference_indices: Ints
    ) -> LabelScores:
        cosines = np.where(families[:, None] == self._families, -1, vectors @ self._vectors.T)
        neighbours = Neighbours.from_cosines(cosines, NEIGHBOUR_COUNT)
        weights = neighbours.weights / neighbours.weights.sum(axis=1, keepdims=True)
        votes = np.einsum("ik,ikl->il", weights, self._labels[neighbours.nearest])

        # The closed form of the leave-one-out prediction, for images that are references.
        design = self._build_design_matrix(vectors)
        leverage = (np.vecdot(design @ self._inverse_gram, design) * (reference_indices >= 0))[:, None]
        regression = (design @ self._coefficients - leverage * self._labels[reference_indices]) / (
            1 - leverage
        )

        scores = (votes + regression) / 2
        label_scores = np.where(labels, np.where(self._has_enough_images, scores, 1), -1)
        other_scores = np.where(labels, -1, scores)
        return LabelScores(
            label_scores.max(axis=1),
            other_scores.max(axis=1),
            other_scores.argmax(axis=1),
            neighbours.average(neighbours.cosines),
        )

    def _build_design_matrix(self, vectors: Floats) -> Floats:
        """Return `vectors` centred and normalised, with a column of ones for the intercept."""
        centred_vectors = normalize_vectors(vectors - self._mean_vector)
        return np.column_stack([centred_vectors, np.ones(len(vectors), np.float32)])
