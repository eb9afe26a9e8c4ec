"""The `Sensor` interface, with its input and output types."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

from commonsight.base.arrays import Floats, Ints
from commonsight.topics.em import Counts, Tables


@dataclass(frozen=True)
class PatchObservations:
    """The topic model's input for one image."""

    vector: Floats  # (dimension_count,): the whole image's vector, for comparison with the groups' centres
    words: Ints  # (patch_count,)
    positions: Floats  # (patch_count, 2)
    headings: Floats  # (patch_count,): each patch's anticlockwise orientation, in revolutions
    values: Mapping[str, Floats]  # "attention", "discriminant" and "reward", each of shape (patch_count,)
    match_score: float  # how well the image matches its exemplars


@dataclass(frozen=True)
class Reading:
    """One image's counts, and its most likely pose if the model has poses."""

    counts: Counts
    pose: Floats | None = None
    votes: float = 0.0  # the log-likelihood ratio of an object at `pose` against no object

    def with_sensor(self, bins: Ints) -> Self:
        """Return a copy with `bins`, of shape (patch_count,), as a further sensor's readings."""
        return replace(self, counts=self.counts.with_sensor(bins))


class FittedModel(Protocol):
    """The part of `TopicModel` that a latent sensor may use."""

    @property
    def tables(self) -> Tables:
        """P(w|z) and each P(r|z)."""

    def get_table(self, sensor_name: str) -> Floats | None:
        """Return the named sensor's table, of shape (bin_count, topic_count), or None if it is absent."""


@dataclass(frozen=True)
class Sensor(ABC):
    """A source of one discrete reading r per patch. EM learns its table P(r|z)."""

    name: ClassVar[str]  # is stored with the model
    # Whether all object topics share one column of P(r|z), and all scenery topics another.
    shared: ClassVar[bool] = False
    # Whether the reading depends on the model's tables. Such sensors come last, and override `update`.
    latent: ClassVar[bool] = False

    # The exponent of P(r|z). A value below 1 tempers readings that are far from independent.
    weight: float = 1.0

    @abstractmethod
    def bins(self, word_count: int) -> int:
        """Return the number of possible readings, for a codebook of `word_count` words."""

    @abstractmethod
    def observe(self, image: PatchObservations, reading: Reading, object_posterior: Floats | None) -> Reading:
        """Return `reading`, which holds the preceding sensors' bins for `image`, with this sensor's added.

        For a latent sensor, `object_posterior` is an initial P(object) for each patch. Otherwise it is None.
        """

    def update(
        self, image: PatchObservations, reading: Reading, model: FittedModel, training: bool
    ) -> Reading:
        """Return `reading` with this latent sensor's bins added, under the current tables of `model`."""
        return self.observe(image, reading, None)
