import random

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from scipy.cluster.hierarchy import linkage, to_tree

import commonsight
from commonsight.synthetic import draw_image
from commonsight.vision.localise.objects import compute_iou
from commonsight.vision.localise.proposal_kernels import compute_top_node_masks, find_largest_components


@pytest.mark.parametrize("seed", range(3))
def test_largest_components_agree_with_scipy(seed):
    regions = np.random.default_rng(seed).random((30, 7, 9)) < np.linspace(0, 0.7, 30)[:, None, None]
    expected_boxes = {}
    for region in [*regions, regions[-1]]:
        labels, count = ndimage.label(region)
        sizes = np.bincount(labels.ravel())[1:]
        if count and sizes.max() > 1:
            rows, columns = ndimage.find_objects(labels)[sizes.argmax()]
            mask = labels == sizes.argmax() + 1
            expected_boxes[mask.tobytes()] = [columns.start, rows.start, columns.stop, rows.stop]
    masks, boxes = find_largest_components(np.concatenate([regions, regions[-1:]]).reshape(31, -1), 9)
    assert [mask.tobytes() for mask in masks] == list(expected_boxes)
    assert boxes.tolist() == list(expected_boxes.values())


def test_top_node_masks_agree_with_scipy():
    merges = linkage(np.random.default_rng(0).random((20, 2)), "average")
    nodes = [sorted(node.pre_order()) for node in to_tree(merges, rd=True)[1][-5:]]
    assert [np.flatnonzero(mask).tolist() for mask in compute_top_node_masks(merges, 5)] == nodes


@pytest.mark.slow
def test_two_objects_in_one_image_each_get_a_box_and_category(true_labels, finished_store, tmp_path):
    images = commonsight.open(finished_store).snapshot.images
    labels = images["path"].map(true_labels)
    category_by_label = images.groupby(labels)["category"].agg(lambda categories: categories.mode().max())

    expected_boxes = {}
    for seed in range(6):
        left, car_box = draw_image("car", random.Random(seed))
        right, fish_box = draw_image("fish", random.Random(seed))
        composite = Image.new("RGB", (left.width + right.width, max(left.height, right.height)), "white")
        composite.paste(left)
        composite.paste(right, (left.width, 0))
        composite.save(tmp_path / f"{seed}.png")
        expected_boxes[seed, "car"] = np.array(car_box)
        expected_boxes[seed, "fish"] = np.add(fish_box, [left.width, 0] * 2)
    objects = commonsight.classify(tmp_path, finished_store, each_object=True)

    detected_count = 0
    for (seed, label), box in expected_boxes.items():
        detections = objects[
            objects["path"].str.endswith(f"/{seed}.png") & (objects["category"] == category_by_label[label])
        ]
        detected_count += (
            compute_iou(detections[["x0", "y0", "x1", "y1"]].to_numpy(float), box) >= 0.5
        ).any()
    assert detected_count >= 9
