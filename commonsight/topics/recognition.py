"""For the grid pipeline: an image's typicality score, and the group of each of its objects."""

from dataclasses import dataclass

import numpy as np

from commonsight.base.arrays import Floats, Ints, normalize_vectors
from commonsight.topics.model import TopicModel


@dataclass(frozen=True)
class Recognition:
    """The tuned values and the rules that score an image and classify its secondary objects."""

    # Between an object's mean descriptor and a prototype. Lower gives unknown objects a category.
    min_cosine: float = 0.6
    # Added to the cosine with the image's own group. More misses second categories; less invents them.
    image_group_bonus: float = 0.05
    reward_weight: float = 0.2  # in the score. The rest goes to the cosine with the category's centre
    score_slope: float = 6  # of the logistic function. It sets the scores' range within (0, 1)

    def score_image(self, cosine: float, reward: float, background_probability: float) -> float:
        """Return a score in (0, 1) that rises with an image's mean `reward` and `cosine` with its category.

        A `background_probability` of 1 halves the score.
        """
        quality = (1 - self.reward_weight) * cosine + self.reward_weight * reward
        return float((1 - background_probability / 2) / (1 + np.exp(-self.score_slope * (quality - 0.5))))

    def classify_objects(
        self, descriptors: Floats, instance: Ints, object_count: int, image_group: int, prototypes: Floats
    ) -> Ints:
        """Return the group of the nearest of `prototypes` for each object, or -1 below `min_cosine`.

        `descriptors` has shape (patch_count, dimension_count), and `instance` is each patch's object or -1.
        """
        object_masks = instance == np.arange(object_count)[:, None]
        cosines = normalize_vectors(object_masks @ descriptors) @ prototypes.T
        cosines[:, image_group] += self.image_group_bonus
        return np.where(cosines.max(axis=1) >= self.min_cosine, cosines.argmax(axis=1), -1)


def compute_prototypes(model: TopicModel, word_centres: Floats) -> Floats:
    """Return each group's normalised mean object descriptor under P(w|z): (group_count, dimension_count).

    `word_centres` has shape (word_count, dimension_count).
    """
    word_probabilities = model.tables.probabilities[0][:, : len(model.centres)]
    return normalize_vectors(word_probabilities.T @ word_centres)
