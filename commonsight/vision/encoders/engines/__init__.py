"""Inference engines: OpenVINO on a CPU, torch on a GPU, and NumPy for a few short inputs."""

from collections.abc import Mapping

lazy import torch

from commonsight.base.arrays import Floats
from commonsight.errors import UsageError
from commonsight.vision.encoders.engines.operations import Architecture, Network
lazy from commonsight.vision.encoders.engines import cpu, gpu


def create_network(device: str, architecture: Architecture, ranges: Mapping[str, Floats]) -> Network:
    """Return `architecture`, ready to run on `device`. Raise UsageError if that device is unavailable.

    On a CPU, the layers that have calibrated input `ranges` may be quantised to int8.
    """
    if device == "cpu":
        return cpu.Network(architecture, ranges)
    try:
        has_gpu = torch.cuda.is_available()  # The first use of `torch` imports it.
    except ImportError:
        raise UsageError("--device cuda needs torch; install commonsight with its [cuda] extra") from None
    if not has_gpu:
        raise UsageError("--device cuda needs a GPU that torch can use, on every worker; or use --device cpu")
    return gpu.Network(architecture, device)
