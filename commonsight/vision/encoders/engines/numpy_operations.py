"""Run transformer blocks in NumPy. With no compilation, this is the fastest engine for a few short inputs."""

import numpy as np

from commonsight.base.arrays import Floats
from commonsight.vision.encoders.engines.operations import HEAD_SIZE, LAYER_NORM_EPSILON, Layers


class NumpyOperations:
    """Implements `operations.BlockOperations` on NumPy arrays."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers

    def apply_linear(self, name: str, tokens: Floats) -> Floats:
        matrix, bias = self._layers[name]
        return (tokens.reshape(-1, tokens.shape[-1]) @ matrix.T + bias).reshape(*tokens.shape[:-1], -1)

    def normalize(self, tokens: Floats) -> Floats:
        centred: Floats = tokens - tokens.mean(axis=-1, keepdims=True)
        return np.asarray(centred / np.sqrt(centred.var(axis=-1, keepdims=True) + LAYER_NORM_EPSILON))

    def apply_gelu(self, tokens: Floats, approximate: bool) -> Floats:
        assert approximate, "only the tanh approximation is implemented"
        return tokens * (0.5 + 0.5 * np.tanh(tokens * (0.7978846 + 0.0356774 * tokens * tokens)))

    def split_heads(self, qkv: Floats) -> tuple[Floats, Floats, Floats]:
        queries, keys, values = qkv.reshape(*qkv.shape[:2], 3, -1, HEAD_SIZE).transpose(2, 0, 3, 1, 4)
        return queries, keys, values

    def attend(self, queries: Floats, keys: Floats, values: Floats) -> Floats:
        heads = compute_softmax(queries @ keys.swapaxes(2, 3) * HEAD_SIZE**-0.5) @ values
        return heads.swapaxes(1, 2).reshape(len(heads), heads.shape[2], -1)


def compute_softmax(scores: Floats) -> Floats:
    """Return the softmax of `scores` over the last axis. Importing SciPy's takes longer than a search."""
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
