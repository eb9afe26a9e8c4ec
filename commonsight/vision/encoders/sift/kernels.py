"""The numba kernels of the region detectors and of SIFT.

`space` is a Gaussian scale space of shape (level_count, height, width), and `sigmas` holds each level's σ.
A frame is a 2×3 affine map from the unit circle to a region. Pixel centres have integer coordinates.
"""

import numpy as np

from commonsight.base.arrays import Floats, Ints, Pixels
from commonsight.base.jit import compile_kernel

ANGLE_BINS = 8
DESCRIPTOR_SAMPLES = 24  # across a descriptor's region; divisible by both cell counts, 3 and 4
SHAPE_SAMPLES = 13  # across the window in which a region's shape is estimated
MAX_SHAPE_ITERATIONS = 8
MAX_ELONGATION = 1.6  # More elongated regions lie along edges, and are not repeatable between objects.
# Two discs are near if their squared distance in (x, y, radius) is below this times the product of the radii.
# Higher spreads the discs further apart.
MIN_DISC_SEPARATION = 0.3


@compile_kernel(fastmath=True)
def _sample_gradients(space: Floats, sigmas: Floats, frame: Floats, patch: Floats, gradients: Floats) -> None:
    """Fill `gradients`, (2, n, n), with the x and y gradients over `frame`'s square, in the frame's axes.

    `patch`, (n + 2, n + 2), is a scratch buffer for the bilinear samples.
    """
    n = gradients.shape[1]
    step = 2 / n
    spacing = step * np.sqrt(abs(frame[0, 0] * frame[1, 1] - frame[0, 1] * frame[1, 0]))
    image = space[min(np.searchsorted(sigmas, 0.7 * spacing), len(sigmas) - 1)]
    right, bottom = image.shape[1] - 1.001, image.shape[0] - 1.001
    for row in range(n + 2):
        v = (row - 0.5) * step - 1
        for column in range(n + 2):
            u = (column - 0.5) * step - 1
            x = min(max(frame[0, 0] * u + frame[0, 1] * v + frame[0, 2], 0.0), right)
            y = min(max(frame[1, 0] * u + frame[1, 1] * v + frame[1, 2], 0.0), bottom)
            i, j = np.uint32(y), np.uint32(x)
            above = image[i, j] + (x - j) * (image[i, j + 1] - image[i, j])
            below = image[i + 1, j] + (x - j) * (image[i + 1, j + 1] - image[i + 1, j])
            patch[row, column] = above + (y - i) * (below - above)
    for row in range(n):
        for column in range(n):
            gradients[0, row, column] = patch[row + 1, column + 2] - patch[row + 1, column]
            gradients[1, row, column] = patch[row + 2, column + 1] - patch[row, column + 1]


@compile_kernel(fastmath=True, error_model="numpy")
def _convert_to_polar(gradients: Floats) -> None:
    """Convert `gradients` in place from x and y to magnitude and angle (0 to 1 turns, accurate to 0.1°)."""
    xs, ys = gradients[0].reshape(-1), gradients[1].reshape(-1)
    for i in range(len(xs)):
        x, y = xs[i], ys[i]
        ratio = min(abs(x), abs(y)) / max(abs(x), abs(y), 1e-20)
        # A polynomial approximation vectorises; arctan2 would dominate the run time.
        angle = ratio * (0.125 + (1 - ratio) * (0.03894 + 0.01055 * ratio))
        angle = 0.25 - angle if abs(y) > abs(x) else angle
        angle = 0.5 - angle if x < 0 else angle
        xs[i] = np.sqrt(x * x + y * y)
        ys[i] = 1 - angle if y < 0 else angle


@compile_kernel()
def _create_gaussian_window(n: int, sigma: float) -> Floats:
    """Return Gaussian weights, (n, n), sampled over the square from -1 to 1."""
    profile = np.exp(-0.5 * (((np.arange(n) + 0.5) * 2 / n - 1) / sigma) ** 2).astype(np.float32)
    return profile.reshape(n, 1) * profile.reshape(1, n)


@compile_kernel(fastmath=True)
def find_hessian_peaks(space: Floats, sigmas: Floats, threshold: float) -> Floats:
    """Return rows of x, y, scale and response where σ⁴·|det H| exceeds `threshold` and its 26 neighbours."""
    level_count, height, width = space.shape
    response = np.zeros_like(space)
    for level in range(level_count):
        gain = np.float32(sigmas[level] ** 4)
        for y in range(1, height - 1):
            up, row, down = space[level, y - 1], space[level, y], space[level, y + 1]
            response_row = response[level, y]
            for x in range(width - 2):
                xx = row[x] + row[x + 2] - row[x + 1] - row[x + 1]
                yy = up[x + 1] + down[x + 1] - row[x + 1] - row[x + 1]
                xy = (up[x] + down[x + 2] - up[x + 2] - down[x]) * np.float32(0.25)
                response_row[x + 1] = abs(xx * yy - xy * xy) * gain
    peaks = []
    for level in range(1, level_count - 1):
        for y in range(2, height - 2):
            row = response[level, y]
            for x in range(2, width - 2):
                peak = row[x]
                if (peak <= threshold) | (peak <= row[x - 1]) | (peak < row[x + 1]):
                    continue
                if peak <= response[level, y - 1, x] or peak < response[level, y + 1, x]:
                    continue
                if peak >= response[level - 1 : level + 2, y - 1 : y + 2, x - 1 : x + 2].max():
                    finer, coarser = response[level - 1, y, x], response[level + 1, y, x]
                    shift = 0.5 * (coarser - finer) / max(2 * peak - finer - coarser, 1e-12)
                    peaks.append((x, y, sigmas[level] * (sigmas[1] / sigmas[0]) ** shift, peak))
    peak_array = np.empty((len(peaks), 4), np.float32)
    for i, (x, y, scale, peak) in enumerate(peaks):
        peak_array[i, 0], peak_array[i, 1], peak_array[i, 2], peak_array[i, 3] = x, y, scale, peak
    return peak_array


@compile_kernel(fastmath=True)
def adapt_shapes(space: Floats, sigmas: Floats, frames: Floats) -> None:
    """Deform each of `frames` in place, at constant area, until its gradients are isotropic.

    This is Baumberg's iteration. The frames stay upright: their second axis points down the image.
    """
    n = SHAPE_SAMPLES
    patch = np.empty((n + 2, n + 2), np.float32)
    gradients = np.empty((2, n, n), np.float32)
    weights = _create_gaussian_window(n, 0.5).reshape(-1)
    xs, ys = gradients[0].reshape(-1), gradients[1].reshape(-1)
    for frame in frames:
        area = frame[0, 0] * frame[1, 1]
        for _ in range(MAX_SHAPE_ITERATIONS):
            _sample_gradients(space, sigmas, frame, patch, gradients)
            xx, xy, yy = np.float32(1e-12), np.float32(0), np.float32(1e-12)
            for i in range(n * n):
                xx += weights[i] * xs[i] * xs[i]
                xy += weights[i] * xs[i] * ys[i]
                yy += weights[i] * ys[i] * ys[i]
            sqrt_determinant = np.sqrt(max(float(xx) * yy - float(xy) * xy, 1e-6 * (float(xx) + yy) ** 2))
            if xx + yy < 2.01 * sqrt_determinant:
                break
            # A half step: the Cholesky factor of the inverse square root of the second-moment matrix.
            xx, yy = xx + sqrt_determinant, yy + sqrt_determinant
            x_scale = np.sqrt(yy / np.sqrt(float(xx) * yy - float(xy) * xy))
            a = frame[0, 0] * x_scale
            b = frame[1, 0] * x_scale - frame[1, 1] * x_scale * xy / yy
            c = frame[1, 1] / x_scale
            if a * a + b * b + c * c > area * (MAX_ELONGATION + 1 / MAX_ELONGATION):
                break
            frame[0, 0], frame[1, 0], frame[1, 1] = a, b, c


@compile_kernel(fastmath=True)
def compute_angle_histograms(space: Floats, sigmas: Floats, frames: Floats, bin_count: int) -> Floats:
    """Return histograms of gradient angles, (frame_count, bin_count), clockwise from the x axis."""
    n = 16
    patch = np.empty((n + 2, n + 2), np.float32)
    gradients = np.empty((2, n, n), np.float32)
    weights = _create_gaussian_window(n, 0.4)
    histograms = np.zeros((len(frames), bin_count), np.float32)
    for i in range(len(frames)):
        _sample_gradients(space, sigmas, frames[i], patch, gradients)
        _convert_to_polar(gradients)
        for row in range(n):
            for column in range(n):
                direction = int(gradients[1, row, column] * bin_count + 0.5) % bin_count
                histograms[i, direction] += weights[row, column] * gradients[0, row, column]
    return histograms


@compile_kernel(fastmath=True)
def compute_gradient_histograms(
    space: Floats, sigmas: Floats, frames: Floats, cell_count: int, n: int
) -> Floats:
    """Return unnormalised SIFT descriptors, (frame_count, cell_count² × 8), from n×n samples per frame."""
    patch = np.empty((n + 2, n + 2), np.float32)
    gradients = np.empty((2, n, n), np.float32)
    weights = _create_gaussian_window(n, 1.0)
    positions = (np.arange(n) + 0.5) * cell_count / n - 0.5
    cell_weights = np.maximum(1 - np.abs(np.arange(cell_count).reshape(-1, 1) - positions), 0).astype(
        np.float32
    )
    row_histograms = np.empty((n, ANGLE_BINS), np.float32)
    bands = np.empty((cell_count, n * ANGLE_BINS), np.float32)
    flat_row = row_histograms.reshape(-1)
    histograms = np.zeros((len(frames), cell_count, cell_count, ANGLE_BINS), np.float32)
    for i in range(len(frames)):
        _sample_gradients(space, sigmas, frames[i], patch, gradients)
        _convert_to_polar(gradients)
        bands[:] = 0
        for row in range(n):
            flat_row[:] = 0
            for column in range(n):
                magnitude = weights[row, column] * gradients[0, row, column]
                direction = gradients[1, row, column] * ANGLE_BINS
                lower = np.uint32(direction)
                row_histograms[column, lower % ANGLE_BINS] = magnitude * (lower + 1 - direction)
                row_histograms[column, (lower + 1) % ANGLE_BINS] = magnitude * (direction - lower)
            for cell in range(cell_count):
                cell_weight = cell_weights[cell, row]
                if cell_weight > 0:
                    for k in range(len(flat_row)):
                        bands[cell, k] += cell_weight * flat_row[k]
        for cell in range(cell_count):
            for column in range(n):
                cell_weight = cell_weights[cell, column]
                if cell_weight > 0:
                    for band in range(cell_count):
                        for k in range(ANGLE_BINS):
                            histograms[i, band, cell, k] += cell_weight * bands[band, column * ANGLE_BINS + k]
    return histograms.reshape(len(frames), cell_count * cell_count * ANGLE_BINS)


@compile_kernel(fastmath=True)
def find_entropy_peaks(grey: Pixels, radii: Ints, stride: int) -> Floats:
    """Return rows of x, y, radius and saliency, by Kadir and Brady's scale saliency.

    `grey` has shape (height, width) and values from 0 to 15, and is sampled every `stride` pixels. A disc is
    salient where the entropy of its histogram has a local maximum over `radii`. Its saliency is that entropy
    times the derivative of the histogram with respect to the logarithm of the radius.
    """
    height, width = grey.shape
    prefix_counts = np.zeros((height, width + 1, 16), np.int32)
    for y in range(height):
        for x in range(width):
            for k in range(16):
                prefix_counts[y, x + 1, k] = prefix_counts[y, x, k] + (grey[y, x] == k)
    max_radius = radii[-1]
    half_widths = np.sqrt(np.maximum(radii.reshape(-1, 1) ** 2 - np.arange(max_radius + 1) ** 2, 0)).astype(
        np.int64
    )
    numbers = np.arange((2 * max_radius + 1) ** 2)
    n_log_n = (numbers * np.log(np.maximum(numbers, 1))).astype(np.float32)
    counts = np.empty(16, np.int32)
    histograms = np.empty((len(radii), 16), np.float32)
    entropy = np.empty(len(radii), np.float32)
    peaks = np.empty((height * width * len(radii) // stride**2 + 1, 4), np.float32)
    peak_count = 0
    for y in range(0, height, stride):
        for x in range(0, width, stride):
            radius_count = np.searchsorted(radii, min(x, y, width - 1 - x, height - 1 - y), side="right")
            for s in range(radius_count):
                counts[:] = 0
                for dy in range(-radii[s], radii[s] + 1):
                    half_width = half_widths[s, abs(dy)]
                    row = np.uint32(y + dy)
                    start, end = np.uint32(x - half_width), np.uint32(x + half_width + 1)
                    for k in range(16):
                        counts[k] += prefix_counts[row, end, k] - prefix_counts[row, start, k]
                total = counts.sum()
                total_entropy = n_log_n[total]
                for k in range(16):
                    total_entropy -= n_log_n[np.uint32(counts[k])]
                    histograms[s, k] = counts[k] / np.float32(total)
                entropy[s] = total_entropy / total
            for s in range(1, radius_count - 1):
                if entropy[s - 1] < entropy[s] > entropy[s + 1]:
                    histogram_change = 0.0
                    for k in range(16):
                        histogram_change += abs(histograms[s + 1, k] - histograms[s - 1, k])
                    peaks[peak_count, 0], peaks[peak_count, 1], peaks[peak_count, 2] = x, y, radii[s]
                    peaks[peak_count, 3] = entropy[s] * histogram_change / np.log(radii[s + 1] / radii[s - 1])
                    peak_count += 1
    return peaks[:peak_count]


@compile_kernel()
def suppress_nearby_peaks(peaks: Floats, max_count: int) -> Floats:
    """Return the first `max_count` rows of `peaks` (x, y, radius, ...) that are not near an accepted row."""
    accepted = np.empty((max_count, peaks.shape[1]), np.float32)
    accepted_count = 0
    for peak in peaks:
        for i in range(accepted_count):
            disc = accepted[i]
            squared_distance = (disc[0] - peak[0]) ** 2 + (disc[1] - peak[1]) ** 2 + (disc[2] - peak[2]) ** 2
            if squared_distance < MIN_DISC_SEPARATION * disc[2] * peak[2]:
                break
        else:
            accepted[accepted_count] = peak
            accepted_count += 1
            if accepted_count == max_count:
                break
    return accepted[:accepted_count]
