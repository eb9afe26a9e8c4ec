"""The exemplar bank: the codebook, and the exemplars against which every image is matched."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple, Self

import numpy as np

from commonsight.base.arrays import Floats
from commonsight.base.stored_keys import StoredKey
from commonsight.vision.codebook import Codebook
from commonsight.vision.matching.spectral import Matches


class Exemplar(NamedTuple):
    """A subset of one image's patches, with an estimate of which are on the object."""

    descriptors: Annotated[Floats, StoredKey("descriptors")]  # (patch_count, dimensions)
    frames: Annotated[Floats, StoredKey("frames")]  # (patch_count, 2, 3), as in `Features`
    # (patch_count,): from 0 on the background to 1 on the object
    mask: Annotated[Floats, StoredKey("posterior")]

    @property
    def positions(self) -> Floats:
        """The patch centres as x and y, with shape (patch_count, 2)."""
        return self.frames[:, :, 2]


class Rewards(NamedTuple):
    """The result of matching one image against its exemplars."""

    reward: Floats  # (patch_count,): r, the evidence from correspondences that a patch is on an object
    similarity: Floats  # (patch_count,): the quality of each patch's match, averaged over the exemplars
    matches: list[Matches]  # one per exemplar


@dataclass(frozen=True)
class ExemplarBank:
    """The exemplars, each with its image's digest and vector, and the parameters learned from them."""

    codebook: Codebook
    # On a grid, the weights of a linear object classifier. With keypoints, P(object|w) under standard pLSA.
    discriminant: Floats
    digests: list[str] = field(default_factory=list)
    vectors: Floats = field(default_factory=lambda: np.zeros(0, np.float32))  # (exemplar_count, dimensions)
    exemplars: Sequence[Exemplar] = ()
    # With keypoints only: the mean that is subtracted from each image's layout and word histogram.
    mean_appearance: Floats = field(default_factory=lambda: np.zeros(1))
    chance_match_count: float = (
        0.0  # with keypoints only: the expected number of matches between unrelated images
    )
    _projection_cache: dict[int, Exemplar] = field(default_factory=dict, init=False, repr=False)

    def get_projected_exemplar(self, index: int) -> Exemplar:
        """Return the exemplar at `index`, with its descriptors projected by the codebook.

        The projection is computed on first use, since an image needs only about ten of thousands.
        """
        if index not in self._projection_cache:
            exemplar = self.exemplars[index]
            descriptors = self.codebook.project(exemplar.descriptors)
            self._projection_cache[index] = exemplar._replace(descriptors=descriptors)
        return self._projection_cache[index]

    def select_exemplars(self, digests: Container[str]) -> Self:
        """Return a copy that has only the exemplars whose digest is in `digests`."""
        indices = [index for index, digest in enumerate(self.digests) if digest in digests]
        return replace(
            self,
            digests=[self.digests[index] for index in indices],
            vectors=self.vectors[indices],
            exemplars=[self.exemplars[index] for index in indices],
        )

    def with_exemplars(
        self, digests: Sequence[str], vectors: Sequence[Floats], exemplars: Sequence[Exemplar]
    ) -> Self:
        """Return a copy with `exemplars` appended. Existing exemplars with the same `digests` are removed."""
        retained = self.select_exemplars(set(self.digests) - set(digests))
        return replace(
            self,
            digests=[*retained.digests, *digests],
            vectors=np.array([*retained.vectors, *vectors]),
            exemplars=[*retained.exemplars, *exemplars],
        )

    def find_nearest_exemplars(self, vector: Floats, digest: str, count: int) -> list[int]:
        """Return the indices of the `count` exemplars most similar to an image's `vector`, best first.

        The image itself, identified by `digest`, is included only if the bank has no other exemplar.
        """
        ranking = np.argsort(-(self.vectors @ vector))[: count + 1].tolist()
        other_indices = [index for index in ranking if self.digests[index] != digest]
        return (other_indices or ranking)[:count]
