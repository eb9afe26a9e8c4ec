"""Detect regions in a grey image, and compute their SIFT descriptors.

`space` and frames are defined in `kernels`. `peaks` has shape (peak_count, 4): x, y, scale and response.
"""

import cv2
import numpy as np
from PIL import Image

from commonsight.base.arrays import Floats, Pixels, normalize_vectors
from commonsight.vision.encoders.sift import kernels
from commonsight.vision.features import Features

# Every image is resampled to this many pixels, so that its patches are independent of its resolution.
# More pixels find smaller regions, in proportionally more time.
RESAMPLED_AREA = 320 * 240
MAX_SIDE = 1_280  # A very elongated image gets fewer pixels, rather than a longer side.
SIGMAS = (0.8 * 2 ** (np.arange(14) / 3)).astype(np.float32)  # σ of each level; three levels per octave
FINEST_LEVEL = 3  # Regions are detected above this level. Lower adds small, noisy regions.
MAX_PATCH_COUNT = 500  # per image. The matching time is quadratic in it
MIN_HESSIAN_RESPONSE = 5e-6  # for grey levels from 0 to 1. JPEG noise in a clear sky is below it
SHAPE_RADIUS = 4.0  # of the window in which a blob's shape is estimated, in units of the blob's scale
# The radius of a blob's descriptor, in units of its scale. Larger suits categories; smaller suits clutter.
BLOB_RADIUS = 8.0
DISC_RADII = np.array([4, 5, 6, 8, 10, 12, 15, 18, 22, 27, 33, 40])  # of Kadir-Brady discs, in pixels
DISC_RADIUS = 2.0  # of a disc's descriptor, in units of the disc's radius
DISC_STRIDE = 3  # pixels between the centres that are tested. Smaller is more precise, and slower
MIN_DISC_SALIENCY = 0.5  # Lower admits discs in nearly uniform areas.
MIN_DOG_CONTRAST = 0.015  # of a difference-of-Gaussian keypoint. Lower admits fainter blobs
ORIENTATION_BINS = 36  # of the histogram that gives a region its dominant orientation
MAX_DESCRIPTOR_COMPONENT = 0.2  # Lowe's clipping value, which limits the influence of strong edges


def extract_features(image: Image.Image, regions: str) -> Features:
    """Return the features of `image`, with patches in descending order of detector response.

    `regions` selects the detector. "hessian-affine" gives upright ellipses and 128 dimensions. "saliency"
    gives Kadir-Brady and difference-of-Gaussian circles, rotated to their dominant gradient, and 72.
    """
    grey = _resample_to_grey(image)
    space = _build_scale_space(grey)
    if regions == "hessian-affine":
        frames, responses = _detect_hessian_affine(space)
        cell_count = 4
    else:
        frames, responses = _detect_salient_regions(grey, space)
        cell_count = 3
    histograms = kernels.compute_gradient_histograms(
        space, SIGMAS, frames, cell_count, kernels.DESCRIPTOR_SAMPLES
    )
    # Convert from pixel indices to units of the image's longer side.
    frames[:, :, 2] += 0.5
    frames *= (np.array(image.size) / max(image.size) / grey.shape[::-1])[:, None]
    saliency = responses / (responses.mean() if len(responses) else 1)
    return Features(_normalize_root_sift(histograms), frames, saliency, _compute_layout_vector(space))


def _resample_to_grey(image: Image.Image) -> Pixels:
    scale = min(np.sqrt(RESAMPLED_AREA / (image.width * image.height)), MAX_SIDE / max(image.size))
    width, height = (max(round(length * scale), 8) for length in image.size)
    return np.asarray(image.convert("L").resize((width, height), Image.Resampling.BICUBIC))


def _build_scale_space(grey: Pixels) -> Floats:
    space = np.empty((len(SIGMAS), *grey.shape), np.float32)
    previous_level = grey / np.float32(255)
    increments = np.sqrt(np.diff(SIGMAS**2, prepend=0.25))  # The input is assumed to have σ = 0.5.
    for level, increment in zip(space, increments, strict=True):
        cv2.GaussianBlur(previous_level, (0, 0), float(increment), dst=level)
        previous_level = level
    return space


def _sort_by_response(peaks: Floats) -> Floats:
    return peaks[np.argsort(-peaks[:, 3], kind="stable")]


def _rank_by_prominence(peaks: Floats, space: Floats) -> Floats:
    """Multiply each response in `peaks`, in place, by scale / local contrast. Return the rows, best first.

    Ranked by the raw response, sunlit foliage would displace every patch of a face in the shade.
    """
    band_pass = space[3, ::4, ::4] - space[11, ::4, ::4]
    contrast = np.sqrt(cv2.GaussianBlur(band_pass**2, (0, 0), 2.5))
    x, y = peaks[:, :2].astype(int).T // 4
    peaks[:, 3] *= peaks[:, 2] / (contrast[y, x] + 0.02)
    return _sort_by_response(peaks)


def _create_circular_frames(peaks: Floats, radius: float | Floats) -> Floats:
    """Return upright frames, (peak_count, 2, 3), centred on `peaks`, with radius `radius` × scale."""
    frames = np.zeros((len(peaks), 2, 3), np.float32)
    frames[:, 0, 0] = frames[:, 1, 1] = peaks[:, 2] * radius
    frames[:, :, 2] = peaks[:, :2]
    return frames


def _detect_hessian_affine(space: Floats) -> tuple[Floats, Floats]:
    """Return the frames and responses of the Hessian-affine regions in `space`."""
    peaks = kernels.find_hessian_peaks(space[FINEST_LEVEL:], SIGMAS[FINEST_LEVEL:], MIN_HESSIAN_RESPONSE)
    peaks[:, 3] = np.sqrt(peaks[:, 3])
    peaks = _rank_by_prominence(peaks, space)[:MAX_PATCH_COUNT]
    frames = _create_circular_frames(peaks, SHAPE_RADIUS)
    kernels.adapt_shapes(space, SIGMAS, frames)
    frames[:, :, :2] *= BLOB_RADIUS / SHAPE_RADIUS
    return frames, peaks[:, 3]


def _detect_salient_regions(grey: Pixels, space: Floats) -> tuple[Floats, Floats]:
    """Return the oriented frames and responses of Kadir-Brady discs and difference-of-Gaussian blobs."""
    discs = kernels.find_entropy_peaks((grey >> 4).astype(np.uint8), DISC_RADII, DISC_STRIDE)
    discs = _sort_by_response(discs[discs[:, 3] > MIN_DISC_SALIENCY])
    discs = kernels.suppress_nearby_peaks(discs, MAX_PATCH_COUNT // 2)

    keypoints = cv2.SIFT.create(contrastThreshold=MIN_DOG_CONTRAST).detect(grey)
    blob_rows = [(*keypoint.pt, keypoint.size / 2, keypoint.response) for keypoint in keypoints]
    blobs = np.array(blob_rows, np.float32).reshape(-1, 4)
    # OpenCV repeats a keypoint for each of its orientations.
    blobs = np.unique(blobs[blobs[:, 2] >= SIGMAS[FINEST_LEVEL]], axis=0)
    blobs = _rank_by_prominence(blobs, space)[: MAX_PATCH_COUNT - len(discs)]

    disc_frames = _create_circular_frames(discs, DISC_RADIUS)
    blob_frames = _create_circular_frames(blobs, BLOB_RADIUS)
    frames = np.concatenate([disc_frames, blob_frames])
    responses = np.concatenate([peaks[:, 3] / peaks[:, 3].max(initial=0) for peaks in (discs, blobs)])
    order = np.argsort(-responses, kind="stable")
    return _rotate_to_dominant_gradient(space, frames[order]), responses[order]


def _rotate_to_dominant_gradient(space: Floats, frames: Floats) -> Floats:
    """Rotate the circular `frames` in place, so that each first axis follows the dominant gradient."""
    histograms = kernels.compute_angle_histograms(space, SIGMAS, frames, ORIENTATION_BINS)
    for _ in range(4):
        histograms = np.roll(histograms, 1, axis=1) + 2 * histograms + np.roll(histograms, -1, axis=1)
    peak_bins = histograms.argmax(axis=1)
    rows = np.arange(len(peak_bins))
    left, peak, right = (histograms[rows, (peak_bins + step) % ORIENTATION_BINS] for step in (-1, 0, 1))
    offsets = 0.5 * (right - left) / np.maximum(2 * peak - left - right, 1e-12)  # parabolic interpolation
    angles = (peak_bins + offsets) / ORIENTATION_BINS * 2 * np.pi
    cosines, sines = np.cos(angles), np.sin(angles)
    rotations = np.stack([cosines, -sines, sines, cosines], axis=1).reshape(-1, 2, 2)
    frames[:, :, :2] = frames[:, :1, :1] * rotations
    return frames


def _normalize_root_sift(histograms: Floats) -> Floats:
    """Clip `histograms` as Lowe does and take square roots, so that a dot product is the Hellinger kernel."""
    clipped = np.minimum(normalize_vectors(histograms), np.float32(MAX_DESCRIPTOR_COMPONENT))
    return normalize_vectors(np.sqrt(clipped + np.float32(1e-9)))


def _compute_layout_vector(space: Floats) -> Floats:
    """Return one 6×6-cell descriptor of the whole image, centred so that unrelated images are dissimilar."""
    height, width = space.shape[1:]
    frame = np.array([[[width / 2, 0, (width - 1) / 2], [0, height / 2, (height - 1) / 2]]], np.float32)
    cells = np.sqrt(kernels.compute_gradient_histograms(space, SIGMAS, frame, 6, 96).reshape(6, 6, -1))
    cells = cells - cells.mean(axis=2, keepdims=True) / 2 - cells.mean(axis=(0, 1), keepdims=True) / 2
    # The appended constant keeps the vector of a blank image non-zero.
    return normalize_vectors(np.append(cells, 1e-2))
