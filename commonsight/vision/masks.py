"""Refine a coarse object mask to the image's edges, and convert masks to polygons."""

import numpy as np
from PIL import Image
from scipy.special import expit
lazy import cv2
lazy from scipy.ndimage import gaussian_filter
lazy from scipy.spatial import KDTree

from commonsight.base.arrays import Array, Bools, Floats, Ints

CROP_SIDE = 192  # the longer side of the crop around an object, in pixels. Larger is finer, and slower
CROP_MARGIN = 0.15  # the fraction of the box added on each side, from which background colours are learned
COLOUR_BIN_WIDTHS = (10, 4, 4)  # in L, a and b. Narrower bins separate closer colours, and are noisier
# Spatial cells along the crop's longer side, each with its own colour histograms. More cells are more local.
CELL_COUNT = 5
GUIDED_FILTER_RADIUS = 4  # in pixels. Larger moves a boundary further to reach an edge
GUIDED_FILTER_EPSILON = 1e-3  # colour variance below this is smoothed over, and not treated as an edge

# Logistic regressions fitted to SAM's masks of photographs: one for patches, then one for pixels.
PATCH_MEMBERSHIP_WEIGHT = 2.6
PATCH_POSTERIOR_WEIGHT = 4.4
PATCH_BIAS = -5.0
PIXEL_PRIOR_WEIGHT = 0.33
PIXEL_COLOUR_WEIGHT = 1.8
PIXEL_BIAS = 0.3

# Components below this fraction of the largest one's area are removed. Higher also removes occluded parts.
MIN_COMPONENT_FRACTION = 0.1
POLYGON_TOLERANCE = 0.5  # the largest error of a simplified outline, in pixels. Higher gives fewer vertices


def resize_map(values: Array, size: tuple[int, int]) -> Floats:
    """Resize the 2-D map `values` bilinearly to `size`, given as (width, height)."""
    return np.asarray(cv2.resize(values.astype(np.float32), size))


def compute_patch_logits(in_object: Bools, posterior: Floats) -> Floats:
    """Return the logit that each patch is on an object.

    `in_object` selects the patches assigned to the object. `posterior` is the tempered P(object|d,w,r), with
    the same shape.
    """
    relative_posterior = posterior / posterior[in_object].mean()
    logits: Floats = (
        PATCH_MEMBERSHIP_WEIGHT * in_object + PATCH_POSTERIOR_WEIGHT * relative_posterior + PATCH_BIAS
    )
    return logits


def refine_mask(image: Image.Image, box: Ints, prior: Floats | None, size: tuple[int, int]) -> Bools:
    """Return the mask, (height, width), of the object in `box`, from `prior` and the surrounding colours.

    `prior` is a coarse map of logits that covers the whole image. If it is None, the centre of `box` is
    assumed to be object. `box` is (x0, y0, x1, y1) in an image of `size` (width, height), of which `image`
    may be a reduced copy. If no pixel is classified as object, the mask is the whole box.
    """
    box_size = box[2:] - box[:2]
    margin = np.ceil(CROP_MARGIN * box_size).astype(int)
    crop_box = np.hstack([np.maximum(box[:2] - margin, 0), np.minimum(box[2:] + margin, size)])
    crop_size = crop_box[2:] - crop_box[:2]
    width, height = np.maximum(np.rint(crop_size * CROP_SIDE / crop_size.max()).astype(int), 2).tolist()

    def crop_image(full_image: Image.Image) -> Array:
        scaled_box = crop_box / np.tile(size, 2) * np.tile(full_image.size, 2)
        return np.asarray(full_image.resize((width, height), Image.Resampling.BICUBIC, tuple(scaled_box)))

    crop_centres = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=2) + 0.5
    image_centres = crop_box[:2] + crop_centres * crop_size / (width, height)
    box_coordinates = (2 * image_centres - box[:2] - box[2:]) / box_size  # from -1 to 1 across the box
    in_box = (np.abs(box_coordinates) <= 1).all(axis=2)
    if prior is None:
        prior_logits = 1 - (box_coordinates**2).sum(axis=2)
    else:
        prior_logits = crop_image(Image.fromarray(prior.astype(np.float32)))
    pixels = crop_image(image)
    colour_logits = _compute_colour_logits(pixels, expit(prior_logits) * in_box)
    colour_logits = _apply_guided_filter(pixels, colour_logits)
    logits = PIXEL_PRIOR_WEIGHT * prior_logits + PIXEL_COLOUR_WEIGHT * colour_logits + PIXEL_BIAS
    logits[find_small_components((logits > 0) & in_box)] = -1

    x0, y0, x1, y1 = box - np.tile(crop_box[:2], 2)
    box_mask = resize_map(logits, tuple(crop_size))[y0:y1, x0:x1] > 0
    mask = np.zeros(size[::-1], bool)
    mask[box[1] : box[3], box[0] : box[2]] = box_mask if box_mask.any() else True
    return mask


def find_small_components(mask: Bools) -> Bools:
    """Return the pixels of the 2-D `mask` in components below MIN_COMPONENT_FRACTION of the largest."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    areas = statistics[1:, cv2.CC_STAT_AREA]  # Label 0 is the background.
    is_small = np.append(False, areas < MIN_COMPONENT_FRACTION * areas.max(initial=0))
    small_pixels: Bools = is_small[np.asarray(labels, int)]
    return small_pixels


def _compute_colour_logits(pixels: Array, probabilities: Floats) -> Floats:
    """Return each pixel's object logit, from the `probabilities` of nearby pixels of similar colour.

    `pixels` is RGB with shape (height, width, 3). `probabilities` and the result have shape (height, width).
    """
    colour_bins = np.rint(np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB)) / COLOUR_BIN_WIDTHS).astype(int)
    bins = [
        *(colour_bins - colour_bins.min(axis=(0, 1))).transpose(2, 0, 1),
        *np.indices(probabilities.shape) * CELL_COUNT // CROP_SIDE,
    ]
    histogram_shape = [int(axis_bins.max()) + 1 for axis_bins in bins]
    flat_bins = np.ravel_multi_index(bins, histogram_shape)

    def estimate_density(weights: Floats) -> Floats:
        counts = np.bincount(flat_bins.ravel(), weights.ravel(), np.prod(histogram_shape)).astype(np.float32)
        smoothed = gaussian_filter(counts.reshape(histogram_shape), 0.8, mode="constant", radius=2)
        return np.asarray(smoothed.take(flat_bins), np.float32)

    foreground = estimate_density(probabilities)
    background = estimate_density(1 - probabilities)
    pseudocount = 0.02 * (foreground + background) + 1e-3
    logits: Floats = np.log((foreground + pseudocount) / (background + pseudocount))
    return logits


def _apply_guided_filter(pixels: Array, values: Floats) -> Floats:
    """Filter `values`, (height, width), with the RGB `pixels` as the guide (He, Sun and Tang, 2010).

    In each window, the output is the linear function of colour that best fits `values`.
    """

    def average_windows(array: Array) -> Floats:
        channels = array.reshape(*values.shape, -1).astype(np.float32)
        window_side = 2 * GUIDED_FILTER_RADIUS + 1
        return np.asarray(cv2.blur(channels, (window_side, window_side)), np.float32).reshape(array.shape)

    guide = pixels.astype(np.float32) / 255
    guide_mean = average_windows(guide)
    value_mean = average_windows(values)
    second_moments = average_windows(guide[..., None] * guide[..., None, :])
    covariance = second_moments - guide_mean[..., None] * guide_mean[..., None, :]
    cross_covariance = average_windows(guide * values[..., None]) - guide_mean * value_mean[..., None]
    regularised = covariance + GUIDED_FILTER_EPSILON * np.eye(3)
    slopes = np.linalg.solve(regularised, cross_covariance[..., None])[..., 0]
    intercepts = value_mean - np.vecdot(slopes, guide_mean)
    filtered: Floats = np.vecdot(average_windows(slopes), guide) + average_windows(intercepts)
    return filtered


def extract_polygons(mask: Bools) -> list[Ints]:
    """Return a polygon, (vertex_count, 2), along the pixel edges of each connected component of `mask`.

    A hole is joined to its component's polygon by a channel of zero width.
    """
    padded = np.pad(mask, 1)
    corners = padded[1:, 1:] | padded[1:, :-1] | padded[:-1, 1:] | padded[:-1, :-1]
    contours, hierarchy = cv2.findContours(corners.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings_by_component: dict[int, list[Ints]] = {}
    for index, contour in enumerate(contours):
        simplified = cv2.approxPolyDP(contour, POLYGON_TOLERANCE, True)
        ring = np.array(simplified if len(simplified) > 2 else contour, int)[:, 0]
        parent = hierarchy[0, index, 3]
        rings_by_component.setdefault(index if parent < 0 else parent, []).append(ring)
    return [join_polygons(rings) for rings in rings_by_component.values()]


def join_polygons(polygons: list[Ints]) -> Ints:
    """Join `polygons`, each (vertex_count, 2), into one by zero-width channels between nearest vertices."""
    merged, *remaining = polygons
    for polygon in remaining:
        distances, nearest_vertices = KDTree(merged).query(polygon)
        start = int(np.argmin(distances))
        junction = np.asarray(nearest_vertices)[start]
        merged = np.vstack([merged[: junction + 1], polygon[start:], polygon[: start + 1], merged[junction:]])
    return merged
