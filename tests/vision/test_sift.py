import random

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import stats

from commonsight.pipelines.keypoints import REGION_PRESETS
from commonsight.synthetic import draw_image
from commonsight.vision.encoders.sift import kernels as sift_kernels
from commonsight.vision.encoders.sift import regions as sift
from commonsight.vision.matching.keypoints import match_regions
from commonsight.vision.matching.spectral import compute_complex_axes

DETECTORS = ["hessian-affine", "saliency"]


@pytest.fixture(scope="module")
def house_image():
    return draw_image("house", random.Random(0))[0]


@pytest.mark.parametrize(("detector", "dimensions"), [(DETECTORS[0], 128), (DETECTORS[1], 72)])
@pytest.mark.slow
def test_features_are_deterministic_and_normalised(house_image, detector, dimensions):
    first, second = sift.extract_features(house_image, detector), sift.extract_features(house_image, detector)
    assert first.descriptors.shape[1] == dimensions
    assert 50 < len(first.descriptors) <= sift.MAX_PATCH_COUNT
    np.testing.assert_array_equal(first.descriptors, second.descriptors)
    np.testing.assert_allclose(np.linalg.norm(first.descriptors, axis=1), 1, rtol=1e-5)
    assert first.saliency.mean() == pytest.approx(1)
    assert (
        (first.positions > 0) & (first.positions < np.array(house_image.size) / max(house_image.size))
    ).all()


@pytest.mark.parametrize("detector", DETECTORS)
@pytest.mark.parametrize("size", [(1, 1), (300, 200), (5_000, 2)])
def test_a_blank_image_has_no_patches(detector, size):
    blank = sift.extract_features(Image.new("RGB", size, "grey"), detector)
    assert blank.frames.shape == (0, 2, 3)
    assert np.linalg.norm(blank.vector) == pytest.approx(1)


def test_region_has_the_position_and_orientation_of_its_blob():
    image = Image.new("L", (320, 240), 50)
    ImageDraw.Draw(image).ellipse((148, 112, 172, 128), 200)
    frame = sift.extract_features(
        image.rotate(30, Image.Resampling.BICUBIC, fillcolor=50), DETECTORS[0]
    ).frames[0]
    directions, lengths, _ = np.linalg.svd(frame[:, :2])
    np.testing.assert_allclose(frame[:, 2] * 320, [160.5, 120.5], atol=1.5)
    assert lengths[0] / lengths[1] > 1.15
    assert np.degrees(np.arctan(-directions[1, 0] / directions[0, 0])) == pytest.approx(30, abs=5)


@pytest.mark.parametrize(("detector", "angle"), [(DETECTORS[0], 0), (DETECTORS[1], 70)])
@pytest.mark.slow
def test_matches_recover_scale_and_rotation(house_image, detector, angle):
    width, height = house_image.size
    crop_box = width // 8, height // 8, width * 7 // 8, height * 7 // 8
    transformed_image = house_image.rotate(angle, Image.Resampling.BICUBIC).crop(crop_box)
    original, transformed = (
        sift.extract_features(house_image, detector),
        sift.extract_features(transformed_image, detector),
    )
    similarity = np.corrcoef(original.descriptors, transformed.descriptors, dtype=np.float32)
    similarity = similarity[: len(original.frames), len(original.frames) :]
    matches = match_regions(similarity, original.frames, transformed.frames, REGION_PRESETS[detector][1])
    transforms = (
        compute_complex_axes(transformed.frames)[matches.exemplar_patches]
        / compute_complex_axes(original.frames)[matches.image_patches]
    )
    transforms = transforms[matches.is_accepted]
    assert len(transforms) > 30
    assert np.median(np.abs(transforms)) == pytest.approx(4 / 3, rel=0.1)
    assert -np.degrees(np.median(np.angle(transforms))) == pytest.approx(angle, abs=3)


def test_descriptor_agrees_with_reference_histogram():
    image = np.random.default_rng(0).random((14, 14), np.float32)
    frame = np.array([[[6, 0, 6.5], [0, 6, 6.5]]], np.float32)
    histograms = sift_kernels.compute_gradient_histograms(
        np.pad(image, (0, 1))[None], sift.SIGMAS[:1], frame, 3, 12
    )

    expected = np.zeros((3, 3, 8))
    bins = np.arange(8)
    for y, x in np.ndindex(12, 12):
        gradient = complex(image[y + 1, x + 2] - image[y + 1, x], image[y + 2, x + 1] - image[y, x + 1])
        row_weights, column_weights = (
            np.maximum(1 - abs((position + 0.5) / 4 - 0.5 - np.arange(3)), 0) for position in (y, x)
        )
        angle_weights = np.maximum(1 - abs((np.angle(gradient) * 4 / np.pi - bins + 4) % 8 - 4), 0)
        weight = abs(gradient) * np.exp(-((y - 5.5) ** 2 + (x - 5.5) ** 2) / 72)
        expected += weight * np.einsum("i,j,k", row_weights, column_weights, angle_weights)
    np.testing.assert_allclose(histograms[0], expected.ravel(), atol=0.01)


def test_salient_discs_agree_with_reference_entropies():
    grey = np.random.default_rng(0).integers(0, 16, (17, 17), np.uint8)
    grey[:, 13:] = grey[13:] = grey[:4] = grey[:, :4] = 0
    radii = np.array([2, 4, 6, 8])
    y, x = np.mgrid[-8:9, -8:9]
    counts = [np.bincount(grey[x**2 + y**2 <= radius**2], minlength=16) for radius in radii]
    histograms = np.array([disc_counts / disc_counts.sum() for disc_counts in counts])
    saliency = stats.entropy(histograms[1]) * abs(histograms[2] - histograms[0]).sum() / np.log(3)
    np.testing.assert_allclose(
        sift_kernels.find_entropy_peaks(grey, radii, 8), [[8, 8, 4, saliency]], rtol=1e-4
    )
