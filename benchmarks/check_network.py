"""Compare each engine's DINOv2 outputs with transformers. Exit with 1 if a cosine is below its minimum.

python -m benchmarks.check_network DIRECTORY [--device cuda] [--weights DIRECTORY]
"""

from pathlib import Path

import click
import numpy as np
import torch
from transformers import AutoModel

from commonsight.base.arrays import normalize_vectors
from commonsight.settings import RuntimeSettings, Settings
from commonsight.storage.weights import create_encoder
from commonsight.vision.decoding import decode_image
from commonsight.vision.encoders.dino.encoder import Dino
from commonsight.vision.encoders.dino.patches import choose_grid, extract_patch_pixels, resample_embedding
from commonsight.vision.encoders.dino.transformer import PATCH_SIDE, PREFIX_TOKEN_COUNT, Transformer, Weights
from commonsight.vision.encoders.engines import gpu
from commonsight.vision.encoders.engines.operations import PIXEL_MEAN, PIXEL_STD
lazy from commonsight.vision.encoders.engines import cpu


@click.command(help=__doc__)
@click.argument("image_directory", type=click.Path(exists=True, path_type=Path))
@click.option("--device", default="cpu", help="Where torch runs. With cuda, OpenVINO is not checked.")
@click.option("--weights", "weights_directory", help="A directory with config.json and model.safetensors.")
def main(image_directory: Path, device: str, weights_directory: str | None) -> None:
    encoder = create_encoder(Settings(runtime=RuntimeSettings(weights=weights_directory)))
    assert isinstance(encoder, Dino)
    preset, checkpoint = encoder.preset, encoder.checkpoints.load(encoder.identity, {})
    weights, heads = Weights.from_checkpoint(checkpoint), list(preset.affinity_heads)
    engines = {f"torch on {device}": (gpu.Network(Transformer(weights, heads), device), 0.999)}
    if device == "cpu":
        engines["OpenVINO, float32"] = cpu.Network(Transformer(weights, heads), {}, "f32"), 0.9999
        engines["OpenVINO, as used"] = (
            cpu.Network(Transformer(weights, heads), encoder.load_calibration()),
            0.985,
        )

    model_options = {
        "pretrained_model_name_or_path": weights_directory or preset.repository,
        "revision": preset.revision,
    }
    model = AutoModel.from_pretrained(**model_options, attn_implementation="eager", dtype=torch.float32)
    inputs, expected_outputs = [], []
    for path in sorted(image_directory.iterdir())[:20]:
        image = decode_image(path.read_bytes(), encoder.side).image
        rows, columns = grid = choose_grid(image.size, preset.max_patch_count)
        inputs.append(
            (extract_patch_pixels(image, grid), resample_embedding(weights.position_embedding, grid))
        )
        pixels = (
            np.asarray(image.resize((columns * PATCH_SIDE, rows * PATCH_SIDE))) - PIXEL_MEAN
        ) / PIXEL_STD
        with torch.inference_mode():
            output = model(torch.from_numpy(pixels).float().permute(2, 0, 1)[None], output_attentions=True)
        attention = output.attentions[-1][0].numpy()
        expected_outputs.append(
            (
                output.last_hidden_state[0].numpy(),
                attention[:, :1].mean(0),
                attention[heads, PREFIX_TOKEN_COUNT:].mean(0),
            )
        )

    failed = False
    for name, (network, min_cosine) in engines.items():
        cosines = [
            [
                (normalize_vectors(actual) * normalize_vectors(expected)).sum(axis=1).mean()
                for actual, expected in zip(*output_pair, strict=True)
            ]
            for output_pair in zip(network(inputs), expected_outputs, strict=True)
        ]
        tokens, saliency, attention = means = np.mean(cosines, axis=0)
        print(f"{name:20} cosines: tokens {tokens:.5f}, saliency {saliency:.5f}, attention {attention:.5f}")
        failed |= means.min() < min_cosine
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
