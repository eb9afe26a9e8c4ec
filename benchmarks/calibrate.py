"""Measure the int8 ranges and the patches' PCA again, and write them into the package.

    python -m benchmarks.calibrate DIRECTORY... [--quality high | --siglip]

Stores hold descriptors in the old PCA's axes, so give the preset's calibration a new name first.
"""

from pathlib import Path

import click
from safetensors.numpy import save_file

from commonsight.settings import ModelSettings, RuntimeSettings, Settings
from commonsight.storage.weights import create_encoder, create_siglip
from commonsight.vision.decoding import decode_image
from commonsight.vision.encoders import dino
from commonsight.vision.encoders.dino.calibration import calibrate_encoder
from commonsight.vision.encoders.dino.encoder import CHECKED_TENSOR, PRESETS
from commonsight.vision.encoders.dino.transformer import Weights
from commonsight.vision.encoders.engines.calibration import measure_ranges
from commonsight.vision.encoders.siglip import encoder as siglip
from commonsight.vision.encoders.siglip.towers import ImageTower, extract_patch_pixels


def calibrate_siglip(paths: list[Path]) -> None:
    checkpoint = create_siglip(RuntimeSettings()).checkpoints.load(siglip.IDENTITY, {})
    inputs = (
        (extract_patch_pixels(decode_image(path.read_bytes(), siglip.Siglip.side).image),) for path in paths
    )
    calibration = measure_ranges(ImageTower(checkpoint), inputs)[0] | {
        siglip.CHECKED_TENSOR: checkpoint[siglip.CHECKED_TENSOR]
    }
    save_file(calibration, Path(siglip.__file__).with_name("base.safetensors"))


@click.command(help=__doc__)
@click.argument("directories", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--quality", type=click.Choice(list(PRESETS)), default="normal")
@click.option(
    "--images", "max_images", default=300, help="Images from each directory: every other one, by name."
)
@click.option("--siglip", "use_siglip", is_flag=True, help="Calibrate SigLIP's image tower instead.")
def main(directories: tuple[Path, ...], quality: str, max_images: int, use_siglip: bool) -> None:
    paths = [path for directory in directories for path in sorted(directory.iterdir())[::2][:max_images]]
    if use_siglip:
        return calibrate_siglip(paths)
    preset = PRESETS[quality]
    encoder = create_encoder(Settings(ModelSettings(quality=quality)))
    checkpoint = encoder.checkpoints.load(encoder.identity, {})
    decoded_images = (decode_image(path.read_bytes(), encoder.side).image for path in paths)
    calibration = calibrate_encoder(Weights.from_checkpoint(checkpoint), preset, decoded_images) | {
        CHECKED_TENSOR: checkpoint[CHECKED_TENSOR]
    }
    target = Path(dino.__file__).with_name(preset.calibration_file)
    save_file({name: array.copy(order="C") for name, array in calibration.items()}, target)


if __name__ == "__main__":
    main()
