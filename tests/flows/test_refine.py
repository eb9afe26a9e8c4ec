"""SAM's network against transformers, and `refine` across later runs."""

import shutil
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pytest

import commonsight
from commonsight.settings import RuntimeSettings
from commonsight.storage.blocks import read_block
from commonsight.storage.instances import unpack_instances
from commonsight.storage.weights import create_segmenter
from commonsight.synthetic import draw_collection, draw_image
from commonsight.vision.encoders.engines.operations import PIXEL_MEAN, PIXEL_STD
from commonsight.vision.encoders.sam.segmenter import IDENTITY

BOX = ["x0", "y0", "x1", "y1"]


@pytest.mark.slow
def test_the_network_agrees_with_transformers():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    segmenter = create_segmenter(RuntimeSettings())
    image = draw_image("fish", Random(0))[0]
    side = segmenter.side
    box = np.array([0.1, 0.2, 0.9, 0.8])
    [segments] = segmenter.segment([image], [np.tile(box, (segmenter.prompt_count, 1))])
    checkpoint = {"pretrained_model_name_or_path": IDENTITY.repository, "revision": IDENTITY.revision}
    config = transformers.Sam2Config.from_pretrained(**checkpoint)
    config.prompt_encoder_config.image_size = side
    config.vision_config.backbone_feature_sizes = [[side // stride] * 2 for stride in (4, 8, 16)]
    pixels = torch.tensor((np.asarray(image.resize((side, side), 2)) - PIXEL_MEAN) / PIXEL_STD).float()
    with torch.inference_mode():
        expected = transformers.Sam2Model.from_pretrained(**checkpoint, config=config)(
            pixel_values=pixels.permute(2, 0, 1)[None],
            input_boxes=torch.tensor(box * side).float()[None, None],
        )
    # Ours may be in bfloat16.
    assert ((segments.logits[0, 1:] > 0) == (expected.pred_masks[0, 0] > 0).numpy()).mean() > 0.98
    np.testing.assert_allclose(segments.predicted_iou[0, 1:], expected.iou_scores[0, 0], atol=0.05)


def list_refined_paths(result):
    snapshot = result.snapshot
    blocks = {
        shard: read_block(snapshot.store, key).arrays for shard, key in snapshot.manifest.instances.items()
    }
    images = snapshot.images.dropna(subset="shard").itertuples()
    return {row.path for row in images if unpack_instances(blocks[row.shard], row.row)}


@pytest.mark.slow
def test_refine_applies_by_category_keeps_user_boxes_and_covers_later_runs(client, tmp_path, caplog):
    images = draw_collection(tmp_path, 6, kinds=("fish", "house"), junk=0, flaws=False)
    truth = pd.read_csv(tmp_path / "truth.csv").set_index("path").rename(lambda path: f"{tmp_path}/{path}")
    every_fish = truth.index[truth.label == "fish"]
    withheld_files = [*map(Path, every_fish[:2])]
    fish = every_fish[2:]
    for file in withheld_files:
        shutil.move(file, tmp_path)
    result = commonsight.discover(images, tmp_path / "store", client=client, categories=2)
    unrefined = result.images.set_index("path")
    category = int(unrefined.category[fish[0]])
    user_box = [3, 4, 50, 60]
    result.correct(
        pd.DataFrame([[fish[0], category, *user_box]], columns=["path", "label", *BOX]), client=client
    )

    # An image whose source is unavailable is retried by the next `refine`.
    shutil.move(fish[1], tmp_path / "away")
    assert list_refined_paths(result.refine(category, client=client)) == set(fish) - {fish[1]}
    assert "1 image could not be read" in caplog.text
    shutil.move(tmp_path / "away", fish[1])
    assert list_refined_paths(result.refine(category, client=client)) == set(fish)
    refined = result.images.set_index("path")
    assert refined.loc[fish[0], BOX].tolist() == user_box
    assert refined.category.equals(unrefined.category)
    assert refined[BOX].drop(fish).equals(unrefined[BOX].drop(fish))
    assert not refined.loc[fish[1:], BOX].equals(unrefined.loc[fish[1:], BOX])
    assert (refined.loc[fish[1:], BOX] - truth.loc[fish[1:], BOX]).abs().median(axis=None) <= 3
    rows, columns = np.nonzero(result.mask(fish[1], 0))
    extent = [columns.min(), rows.min(), columns.max(), rows.max()]
    assert np.abs(extent - refined.loc[fish[1], BOX].to_numpy(int)).max() <= 3

    # Nothing is segmented twice, so these need no source.
    shutil.move(images, tmp_path / "gone")
    caplog.clear()
    assert result.refine(category, client=client).images.set_index("path")[BOX].equals(refined[BOX])
    assert not caplog.text
    shutil.move(tmp_path / "gone", images)

    shutil.move(tmp_path / withheld_files[0].name, images)
    result = commonsight.discover(images, tmp_path / "store", client=client)
    assert list_refined_paths(result) == {*fish, str(withheld_files[0])}
    result.refine(stop=True, client=client).forget(fish[2], client=client)
    (tmp_path / fish[2]).unlink()
    shutil.move(tmp_path / withheld_files[1].name, images)
    result = commonsight.discover(images, tmp_path / "store", client=client, refit=True)
    assert list_refined_paths(result) == {*fish, str(withheld_files[0])} - {fish[2]}
    assert result.images.set_index("path").loc[fish[3], BOX].equals(refined.loc[fish[3], BOX])
