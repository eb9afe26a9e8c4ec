"""A block's key depends on everything that determines its content: the encoder and the parameters."""

import shutil
from dataclasses import replace
from typing import get_args

import pytest

import commonsight
from commonsight.errors import UsageError
from commonsight.pipelines import create_pipeline
from commonsight.pipelines.grid import GridPipeline, SensorWeights
from commonsight.settings import Model, ModelSettings, RuntimeSettings, Settings
from commonsight.storage.store import Store
from commonsight.synthetic import draw_collection
from commonsight.tasks.extract import write_shard
from commonsight.topics.variants import VARIANTS
from commonsight.vision.encoders.dino.encoder import PRESETS


def patch_preset(monkeypatch, **changes):
    monkeypatch.setitem(PRESETS, "normal", replace(PRESETS["normal"], **changes))


def test_store_rejects_the_features_of_another_encoder(store_copy, tmp_path, monkeypatch):
    new_images = draw_collection(tmp_path / "more", 1, seed=1, junk=0, flaws=False)
    fingerprints = Store(str(store_copy)).get_fingerprints("shards")
    stored_revision = PRESETS["normal"].revision
    patch_preset(monkeypatch, revision="other")
    for command, source in [
        (commonsight.discover, new_images),
        (commonsight.classify, new_images),
        (commonsight.similar, min(new_images.iterdir())),
    ]:
        with pytest.raises(UsageError, match=f"features are from .* {stored_revision} .* those of .* other "):
            command(source, store_copy)
    assert Store(str(store_copy)).get_fingerprints("shards") == fingerprints


@pytest.mark.parametrize(
    "change",
    [
        {"repository": "other"},
        {"revision": "other"},
        {"max_patch_count": 100},
        {"affinity_heads": (0,)},
        {"calibration_file": "other.safetensors"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_shard_key_changes_with_the_encoder_identity(change, tmp_path, monkeypatch):
    def write_empty_shard(settings):
        extraction_result = {"locator": "/a.jpg", "version": "1-1", "digest": "0" * 32, "row": 0}
        return write_shard(Store(str(tmp_path)), settings, [extraction_result], {})[0]["shard"]

    default_key = write_empty_shard(Settings())
    assert write_empty_shard(Settings(ModelSettings(seed=1), RuntimeSettings(workers=3))) == default_key
    patch_preset(monkeypatch, **change)
    assert write_empty_shard(Settings()) != default_key


@pytest.mark.slow
def test_parameters_change_the_model_key_and_the_results(collection, fake_store, client, tmp_path):
    def refit_store(name, **parameters):
        store = shutil.copytree(fake_store, tmp_path / name)
        result = commonsight.discover(collection, store, client=client, refit=True, parameters=parameters)
        assert result.changes.described == 0
        return result.snapshot.manifest.topics_key, (store / "objects.csv").read_bytes()

    key, objects = refit_store("default")
    assert refit_store("same", weights=GridPipeline.weights) == (key, objects)
    other_key, other_objects = refit_store("changed", weights=SensorWeights(attention=0))
    assert other_key != key
    assert other_objects != objects


def test_unknown_parameter_is_reported_by_name():
    with pytest.raises(UsageError, match=r"no parameter 'wieghts'.* weights"):
        create_pipeline(ModelSettings(parameters={"wieghts": 1}))


def test_model_choices_match_the_variants():
    assert get_args(Model) == tuple(VARIANTS)
