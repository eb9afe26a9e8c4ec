"""Every `--model` with each encoder, end to end on synthetic images."""

import random

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import commonsight
from commonsight.errors import UsageError
from commonsight.settings import OPTIONS
from commonsight.synthetic import draw_collection, draw_image

pytestmark = pytest.mark.slow

BOX_COLUMNS = ["x0", "y0", "x1", "y1"]


@pytest.fixture(scope="module")
def house_directory(tmp_path_factory):
    return draw_collection(tmp_path_factory.mktemp("houses"), 14, kinds=("house",), junk=8, flaws=False)


@pytest.fixture(scope="module")
def discover_houses(house_directory, client):
    """A function that runs `discover` on the houses. Models that use the same features share a store."""

    def discover_houses(features, model):
        has_pose = model in ("tsi", "rtsi")
        store = house_directory.with_name(f"{features}-{'pose' if has_pose else 'no-pose'}")
        return commonsight.discover(
            house_directory, store, client=client, features=features, model=model, categories=1
        )

    return discover_houses


@pytest.mark.parametrize("model", OPTIONS["model"].choices)
@pytest.mark.parametrize("features", ["dino", "sift"])
def test_model_detects_objects_and_classify_reproduces_stored_rows(
    discover_houses, house_directory, features, model, client
):
    result = discover_houses(features, model)
    is_weak_baseline = features == "sift" and model in ("plsa", "location", "cluster")
    metrics = result.evaluate(house_directory.with_name("truth.csv"))
    assert metrics["roc_area"] >= (70 if is_weak_baseline else 95)
    assert result.images["angle"].notna().all() == (model == "rtsi")

    stored = result.images.nlargest(2, "score").sort_values("path")
    classified = result.classify(list(stored["path"]), client=client)
    np.testing.assert_allclose(classified["score"], stored["score"], atol=1e-3)
    columns = ["category", *BOX_COLUMNS]
    assert classified[columns].to_numpy().tolist() == stored[columns].to_numpy().tolist()


@pytest.mark.parametrize("features", ["dino", "sift"])
def test_rtsi_trained_upright_estimates_rotation(discover_houses, features, tmp_path, client):
    angles = np.array([50, 90, 140, 180, 265, 310])
    for index, angle in enumerate(angles):
        image, _ = draw_image("house", random.Random(100 + index))
        image.rotate(angle, Image.Resampling.BICUBIC, expand=True).save(tmp_path / f"{index}.png")
    rows = discover_houses(features, "rtsi").classify(tmp_path, client=client)
    assert (rows["status"] == "ok").sum() >= 5
    angle_errors = abs((rows["angle"] - angles + 180) % 360 - 180)
    assert (angle_errors <= 45).sum() >= 5
    assert ((rows["x0"] < rows["centre_x"]) & (rows["centre_x"] < rows["x1"])).all()
    assert (rows["radius"] > 20).all()


@pytest.mark.parametrize("model", ["combined", "rtsi"])
def test_sift_handles_a_single_image_and_images_without_patches(house_directory, model, tmp_path, client):
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    Image.linear_gradient("L").save(image_directory / "gradient.png")
    Image.new("L", (90, 90)).save(image_directory / "blank.png")
    for image_count in (2, 3):
        result = commonsight.discover(
            image_directory, tmp_path / "store", client=client, features="sift", model=model
        )
        assert len(result.images) == image_count
        assert result.images[["score", *BOX_COLUMNS]].notna().all(axis=None)
        Image.open(min(house_directory.iterdir())).save(image_directory / "house.png")


@pytest.mark.parametrize("features", ["dino", "sift"])
def test_correspondences_are_one_to_one_and_sorted(discover_houses, features):
    result = discover_houses(features, "rtsi")
    path, other_path = result.images.nlargest(2, "score")["path"]
    self_matches = result.correspondences(path, path)
    assert len(self_matches) > 50
    pd.testing.assert_series_equal(self_matches["x"], self_matches["other_x"], check_names=False)
    matches = result.correspondences(path, other_path)
    assert matches["patch"].is_unique
    assert matches["other_patch"].is_unique
    assert matches["confidence"].is_monotonic_decreasing


@pytest.mark.parametrize("features", ["dino", "sift"])
def test_visualisations_draw_each_overlay(discover_houses, features):
    result = discover_houses(features, "rtsi")
    path = result.images.nlargest(1, "score")["path"].item()
    for kind, colour in {"ellipses": (255, 255, 0), "matches": (255, 0, 0), "pose": (255, 255, 255)}.items():
        assert (np.asarray(result.picture(path, kind)) == colour).all(axis=2).sum() > 300
    for kind in ("reward", "posterior"):
        red, green, _ = np.asarray(result.picture(path, kind), int).T
        assert (red - green).max() == pytest.approx(255 * getattr(result.findings(path), kind).max(), abs=25)
    with pytest.raises(UsageError, match="kind is one of"):
        result.picture(path, "boxes")
