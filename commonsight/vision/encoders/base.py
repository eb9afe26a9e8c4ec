"""The interface of encoders, and of the loader of their weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Protocol

from PIL import Image

from commonsight.base.arrays import Floats, Ints
from commonsight.vision.features import Features


class Identity(NamedTuple):
    """Everything that determines an encoder's output. Features of different identities are incomparable."""

    repository: str  # on the model hub, or empty if there are no weights
    revision: str
    preprocessing: str  # every other setting that affects the features


class Checkpoint(Protocol):
    """The tensors of a published network, each read on demand."""

    def __getitem__(self, name: str) -> Floats:
        """Return the tensor called `name`."""

    def read_rows(self, name: str, indices: Ints) -> Floats:
        """Return the rows at `indices` of the matrix called `name`, without reading the other rows."""


class CheckpointLoader(Protocol):
    """Provides encoders with their weights. It must be hashable, since loaded networks are cached by it."""

    def load(self, identity: Identity, expected: Mapping[str, Floats | None]) -> Checkpoint:
        """Return the checkpoint of `identity`, or raise an error if it lacks one of the `expected` tensors.

        `expected` maps a tensor's name to its required value, or to None if any value is accepted.
        """

    def read(self, identity: Identity, name: str) -> bytes:
        """Return the contents of the file `name` that is published with the checkpoint of `identity`."""


@dataclass(frozen=True)
class Encoder(ABC):
    """An encoder's configuration. It is cheap to send with a task: the network is loaded on first use."""

    layout: ClassVar[Literal["grid", "keypoints"]]  # the patches' arrangement; it selects the pipeline
    detects_regions: ClassVar[bool] = False  # whether `regions` applies

    quality: str
    regions: str
    device: str
    checkpoints: CheckpointLoader

    @property
    @abstractmethod
    def identity(self) -> Identity:
        """Everything that determines the features. It is part of each shard's key."""

    @property
    @abstractmethod
    def side(self) -> int:
        """The minimum shorter side, in pixels, to which decoding may downscale an image."""

    @property
    def rotation_invariant(self) -> bool:
        """Whether a patch's descriptor is unchanged when the image is rotated."""
        return False

    @abstractmethod
    def encode(self, images: Iterable[Image.Image]) -> Iterator[Features]:
        """Yield the features of each of `images`, in order. No image affects another's features."""
