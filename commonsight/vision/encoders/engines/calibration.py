"""Measure the input ranges of a network's int8 layers. They are measured once, and ship with the package."""

from collections.abc import Iterable

import numpy as np

from commonsight.base.arrays import Floats
from commonsight.vision.encoders.engines.cpu import Graph
from commonsight.vision.encoders.engines.operations import Architecture, Input

# A layer stays in floating point if its input from GELU exceeds this, as the register tokens' outliers do.
# Higher quantises more layers, which is faster and less accurate.
MAX_QUANTISED_ACTIVATION = 20.0
# Quantiles over images of each channel's minimum and maximum. Narrower clips more values, in finer steps.
RANGE_QUANTILES = (0.02, 0.98)


def measure_ranges(
    architecture: Architecture, inputs: Iterable[Input]
) -> tuple[dict[str, Floats], list[Floats]]:
    """Run `architecture` on `inputs` in float32. Return the ranges, and each image's first output.

    The ranges map each int8 layer's name to its lowest and highest input, with shape (2, channel_count).
    """
    graph = Graph(architecture, {})
    layer_names = [name for name in architecture.layers if name != "embed"]
    bound_nodes = [node for name in layer_names for node in graph.get_input_bounds(name)]
    network = graph.compile([graph.outputs[0], *bound_nodes], "f32")
    results = (network([array[None] for array in arrays]).values() for arrays in inputs)
    outputs, *extremes = zip(*results, strict=True)
    low_quantile, high_quantile = RANGE_QUANTILES
    ranges = {}
    for name, minima, maxima in zip(layer_names, extremes[::2], extremes[1::2], strict=True):
        low = np.quantile(minima, low_quantile, axis=0)
        high = np.quantile(maxima, high_quantile, axis=0)
        bounds = np.stack([low, high])
        if not (name.endswith("down") and bounds.max() > MAX_QUANTISED_ACTIVATION):
            ranges[name] = bounds.astype(np.float16)
    return ranges, [output[0] for output in outputs]
