"""A pipeline's per-image outputs. `storage.schema.VARIABLES` gives each field's stored shape and dtype."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from commonsight.base.arrays import Array, Floats, Ints
from commonsight.base.stored_keys import StoredKey
from commonsight.vision.features import Features
from commonsight.vision.localise.objects import Objects

NO_POSE = np.full(4, np.nan, np.float32)


@dataclass(frozen=True)
class Observations:
    """An image's visual words, and the results of matching it with its exemplars."""

    words: Annotated[Ints, StoredKey("words")]  # (patch_count,)
    reward: Annotated[Floats, StoredKey("reward")]  # (patch_count,)
    similarity: Annotated[Floats, StoredKey("likeness")]  # (patch_count,): mean similarity to the matches
    partners: Annotated[Array, StoredKey("partners")]  # (partner_count, 16): the best exemplars' digests
    pairs: Annotated[Floats, StoredKey("pairs")]  # (partner_count, pair_count, 4): padded with NaN

    @property
    def matches(self) -> list[tuple[str, Floats]]:
        """The digest of each best-matching exemplar, with matched positions as rows of x, y, x′, y′."""
        return [
            (partner.tobytes().hex(), pairs[~np.isnan(pairs[:, 0])])
            for partner, pairs in zip(self.partners, self.pairs, strict=True)
        ]


@dataclass(frozen=True)
class Prediction(Observations):
    """An image's observations and the model's output for it. Lengths are fractions of its longer side."""

    posterior: Annotated[Floats, StoredKey("posterior")]  # (patch_count,): P(object|d,w,r)
    instance: Annotated[Ints, StoredKey("instance")]  # (patch_count,): an index into `objects`, or -1
    # (object_count, 6): category, score, x0, y0, x1, y1. The main object is first.
    objects: Annotated[Floats, StoredKey("objects")]
    # (4,): category or -1, nearest category, score, leaf or -1
    classification: Annotated[Floats, StoredKey("verdict")]
    pose: Annotated[Floats, StoredKey("pose")]  # (4,): x, y, radius and angle in degrees, or NO_POSE

    @classmethod
    def from_objects(
        cls, observations: Observations, posterior: Floats, objects: Objects, pose: Floats = NO_POSE
    ) -> Prediction:
        """Return a prediction in which neither the image nor its `objects` have a category yet."""
        return cls(
            words=observations.words,
            reward=observations.reward,
            similarity=observations.similarity,
            partners=observations.partners,
            pairs=observations.pairs,
            posterior=posterior,
            instance=objects.instance,
            objects=objects.to_rows(),
            classification=np.array([-1.0, -1, 0, -1]),
            pose=pose,
        )

    @classmethod
    def create_off_topic(cls, image: Features) -> Prediction:
        """Return the prediction for `image` in a store with no model: off topic, with one full-frame box."""
        zeros = np.zeros(len(image.frames))
        observations = Observations(zeros.astype(int), zeros, zeros, np.zeros((0, 16)), np.zeros((0, 1, 4)))
        objects = Objects(np.array([[0.0, 0, 1, 1]]), np.zeros(1), np.full(len(image.frames), -1))
        return cls.from_objects(observations, zeros, objects)

    @property
    def ranked_objects(self) -> Objects:
        """The objects without their categories, with the highest-scoring one first and not the main one."""
        objects = Objects(self.objects[:, 2:], self.objects[:, 1], self.instance)
        return objects.with_main_object(int(objects.scores.argmax()))

    def with_objects(self, objects: Objects) -> Prediction:
        """Return a copy with `objects`, which have no categories yet, in place of the current ones."""
        return replace(self, instance=objects.instance, objects=objects.to_rows())

    def with_classification_from(self, previous: Prediction) -> Prediction:
        """Return a copy with the classification of `previous`, a prediction for the same image.

        The main object, and every object that had the image's category, take the category from `previous`.
        """
        category = self.classification[0]
        follows_image = (self.objects[:, 0] == category) & (category >= 0)
        follows_image[0] = True
        objects = self.objects.copy()
        objects[follows_image, 0] = previous.classification[0]
        return replace(self, objects=objects, classification=previous.classification)

    def with_classification(
        self, objects: Objects, categories: Ints, nearest_category: int, score: float, leaf: int = -1
    ) -> Prediction:
        """Return a copy with `objects` and their `categories`, of which the first is also the image's.

        `nearest_category` is a real category even if the image is off topic.
        """
        classification = np.array([categories[0], nearest_category, score, leaf])
        return replace(
            self,
            instance=objects.instance,
            objects=objects.to_rows(categories),
            classification=classification,
        )
