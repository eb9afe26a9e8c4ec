import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import erf, softmax

from commonsight.base.arrays import normalize_vectors
from commonsight.errors import UsageError
from commonsight.settings import Settings
from commonsight.storage.weights import CheckpointSource, create_encoder
from commonsight.synthetic import draw_image
from commonsight.vision.encoders.dino.encoder import CHECKED_TENSOR
from commonsight.vision.encoders.dino.patches import (
    choose_grid,
    compute_affinity_factor,
    extract_patch_pixels,
    resample_embedding,
)
from commonsight.vision.encoders.dino.transformer import Transformer, Weights
from commonsight.vision.encoders.engines import cpu
from commonsight.vision.encoders.engines.operations import PIXEL_MEAN, PIXEL_STD
from commonsight.vision.matching import nearest
lazy from commonsight.vision.encoders.engines import gpu

ENCODER = create_encoder(Settings())
HEADS = list(ENCODER.preset.affinity_heads)


class Reference(NamedTuple):
    architecture: Transformer
    inputs: list
    outputs: list  # per image: the tokens, the class token's attention and the patches' attention


@pytest.fixture(scope="module")
def checkpoint():
    return CheckpointSource().load(ENCODER.identity, {})


@pytest.fixture(scope="module")
def reference(checkpoint):
    """The architecture, the inputs for two images, and their outputs under the published equations."""
    weights = Weights.from_checkpoint(checkpoint)
    inputs = []
    outputs = []
    for label, grid in (("fish", (6, 9)), ("car", (8, 7))):
        image, _ = draw_image(label, random.Random(0))
        position_embedding = resample_embedding(weights.position_embedding, grid)
        inputs.append((extract_patch_pixels(image, grid), position_embedding))
        pixels = (np.asarray(image.resize((grid[1] * 14, grid[0] * 14))) - PIXEL_MEAN) / PIXEL_STD
        patches = pixels.reshape(grid[0], 14, grid[1], 14, 3)
        outputs.append(run_reference_network(checkpoint, patches, position_embedding))
    return Reference(Transformer(weights, HEADS), inputs, outputs)


def run_reference_network(tensors, pixels, position_embedding):
    """Run DINOv2 as published, directly from the checkpoint's `tensors`."""

    def apply_norm(name, x):
        x = x - x.mean(-1, keepdims=True)
        return (
            x / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]
        )

    def apply_linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    embed = "embeddings.patch_embeddings.projection"
    x = np.einsum("ryqxc,dcyx->rqd", pixels, tensors[f"{embed}.weight"], optimize=True).reshape(-1, 384)
    class_token = tensors["embeddings.cls_token"][0] + tensors["embeddings.position_embeddings"][0, :1]
    x = np.concatenate(
        [
            class_token,
            tensors["embeddings.register_tokens"][0],
            x + tensors[f"{embed}.bias"] + position_embedding,
        ]
    )
    for prefix in (f"encoder.layer.{block}" for block in range(12)):
        q, k, v = (
            apply_linear(f"{prefix}.attention.attention.{projection}", apply_norm(f"{prefix}.norm1", x))
            .reshape(-1, 6, 64)
            .swapaxes(0, 1)
            for projection in ("query", "key", "value")
        )
        attention = softmax(q @ k.swapaxes(1, 2) / 8, axis=2)
        mixed = apply_linear(
            f"{prefix}.attention.output.dense", (attention @ v).swapaxes(0, 1).reshape(-1, 384)
        )
        x = x + mixed * tensors[f"{prefix}.layer_scale1.lambda1"]
        hidden = apply_linear(f"{prefix}.mlp.fc1", apply_norm(f"{prefix}.norm2", x))
        hidden = hidden * (1 + erf(hidden / 2**0.5)) / 2
        x = x + apply_linear(f"{prefix}.mlp.fc2", hidden) * tensors[f"{prefix}.layer_scale2.lambda1"]
    return apply_norm("layernorm", x), attention[:, :1].mean(0), attention[HEADS, 5:].mean(0)


def compute_min_cosine(network, reference):
    """Return the lowest mean cosine between the rows of an output of `network` and of the reference."""
    cosines = []
    for actual_outputs, expected_outputs in zip(network(reference.inputs), reference.outputs, strict=True):
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            cosines.append((normalize_vectors(actual) * normalize_vectors(expected)).sum(axis=1).mean())
    return min(cosines)


def test_openvino_graph_agrees_with_reference_network(reference):
    assert compute_min_cosine(cpu.Network(reference.architecture, {}, "f32"), reference) > 0.99999


def test_quantised_network_is_accurate(reference):
    assert (
        compute_min_cosine(cpu.Network(reference.architecture, ENCODER.load_calibration()), reference) > 0.98
    )


@pytest.mark.slow
def test_quantised_network_is_accurate_with_only_avx2():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    test_id = f"{__file__}::{test_quantised_network_is_accurate.__name__}"
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", test_id]
    assert "1 passed" in subprocess.run(command, env=environment, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_torch_engine_agrees_with_reference_network(reference):
    pytest.importorskip("torch")
    assert compute_min_cosine(gpu.Network(reference.architecture, "cpu"), reference) > 0.99999


@pytest.mark.slow
def test_torch_patch_search_agrees_with_numpy():
    pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    images = [normalize_vectors(rng.normal(size=(size, 8))) for size in (5, 9, 7)]
    bank = {name: normalize_vectors(rng.normal(size=(size, 8))) for name, size in ((3, 4), (8, 6), (1, 3))}
    arguments = images, [[3, 8], [1], [8, 1, 3]], bank
    for actual, expected in zip(
        nearest.search_with_torch(*arguments, "cpu"), nearest.search_with_numpy(*arguments), strict=True
    ):
        np.testing.assert_array_equal(actual[0], expected[0])
        np.testing.assert_allclose(actual[1], expected[1], atol=1e-6)


def test_affinity_factor_agrees_with_truncated_svd(reference):
    _, _, attention = reference.outputs[0]
    u, s, _ = np.linalg.svd(np.sqrt(attention))
    factor = compute_affinity_factor(attention)
    np.testing.assert_allclose(factor @ factor.T, (u[:, :16] * s[:16] ** 2) @ u[:, :16].T, atol=5e-3)


@pytest.mark.parametrize(
    ("size", "grid"), [((500, 500), (16, 16)), ((640, 480), (14, 18)), ((2, 900), (28, 9))]
)
def test_the_grid_keeps_the_aspect_ratio_within_bounds(size, grid):
    assert choose_grid(size, 256) == grid


def test_weights_from_a_directory_are_verified(checkpoint, tmp_path):
    source = CheckpointSource(str(tmp_path))
    with pytest.raises(UsageError, match="--weights must name a directory"):
        source.load(ENCODER.identity, {})
    save_file({CHECKED_TENSOR: checkpoint[CHECKED_TENSOR]}, tmp_path / "model.safetensors")
    loaded = source.load(ENCODER.identity, {CHECKED_TENSOR: ENCODER.load_calibration()[CHECKED_TENSOR]})
    np.testing.assert_array_equal(loaded[CHECKED_TENSOR], checkpoint[CHECKED_TENSOR])
    with pytest.raises(UsageError, match="another model"):
        source.load(ENCODER.identity, {CHECKED_TENSOR: checkpoint[CHECKED_TENSOR] + 1})


@pytest.mark.slow
def test_offline_error_names_the_weights_option(collection, tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    arguments = ["discover", min(collection.iterdir()), "--store", tmp_path / "store", "--workers", "1"]
    command = [sys.executable, "-m", "commonsight", *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    [line] = process.stderr.splitlines()
    assert "--weights" in line


@pytest.mark.slow
def test_failed_download_reports_its_cause(tmp_path):
    """The two commands run concurrently, since each spends most of its time in the hub client's back-off."""
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))

        def run_demo(timeout):
            environment = os.environ | {
                "HF_ENDPOINT": f"http://127.0.0.1:{closed_port.getsockname()[1]}",
                "HF_HUB_CACHE": str(tmp_path / f"cache-{timeout}"),
                "HF_HUB_ETAG_TIMEOUT": timeout,
                "HF_HUB_DOWNLOAD_TIMEOUT": timeout,
            }
            command = [sys.executable, "-m", "commonsight", "demo", tmp_path / timeout, "--workers", "1"]
            return subprocess.run(command, env=environment, capture_output=True, text=True)

        with ThreadPoolExecutor() as pool:
            processes = list(pool.map(run_demo, ["10", "1500000000"]))
    for process in processes:
        assert process.returncode == 1
        assert "Connection refused" in process.stderr.splitlines()[-1]


@pytest.mark.parametrize(("machine", "expected"), [("aarch64", "f32"), ("arm64", "f32"), ("x86_64", None)])
def test_f32_is_requested_off_x86(machine, expected, monkeypatch):
    core = Mock()
    monkeypatch.setattr(cpu.platform, "machine", lambda: machine)
    monkeypatch.setattr(cpu.ov, "Core", lambda: core)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL")
    cpu._compile_model(None, None)
    assert core.compile_model.call_args.args[2].get("INFERENCE_PRECISION_HINT") == expected


def test_openvino_telemetry_is_never_imported():
    code = f"import sys, {cpu.__name__}; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    third_party_modules = [name for name in process.stdout.split() if not name.startswith("commonsight")]
    assert "openvino" in third_party_modules
    assert [name for name in third_party_modules if "telemetry" in name] == []
