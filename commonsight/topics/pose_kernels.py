"""The compiled inner loops of poses.py.

A pose is a row of x, y, half-width, half-height and anticlockwise rotation. Rotations and `headings`, of
shape (patch_count,), are in revolutions. `positions` has shape (patch_count, 2).
"""

import numpy as np

from commonsight.base.arrays import Floats, Ints
from commonsight.base.jit import compile_kernel

GRID_SIZE = 6  # the number of cells along each side of TSI's box
# Equals `poses.HEADING_BIN_COUNT`. It is repeated because numba's cache misses changes in other files.
HEADING_BIN_COUNT = 8
# The radius of RTSI's central cell, as a fraction of the template's. Near the centre, sectors are unreliable.
CENTRAL_CELL_RADIUS = 0.35


@compile_kernel(fastmath=True, error_model="numpy")
def assign_cells(positions: Floats, headings: Floats, pose: Floats, radial: bool) -> tuple[Ints, Ints]:
    """Return each patch's template cell index (0 if outside) and heading bin, relative to `pose`."""
    x, y, half_width, half_height, rotation = pose
    cosine = np.float32(np.cos(2 * np.pi * rotation))
    sine = np.float32(np.sin(2 * np.pi * rotation))
    cells = np.empty(len(positions), np.int32)
    heading_bins = np.empty(len(positions), np.int32)
    # Booleans are multiplied rather than tested, so that the loop has no data-dependent branches.
    for patch in range(len(positions)):
        dx, dy = positions[patch, 0] - x, positions[patch, 1] - y
        u = (cosine * dx - sine * dy) / half_width
        v = (sine * dx + cosine * dy) / half_height
        if radial:
            sector = 1 + 4 * (v < 0) + 2 * (u < 0) + (abs(u) < abs(v))
            squared_radius = u * u + v * v
            is_off_centre = squared_radius > CENTRAL_CELL_RADIUS * CENTRAL_CELL_RADIUS
            cells[patch] = (squared_radius < 1) * (1 + is_off_centre * sector)
        else:
            cell = 1 + np.int32((v + 1) * GRID_SIZE / 2) * GRID_SIZE + np.int32((u + 1) * GRID_SIZE / 2)
            cells[patch] = (max(abs(u), abs(v)) < 0.9999) * cell
        # Adding four revolutions makes the value positive, so that truncation rounds it to the nearest bin.
        unwrapped_bin = np.int32((headings[patch] - rotation + 4) * HEADING_BIN_COUNT + 0.5)
        heading_bins[patch] = unwrapped_bin & (HEADING_BIN_COUNT - 1)
    return cells, heading_bins


@compile_kernel(fastmath=True)
def sum_votes(positions: Floats, headings: Floats, log_ratios: Floats, poses: Floats, radial: bool) -> Floats:
    """Return, for each row of `poses`, the sum over patches of `log_ratios[patch, cell, heading_bin]`.

    This is the score by which the RTSI paper chooses an orientation (its eq. 4, section 2.4).
    """
    votes = np.zeros(len(poses))
    for pose_index in range(len(poses)):
        cells, heading_bins = assign_cells(positions, headings, poses[pose_index], radial)
        total = np.float32(0)
        for patch in range(len(cells)):
            total += log_ratios[patch, np.uint32(cells[patch]), np.uint32(heading_bins[patch])]
        votes[pose_index] = total
    return votes


@compile_kernel(fastmath=True)
def fit_gaussians(positions: Floats, weights: Floats, responsibilities: Floats, steps: int) -> Floats:
    """Fit a mixture of axis-aligned Gaussians to `positions`, weighted by `weights`, with `steps` of EM.

    `responsibilities`, of shape (component_count, patch_count), initialises EM and is overwritten. Return one
    row per component: the means of x and y, then their standard deviations.
    """
    components = np.empty((len(responsibilities), 4))
    for _ in range(steps):
        for k in range(len(responsibilities)):
            patch_weights = responsibilities[k] * weights + 1e-12
            mass = patch_weights.sum()
            exponent = np.zeros(len(weights))
            for axis in range(2):
                components[k, axis] = (patch_weights * positions[:, axis]).sum() / mass
                squares = (positions[:, axis] - components[k, axis]) ** 2
                variance = (patch_weights * squares).sum() / mass + 1e-4
                components[k, 2 + axis] = np.sqrt(variance)
                exponent -= squares / (2 * variance)
            responsibilities[k] = mass / (components[k, 2] * components[k, 3]) * np.exp(exponent) + 1e-200
        responsibilities /= responsibilities.sum(axis=0)
    return components
