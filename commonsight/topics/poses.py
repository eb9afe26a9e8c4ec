"""An object's location in its image: the Gaussian of baseline A3, and the poses of TSI-pLSA and RTSI-pLSA.

A pose p is a row of x, y, half-width, half-height and anticlockwise rotation. A template at that pose assigns
each patch to a cell x: one of a 6×6 grid in a box for TSI, or the centre or one of eight sectors of a circle
for RTSI (the RTSI paper, section 2.2). Cell 0 is everything outside the template.

`positions` has shape (patch_count, 2), and `weights` and `headings` have shape (patch_count,). Rotations and
headings are in revolutions.
"""

from dataclasses import dataclass

import numpy as np

from commonsight.base.arrays import Floats, Ints
lazy from commonsight.topics import pose_kernels

HEADING_BIN_COUNT = 8  # the RTSI paper quantises orientations into 8 directions
GAUSSIAN_MIXTURE_STEPS = 8  # of EM for two components. Proposals are refined afterwards, so few suffice
# Votes are rectified smoothly over about this range around 0, so that negative votes still rank images.
VOTE_SOFTNESS = 20
VOTES_AT_HALF_SCORE = 100  # sets the scale of the score, and does not affect the ranking
# The moves of the local search, as changes to (x, y, log scale, rotation): none, then each by +1 and -1.
_MOVES = np.vstack([np.zeros(4), np.kron(np.eye(4), [[1], [-1]])]).astype(np.float32)
_UPRIGHT_MOVES = _MOVES[:-2]


def fit_gaussian(positions: Floats, weights: Floats) -> Floats:
    """Return the weighted means of x and y, then their standard deviations, as an array of shape (4,)."""
    responsibilities = np.ones((1, len(weights)))
    gaussian: Floats = pose_kernels.fit_gaussians(positions, weights.astype(float), responsibilities, 1)[0]
    return gaussian


@dataclass(frozen=True)
class Template:
    """A division of an object into cells, and the tuned values of the search for its pose."""

    radial: bool  # a circle that can rotate (RTSI), or else an upright box (TSI)
    cell_count: int  # including cell 0, the outside
    # A proposal's half-width, in standard deviations of its Gaussian. More includes more scenery.
    extent: float = 2.0
    circle_margin: float = 1.1  # a further factor on a circle's radius, since it has no corners
    half_width_range: tuple[float, float] = (0.05, 0.8)
    refined_count: int = 6  # the best proposals that are refined. More cost time, and find better optima
    # One step of the local search each, as a fraction of the pose's size.
    strides: tuple[float, ...] = (0.3, 0.3, 0.2, 0.2, 0.1)

    def propose_poses(self, positions: Floats, weights: Floats) -> Floats:
        """Return upright poses, of shape (3, 5), from Gaussian mixtures with one and with two components.

        This is step 2 of section 2.4 in the RTSI paper. With no patches, return one pose for the whole image.
        """
        if not len(positions):
            return np.array([[0.5, 0.5, 0.5, 0.5, 0]], np.float32)
        single_component = fit_gaussian(positions, weights)
        centred = positions - single_component[:2]
        _, eigenvectors = np.linalg.eigh((centred.T * weights) @ centred)
        is_positive_side = centred @ eigenvectors[:, 1] > 0
        responsibilities = np.array([is_positive_side, ~is_positive_side], float)
        two_components = pose_kernels.fit_gaussians(
            positions, weights.astype(float), responsibilities, GAUSSIAN_MIXTURE_STEPS
        )
        poses = np.vstack([single_component, two_components])
        if self.radial:
            poses[:, 2:] = self.circle_margin * np.sqrt((poses[:, 2:] ** 2).mean(axis=1, keepdims=True))
        poses[:, 2:] = (self.extent * poses[:, 2:]).clip(*self.half_width_range)
        return np.pad(poses, ((0, 0), (0, 1))).astype(np.float32)

    def assign_cells(self, positions: Floats, headings: Floats, pose: Floats) -> tuple[Ints, Ints]:
        """Return each patch's cell x at `pose`, and the bin of its heading relative to that pose."""
        return pose_kernels.assign_cells(positions, headings, pose, self.radial)

    def find_best_pose(
        self, positions: Floats, headings: Floats, log_ratios: Floats, proposals: Floats, upright: bool
    ) -> tuple[Floats, float]:
        """Return the pose p* with the most votes, and its votes, by local search from the best `proposals`.

        `log_ratios`, of shape (patch_count, cell_count, HEADING_BIN_COUNT), holds each patch's log-likelihood
        ratio. Unless `upright`, a radial template is tried in eight orientations (the RTSI paper's eq. 4).
        """
        poses = proposals
        moves = _UPRIGHT_MOVES
        if self.radial and not upright:
            poses = np.repeat(poses, HEADING_BIN_COUNT, axis=0)
            poses[:, 4] = np.arange(len(poses)) % HEADING_BIN_COUNT / HEADING_BIN_COUNT
            moves = _MOVES
        initial_votes = pose_kernels.sum_votes(positions, headings, log_ratios, poses, self.radial)
        poses = poses[np.argsort(-initial_votes, kind="stable")[: self.refined_count]]
        for stride in self.strides:
            candidates = self._apply_moves(poses, moves, stride)
            candidate_poses = candidates.reshape(-1, 5)
            votes = pose_kernels.sum_votes(positions, headings, log_ratios, candidate_poses, self.radial)
            votes = votes.reshape(len(poses), -1)
            poses = candidates[np.arange(len(poses)), votes.argmax(axis=1)]
        return poses[votes.max(axis=1).argmax()], float(votes.max())

    def to_circle(self, pose: Floats) -> Floats:
        """Return `pose` as x, y, radius and anticlockwise degrees in [0, 360). A box's angle is NaN."""
        angle = round(360 * float(pose[4]), 1) % 360 if self.radial else np.nan
        return np.array([*pose[:2], pose[2:4].max(), angle], np.float32)

    def _apply_moves(self, poses: Floats, moves: Floats, stride: float) -> Floats:
        """Return each of `poses` after each of `moves`, as an array of shape (pose_count, move_count, 5)."""
        candidates = np.repeat(poses[:, None], len(moves), axis=1)
        candidates[..., :2] += stride * moves[:, :2] * candidates[..., 2:4]
        half_sizes = candidates[..., 2:4] * np.exp(stride * moves[:, 2:3])
        candidates[..., 2:4] = half_sizes.clip(*self.half_width_range)
        candidates[..., 4] += stride * moves[:, 3] / 4
        return candidates


BOX_TEMPLATE = Template(radial=False, cell_count=37)
RADIAL_TEMPLATE = Template(radial=True, cell_count=10)


def convert_votes_to_score(votes: float) -> float:
    """Return a score in (0, 1) whose odds are proportional to `votes` when `votes` is large."""
    rectified_votes = (votes + np.hypot(votes, VOTE_SOFTNESS)) / 2
    return float(rectified_votes / (rectified_votes + VOTES_AT_HALF_SCORE))
