"""Localise objects among detected regions, as connected components of the posterior's spatial density."""

from dataclasses import dataclass

import numpy as np
lazy from scipy import ndimage

from commonsight.base.arrays import Floats
from commonsight.vision.localise.objects import Objects


@dataclass(frozen=True)
class KeypointBoxParameters:
    """Parameters of `find_objects`."""

    cell_count: int = 32  # along the longer side of the density map
    blur_sigma: float = 1.5  # of the density map, in cells. Higher merges nearby objects
    min_density: float = 0.15  # of an object's cells, relative to the maximum. Lower gives larger objects
    min_mass: float = 0.25  # of an object, relative to the main object. Lower reports more objects
    min_weight: float = 0.1  # of a patch in an object's mask, relative to the maximum
    quantiles: tuple[float, float] = (0.02, 0.98)  # of the patch centres, which bound the box
    margin: float = 0.02  # added to each side of the box, in units of the image's longer side


def find_objects(positions: Floats, weights: Floats, parameters: KeypointBoxParameters) -> Objects:
    """Return the objects in descending order of total weight.

    `positions` has shape (patch_count, 2), and `weights`, (patch_count,), is each patch's probability of
    being on an object. If all weights are zero, return one box over the whole image, with score 0.
    """
    instance = np.full(len(weights), -1)
    if not weights.any():
        return Objects(np.array([[0.0, 0, 1, 1]]), np.zeros(1), instance)
    cell_count = parameters.cell_count
    patch_cells = tuple((positions * cell_count).astype(int).clip(0, cell_count - 1).T)
    density = np.zeros((cell_count, cell_count))
    np.add.at(density, patch_cells, weights)
    density = ndimage.gaussian_filter(density, parameters.blur_sigma, mode="constant")
    cell_components, _ = ndimage.label(density > parameters.min_density * density.max())
    patch_components = cell_components[patch_cells]
    masses = np.bincount(patch_components, weights * (patch_components > 0))
    object_count = np.count_nonzero(masses > parameters.min_mass * masses.max())
    object_components = np.argsort(-masses, kind="stable")[:object_count]

    boxes = []
    for object_index, inside in enumerate(patch_components == object_components[:, None]):
        corners = np.quantile(
            positions[inside], parameters.quantiles, axis=0, weights=weights[inside], method="inverted_cdf"
        )
        boxes.append(corners.ravel() + parameters.margin * np.array([-1, -1, 1, 1]))
        instance[inside & (weights > parameters.min_weight * weights.max())] = object_index
    return Objects(np.array(boxes), masses[object_components] / masses.sum(), instance)
