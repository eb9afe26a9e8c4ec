"""SIFT as an `Encoder`."""

from collections.abc import Iterable, Iterator

from PIL import Image

from commonsight.vision.encoders.base import Encoder, Identity
from commonsight.vision.features import Features
lazy from commonsight.vision.encoders.sift.regions import extract_features


class Sift(Encoder):
    """Detected regions with SIFT descriptors. It needs no weights, and runs on the CPU."""

    layout = "keypoints"
    detects_regions = True

    @property
    def identity(self) -> Identity:
        """The revision and `regions`. Increment the revision if a detector or the descriptor changes."""
        return Identity("", "sift-1", self.regions)

    @property
    def side(self) -> int:
        """Slightly more than the shorter side of an image resampled to `regions.RESAMPLED_AREA`."""
        return 280

    @property
    def rotation_invariant(self) -> bool:
        """Salient regions are rotated to their dominant gradient; Hessian-affine regions stay upright."""
        return self.regions == "saliency"

    def encode(self, images: Iterable[Image.Image]) -> Iterator[Features]:
        """Yield the detected regions and descriptors of each of `images`, in order."""
        return (extract_features(image, self.regions) for image in images)
