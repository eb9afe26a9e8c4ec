"""Test whether two thumbnails show the same scene: estimate an affine map, then compare detail under it.

An affine map has shape (2, 3) and takes pixel coordinates (x, y) in `source` to those in `target`.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from commonsight.base.arrays import Array, Floats, Pixels, normalize_vectors
from commonsight.vision.duplicates import THUMBNAIL_NOISE, is_same_image

# The side of `Thumbnail.coarse_edges`, in pixels. Larger is more selective, and less tolerant of shifts.
COARSE_EDGES_SIDE = 24
# Pairs whose coarse edges correlate less skip the copy test. Higher saves time, and may miss copies.
MIN_COPY_CORRELATION = 0.7
# The largest corner displacement within one frame, as a fraction of the side. Higher admits slight crops.
MAX_CORNER_DISPLACEMENT = 0.02
# Matched ORB descriptors differ in fewer bits than this, of 256. Higher gives RANSAC more outliers.
MAX_DESCRIPTOR_DISTANCE = 56
# Bounds on an affine map's scale factors and on their ratio. Higher admits more chance alignments.
MAX_SCALE = 8
MAX_ANISOTROPY = 2.5
_ORB_BORDER = 12  # pixels at each edge in which ORB detects no keypoint


@dataclass(frozen=True)
class AlignmentParameters:
    """Parameters of aligning two thumbnails and comparing them cell by cell."""

    # The longer side at which detail is compared. Lower tolerates more parallax, and more false matches.
    comparison_side: int = 128
    cell_side: int = 8  # in pixels
    min_texture: float = 0.02  # a cell is smooth if its RMS detail is below this fraction of the grey range
    min_correlation: float = 0.75  # between the detail of two cells that agree
    min_agreeing_fraction: float = 0.5  # of the cells that either agree or disagree
    max_tone_error: float = 0.05  # a smooth cell disagrees if its mean grey is further from the prediction
    min_agreeing_cells: int = 8  # a few cells agree by chance
    min_overlap: float = 0.5  # as a fraction of the smaller frame
    keypoint_count: int = 200  # more align smaller crops; matching time is quadratic in it
    min_inliers: int = 10  # of RANSAC


class Keypoints(NamedTuple):
    """The ORB keypoints of one image."""

    positions: Floats  # (keypoint_count, 2): x and y in pixels
    descriptors: Array  # (keypoint_count, 32), uint8


class Thumbnail:
    """A small RGB image, with edges and keypoints that are computed on first use."""

    def __init__(self, rgb: Pixels, parameters: AlignmentParameters = AlignmentParameters()) -> None:
        self.rgb = rgb
        self.parameters = parameters
        grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        self.grey: Pixels = np.asarray(cv2.normalize(grey, grey.copy(), 0, 255, cv2.NORM_MINMAX))
        self.size = np.array(grey.shape[::-1])  # width and height

    @cached_property
    def coarse_edges(self) -> Floats:
        """The Laplacian of the image resized to a square of COARSE_EDGES_SIDE, with unit norm."""
        size = COARSE_EDGES_SIDE, COARSE_EDGES_SIDE
        square = cv2.resize(self.grey, size, interpolation=cv2.INTER_AREA).astype(np.float32)
        return normalize_vectors(cv2.Laplacian(square, -1).ravel()).reshape(square.shape)

    @cached_property
    def keypoints(self) -> Keypoints:
        """The image's ORB keypoints."""
        return self._detect_keypoints(self.grey)

    @cached_property
    def mirrored_keypoints(self) -> Keypoints:
        """The ORB keypoints of the mirrored image, with positions in the unmirrored image."""
        positions, descriptors = self._detect_keypoints(np.ascontiguousarray(self.grey[:, ::-1]))
        return Keypoints(positions * [-1, 1] + [self.size[0] - 1, 0], descriptors)

    def _detect_keypoints(self, grey: Pixels) -> Keypoints:
        orb = cv2.ORB.create(
            self.parameters.keypoint_count,
            scaleFactor=1.3,
            nlevels=4,
            edgeThreshold=_ORB_BORDER,
            patchSize=23,
        )
        has_interior = min(grey.shape) > 2 * _ORB_BORDER
        keypoints, descriptors = orb.detectAndCompute(grey, None) if has_interior else ((), None)
        positions = np.array([keypoint.pt for keypoint in keypoints], np.float32).reshape(-1, 2)
        return Keypoints(positions, np.asarray(descriptors))


def find_alignment(source: Thumbnail, target: Thumbnail) -> Floats | None:
    """Return an affine map under which the detail of `source` and `target` agrees, or None."""
    for affine in _generate_hypotheses(source, target):
        if is_aligned(source, target, affine):
            return affine
    return None


def is_copy(source: Thumbnail, target: Thumbnail) -> bool:
    """Return whether `source` and `target` are the same image at thumbnail resolution."""
    is_correlated = (source.coarse_edges * target.coarse_edges).sum() > MIN_COPY_CORRELATION
    return bool(is_correlated) and is_same_image(source.rgb, target.rgb, THUMBNAIL_NOISE)


def is_same_frame(source: Thumbnail, target: Thumbnail, affine: Floats) -> bool:
    """Return whether `affine` maps each corner of `source` close to the same corner of `target`."""
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    mapped_corners = (corners * source.size - 0.5) @ affine[:, :2].T + affine[:, 2] + 0.5
    return bool(np.abs(mapped_corners / target.size - corners).max() < MAX_CORNER_DISPLACEMENT)


def _generate_hypotheses(source: Thumbnail, target: Thumbnail) -> Iterator[Floats]:
    """Yield candidate affine maps, cheapest first: frame onto frame, then from keypoint matches."""
    yield _align_frames(source, target)
    for is_mirrored in (False, True):
        keypoints = source.mirrored_keypoints if is_mirrored else source.keypoints
        affine = _align_keypoints(keypoints, target.keypoints, source.parameters)
        if affine is not None:
            yield affine
            yield _refine_alignment(source, target, affine)


def _align_frames(source: Thumbnail, target: Thumbnail) -> Floats:
    """Return the map of frame onto frame, in the best correlated of the eight flips and 90° rotations."""

    def compute_correlation(orientation: tuple[bool, int, int]) -> float:
        is_transposed, x_sign, y_sign = orientation
        edges = source.coarse_edges.T if is_transposed else source.coarse_edges
        return float((edges[::y_sign, ::x_sign] * target.coarse_edges).sum())

    orientations = itertools.product((False, True), (1, -1), (1, -1))
    is_transposed, *signs = max(orientations, key=compute_correlation)
    permutation = np.eye(2)[::-1] if is_transposed else np.eye(2)
    linear = np.diag(target.size * signs) @ permutation / source.size
    translation = (target.size - 1) / 2 - linear @ (source.size - 1) / 2
    return np.column_stack([linear, translation])


def _align_keypoints(source: Keypoints, target: Keypoints, parameters: AlignmentParameters) -> Floats | None:
    """Fit an affine map to mutual nearest descriptors by RANSAC. Return None with too few inliers."""
    if min(len(source.positions), len(target.positions)) < parameters.min_inliers:
        return None
    matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(source.descriptors, target.descriptors)
    close_matches = [match for match in matches if match.distance < MAX_DESCRIPTOR_DISTANCE]
    if len(close_matches) < parameters.min_inliers:
        return None
    source_points = source.positions[[match.queryIdx for match in close_matches]].astype(np.float32)
    target_points = target.positions[[match.trainIdx for match in close_matches]]
    affine, inliers = cv2.estimateAffine2D(
        source_points, target_points, ransacReprojThreshold=2.0, maxIters=200
    )
    if affine is None or inliers.sum() < parameters.min_inliers:
        return None
    return np.asarray(affine)


def _refine_alignment(source: Thumbnail, target: Thumbnail, affine: Floats) -> Floats:
    """Refine `affine` by a few ECC iterations, since keypoints are accurate only to about one pixel."""
    stop_criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 4, 1e-3)
    try:
        _, refined_affine = cv2.findTransformECC(
            source.grey, target.grey, affine.astype(np.float32), cv2.MOTION_AFFINE, stop_criteria
        )
    except cv2.error:  # ECC diverged.
        return affine
    return np.asarray(refined_affine)


def is_aligned(source: Thumbnail, target: Thumbnail, affine: Floats) -> bool:
    """Return whether most cells in the overlap of `source` and `target` agree under `affine`."""
    parameters = source.parameters
    scales: Floats = np.linalg.svd(affine[:, :2], compute_uv=False)  # descending
    if not 1 / MAX_SCALE < scales[1] <= scales[0] < min(MAX_SCALE, MAX_ANISOTROPY * scales[1]):
        return False
    # Compare in the frame with the smaller field of view, at no higher resolution than either image has.
    if source.size.prod() * scales.prod() > target.size.prod():
        source, target = target, source
        affine = np.asarray(cv2.invertAffineTransform(affine))
        scales = 1 / scales[::-1]
    comparison_scale = min(parameters.comparison_side / source.size.max(), scales[1], 1)
    warped_target = cv2.warpAffine(
        target.grey.astype(np.float32),
        affine,
        source.size.tolist(),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    cell_counts = np.maximum(np.rint(source.size * comparison_scale / parameters.cell_side), 1).astype(int)
    source_cells = _split_into_cells(source.grey.astype(np.float32), cell_counts, parameters.cell_side)
    target_cells = _split_into_cells(warped_target, cell_counts, parameters.cell_side)

    cell_indices = np.indices(cell_counts[::-1])[::-1].reshape(2, -1).T
    centres = (cell_indices + 0.5) / cell_counts * source.size
    mapped_centres = centres @ affine[:, :2].T + affine[:, 2]
    in_overlap = ((mapped_centres >= 0) & (mapped_centres < target.size)).all(axis=1)
    return _compare_cells(source_cells, target_cells, in_overlap, parameters)


class Cells(NamedTuple):
    """An image divided into square cells. Both arrays have shape (cell_count, pixels_per_cell)."""

    grey: Floats  # from 0 to 1
    # High-pass filtered, minus each row's and column's mean: unrelated images share borders and horizons.
    detail: Floats


def _split_into_cells(grey: Array, cell_counts: Array, cell_side: int) -> Cells:
    """Resize `grey` to `cell_counts` (columns, rows) cells of `cell_side` pixels, and return the cells."""
    resized = cv2.resize(grey, (cell_counts * cell_side).tolist(), interpolation=cv2.INTER_AREA)
    resized = (resized - resized.min()) / max(np.ptp(resized), 1)
    high_pass = cv2.GaussianBlur(resized - cv2.blur(resized, (5, 5)), (3, 3), 0.6)
    shape = cell_counts[1], cell_side, cell_counts[0], cell_side
    levels: Array = resized.reshape(shape).swapaxes(1, 2)
    detail = high_pass.reshape(shape).swapaxes(1, 2)
    detail = detail - detail.mean(axis=2, keepdims=True)
    detail -= detail.mean(axis=3, keepdims=True)
    return Cells(levels.reshape(cell_counts.prod(), -1), detail.reshape(cell_counts.prod(), -1))


def _compare_cells(source: Cells, target: Cells, in_overlap: Array, parameters: AlignmentParameters) -> bool:
    """Return whether enough cells agree among those selected by `in_overlap`, of shape (cell_count,)."""
    norms = np.linalg.norm([source.detail, target.detail], axis=2)
    is_textured = norms.max(axis=0) > parameters.min_texture * parameters.cell_side
    is_correlated = np.vecdot(source.detail, target.detail) > parameters.min_correlation * norms.prod(axis=0)
    agrees = in_overlap & is_textured & is_correlated
    if in_overlap.mean() < parameters.min_overlap or agrees.sum() < parameters.min_agreeing_cells:
        return False

    # One object in front of two different walls agrees in every textured cell, so smooth cells count too.
    tone_curve = np.polyfit(source.grey[agrees].ravel(), target.grey[agrees].ravel(), 1)
    source_tones = source.grey.mean(axis=1)
    target_tones = target.grey.mean(axis=1)
    predicted_tones = np.polyval(tone_curve, source_tones).clip(0, 1)
    tone_errors = np.minimum(np.abs(predicted_tones - target_tones), np.abs(source_tones - target_tones))
    is_informative = in_overlap & (is_textured | (tone_errors > parameters.max_tone_error))
    return bool(agrees.sum() >= parameters.min_agreeing_fraction * is_informative.sum())
