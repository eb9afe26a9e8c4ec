"""The sensors of the reward paper's baselines A2 and A3, which depend on a patch's position."""

from dataclasses import dataclass

import numpy as np

from commonsight.base.arrays import Floats
from commonsight.topics import poses
from commonsight.topics.em import compute_object_posterior
from commonsight.topics.sensors.base import FittedModel, PatchObservations, Reading, Sensor


@dataclass(frozen=True)
class Location(Sensor):
    """A2 (section 2.2): the patch's cell in a fixed grid over the image."""

    name = "location"

    grid_size: int = 8  # cells along each side. A finer grid needs more images to estimate P(r|z)

    def bins(self, word_count: int) -> int:
        """Return the number of grid cells."""
        return self.grid_size**2

    def observe(self, image: PatchObservations, reading: Reading, object_posterior: Floats | None) -> Reading:
        """Return `reading` with the row-major index of each patch's grid cell added."""
        column_and_row = (image.positions * self.grid_size).astype(int).clip(0, self.grid_size - 1)
        return reading.with_sensor(column_and_row @ np.array([1, self.grid_size]))


@dataclass(frozen=True)
class Ring(Sensor):
    """A3 (section 2.3): the patch's binned Mahalanobis distance from the centre of its image's object.

    The Gaussian is fitted to each image separately, so this sensor models P(r|d,z).
    """

    name = "ring"
    shared = True
    latent = True

    radii: tuple[float, ...] = (0.75, 1.25, 1.75, 2.25, 3.0)  # the inner bin edges, in standard deviations
    iterations: int = 3  # of fitting the Gaussian. Each costs one fold-in of the image

    def bins(self, word_count: int) -> int:
        """Return the number of intervals that `radii` defines."""
        return len(self.radii) + 1

    def observe(self, image: PatchObservations, reading: Reading, object_posterior: Floats | None) -> Reading:
        """Return `reading` with each patch's ring added, for a Gaussian weighted by `object_posterior`."""
        assert object_posterior is not None
        if not len(image.positions):
            return reading.with_sensor(np.zeros(0, int))
        x, y, *deviations = poses.fit_gaussian(image.positions, object_posterior)
        distances = np.linalg.norm((image.positions - [x, y]) / deviations, axis=1)
        return reading.with_sensor(np.searchsorted(self.radii, distances))

    def update(
        self, image: PatchObservations, reading: Reading, model: FittedModel, training: bool
    ) -> Reading:
        """Return `reading` with the rings added, estimating the posterior and the Gaussian alternately."""
        updated_reading = reading
        for _ in range(self.iterations):
            object_posterior = compute_object_posterior(updated_reading.counts, model.tables)
            updated_reading = self.observe(image, reading, object_posterior)
        return updated_reading
