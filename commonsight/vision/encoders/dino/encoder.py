"""DINOv2 as an `Encoder`."""

import math
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import files

from PIL import Image
from safetensors.numpy import load

from commonsight.base.arrays import Floats
from commonsight.vision.encoders.base import Encoder, Identity
from commonsight.vision.encoders.dino.patches import PatchExtractor
from commonsight.vision.encoders.dino.transformer import PATCH_SIDE, Transformer, Weights
from commonsight.vision.encoders.engines import create_network
from commonsight.vision.features import Features

# The calibration holds a copy of this tensor, to verify that it matches the loaded checkpoint.
CHECKED_TENSOR = "layernorm.weight"

_load_lock = threading.Lock()


@dataclass(frozen=True)
class Preset:
    """A published checkpoint, and the settings with which it is run."""

    repository: str = "facebook/dinov2-with-registers-small"
    revision: str = "0d9846e56b43a21fa46d7f3f5070f0506a5795a9"
    max_patch_count: int = 256  # the maximum per image. The cost grows slightly faster than this count
    # The heads of the last block in which a patch attends to the rest of its object.
    affinity_heads: tuple[int, ...] = (2, 5)
    calibration_file: str = "small.safetensors"  # A new calibration changes the PCA, so it needs a new name.


PRESETS = {"fast": Preset(max_patch_count=144), "normal": Preset(), "high": Preset(max_patch_count=576)}


class Dino(Encoder):
    """DINOv2 with registers. It runs with OpenVINO on a CPU, and with torch on a GPU."""

    layout = "grid"

    @property
    def preset(self) -> Preset:
        """The preset that `quality` selects."""
        return PRESETS[self.quality]

    @property
    def identity(self) -> Identity:
        """The checkpoint, the maximum patch count, the attention heads and the calibration file."""
        preset = self.preset
        heads = "+".join(map(str, preset.affinity_heads))
        preprocessing = f"{preset.max_patch_count} patches, heads {heads}, {preset.calibration_file}"
        return Identity(preset.repository, preset.revision, preprocessing)

    @property
    def side(self) -> int:
        """The side of a square patch grid, in pixels."""
        return math.isqrt(self.preset.max_patch_count) * PATCH_SIDE

    def encode(self, images: Iterable[Image.Image]) -> Iterator[Features]:
        """Yield the features of each of `images`, in order. A process's first call loads the network."""
        with _load_lock:
            extractor = _load_extractor(self)
        return extractor(images)

    def load_calibration(self) -> dict[str, Floats]:
        """Load the int8 ranges and the PCA of the patch tokens, which ship with the package."""
        return load(files(__package__).joinpath(self.preset.calibration_file).read_bytes())


@lru_cache(maxsize=1)
def _load_extractor(encoder: Dino) -> PatchExtractor:
    calibration = encoder.load_calibration()
    preset = encoder.preset
    checkpoint = encoder.checkpoints.load(encoder.identity, {CHECKED_TENSOR: calibration[CHECKED_TENSOR]})
    weights = Weights.from_checkpoint(checkpoint)
    network = create_network(encoder.device, Transformer(weights, preset.affinity_heads), calibration)
    return PatchExtractor(
        network, weights.position_embedding, calibration["projection"], preset.max_patch_count
    )
