"""The templates of TSI-pLSA and RTSI-pLSA, and the search for an object's pose."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from sklearn.mixture import GaussianMixture

from commonsight.topics.poses import BOX_TEMPLATE, HEADING_BIN_COUNT, RADIAL_TEMPLATE
from commonsight.vision.rotation import ANGLES, rotate_clockwise

IDENTITY_POSE = np.array([0, 0, 1, 1, 0], np.float32)


def rotate_points(points, degrees):
    """Return `points` rotated anticlockwise about the origin, in image coordinates (y points down)."""
    rotated = (points[:, 0] + 1j * points[:, 1]) * np.exp(-1j * np.radians(degrees))
    return np.column_stack([rotated.real, rotated.imag]).astype(np.float32)


@pytest.mark.slow
def test_proposals_match_scikit_learn_gaussian_mixtures():
    rng = np.random.default_rng(0)
    points = np.vstack([rng.normal([0.2, 0.3], [0.04, 0.06], (90, 2)), rng.normal([0.7, 0.6], 0.05, (60, 2))])
    proposals = BOX_TEMPLATE.propose_poses(points.astype(np.float32), np.ones(len(points)))
    for component_count, poses in ((1, proposals[:1]), (2, proposals[1:])):
        mixture = GaussianMixture(component_count, covariance_type="diag", reg_covar=1e-4, random_state=0)
        mixture.fit(points)
        expected = np.hstack([mixture.means_, BOX_TEMPLATE.extent * np.sqrt(mixture.covariances_)])
        np.testing.assert_allclose(sorted(poses[:, :4].tolist()), sorted(expected.tolist()), atol=1e-3)


@pytest.mark.parametrize("template", [BOX_TEMPLATE, RADIAL_TEMPLATE], ids=["box", "radial"])
def test_cells_cover_the_template_and_are_invariant_to_pose(template):
    points = np.random.default_rng(0).uniform(-1.2, 1.2, (3_000, 2)).astype(np.float32)
    headings = np.zeros(len(points), np.float32)
    upright_cells, _ = template.assign_cells(points, headings, IDENTITY_POSE)
    assert set(upright_cells) == set(range(template.cell_count))
    is_outside = np.linalg.norm(points, 2 if template.radial else np.inf, axis=1) > 1
    np.testing.assert_array_equal(upright_cells == 0, is_outside)

    pose = np.array([0.5, 0.4, 0.2, 0.2, 100 / 360], np.float32)
    positions = rotate_points(points, 100) * pose[2] + pose[:2]
    cells, heading_bins = template.assign_cells(positions, headings + pose[4], pose)
    assert (cells == upright_cells).mean() > 0.999
    assert not heading_bins.any()


@pytest.mark.parametrize("angle", [0, 60, 200, 315])
def test_pose_search_recovers_position_and_rotation(angle):
    points = np.random.default_rng(1).uniform(-0.7, 0.7, (200, 2)).astype(np.float32)
    headings = np.zeros(len(points), np.float32)
    cells, _ = RADIAL_TEMPLATE.assign_cells(points, headings, IDENTITY_POSE)
    one_hot_cells = np.eye(RADIAL_TEMPLATE.cell_count, dtype=np.float32)[cells]
    log_ratios = np.repeat(one_hot_cells[:, :, None], HEADING_BIN_COUNT, axis=2)
    positions = rotate_points(points, angle) * np.float32(0.2) + np.float32(0.5)
    proposals = RADIAL_TEMPLATE.propose_poses(positions, np.ones(len(points)))
    pose, _ = RADIAL_TEMPLATE.find_best_pose(positions, headings, log_ratios, proposals, upright=False)
    x, y, _, estimated_angle = RADIAL_TEMPLATE.to_circle(pose)
    assert (x, y) == pytest.approx((0.5, 0.5), abs=0.03)
    assert abs((estimated_angle - angle + 180) % 360 - 180) < 10


@pytest.mark.parametrize("angle", ANGLES)
def test_box_in_rotated_view_maps_to_original_coordinates(angle):
    image = Image.new("L", (300, 200))
    ImageDraw.Draw(image).rectangle((40, 30, 280, 150), 100)
    ImageDraw.Draw(image).ellipse((200, 50, 239, 89), 255)
    rotated_image, view = rotate_clockwise(image, angle)
    ellipse_mask = rotated_image.point(lambda intensity: intensity > 180)
    box = np.array([ellipse_mask.getbbox()]) / max(rotated_image.size)
    np.testing.assert_allclose(view.transform_boxes(box) * 300, [[200, 50, 240, 90]], atol=2)
