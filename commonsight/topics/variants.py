"""The model variants that `--model` selects. No other module branches on a variant's name."""

from dataclasses import dataclass

from commonsight.topics import poses
from commonsight.topics.sensors.appearance import Reward
from commonsight.topics.sensors.base import Sensor
from commonsight.topics.sensors.layout import Location, Ring


@dataclass(frozen=True)
class Variant:
    """The sensors that a model uses besides the word. Each pipeline weights them, and may add others."""

    sensors: tuple[Sensor, ...] = ()
    template: poses.Template | None = None  # of the latent pose, if the model has one
    # The remaining fields apply only to the keypoint pipeline.
    regions: str = "hessian-affine"  # the region detector of the model's paper
    # Of EM. Initialisation from rewards needs fewer, and with poses more make the topics drift.
    steps: int = 30

    @property
    def uses_reward(self) -> bool:
        """Whether the model has the sensor for the reward from correspondences."""
        return any(isinstance(sensor, Reward) for sensor in self.sensors)

    @property
    def estimates_rotation(self) -> bool:
        """Whether the model estimates each object's rotation."""
        return self.template is not None and self.template.radial


VARIANTS = {
    "reward": Variant((Reward(),), steps=15),
    "plsa": Variant(),
    "location": Variant((Location(),)),
    "cluster": Variant((Ring(),)),
    "combined": Variant((Reward(), Location(), Ring()), steps=15),
    "tsi": Variant(template=poses.BOX_TEMPLATE, regions="saliency", steps=5),
    "rtsi": Variant(template=poses.RADIAL_TEMPLATE, regions="saliency", steps=5),
}
