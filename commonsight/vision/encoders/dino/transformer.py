"""DINOv2's weights and forward pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from commonsight.base.arrays import Floats
from commonsight.vision.encoders.base import Checkpoint
from commonsight.vision.encoders.engines.operations import (
    HEAD_SIZE,
    Layers,
    Operations,
    Tensor,
    apply_block,
    read_layer,
    read_layers_after_norm,
    read_patch_layer,
)

PATCH_SIDE = 14  # in pixels
PREFIX_TOKEN_COUNT = 5  # the class token and four registers precede the patch tokens
BLOCK_COUNT = 12


@dataclass(frozen=True)
class Weights:
    """DINOv2's weights, with the pixel normalisation and all gains folded into the linear layers."""

    layers: Layers
    prefix_tokens: Floats  # (1, PREFIX_TOKEN_COUNT, width)
    position_embedding: Floats  # (rows, columns, width), on the training grid
    gain: Floats  # (width,), of the final layer normalisation
    shift: Floats

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Weights:
        """Read and fold the tensors of a `checkpoint` in the transformers library's format."""

        def read_scaled_layer(name: str, scale_name: str) -> tuple[Floats, Floats]:
            matrix, bias = read_layer(checkpoint, name)
            gain = checkpoint[f"{scale_name}.lambda1"]
            return matrix * gain[:, None], bias * gain

        layers = {"embed": read_patch_layer(checkpoint, "embeddings.patch_embeddings.projection")}
        for index in range(BLOCK_COUNT):
            prefix = f"encoder.layer.{index}"
            projection_names = (
                f"{prefix}.attention.attention.{projection}" for projection in ("query", "key", "value")
            )
            layers[f"{index}.qkv"] = read_layers_after_norm(checkpoint, f"{prefix}.norm1", *projection_names)
            layers[f"{index}.out"] = read_scaled_layer(
                f"{prefix}.attention.output.dense", f"{prefix}.layer_scale1"
            )
            layers[f"{index}.up"] = read_layers_after_norm(checkpoint, f"{prefix}.norm2", f"{prefix}.mlp.fc1")
            layers[f"{index}.down"] = read_scaled_layer(f"{prefix}.mlp.fc2", f"{prefix}.layer_scale2")
        positions = checkpoint["embeddings.position_embeddings"]
        prefix_tokens = [
            checkpoint["embeddings.cls_token"] + positions[:, :1],
            checkpoint["embeddings.register_tokens"],
        ]
        side = round((positions.shape[1] - 1) ** 0.5)
        grid = positions[0, 1:].reshape(side, side, -1)
        return cls(layers, np.concatenate(prefix_tokens, axis=1), grid, *read_layer(checkpoint, "layernorm"))


@dataclass(frozen=True)
class Transformer:
    """DINOv2 as an `operations.Architecture`."""

    weights: Weights
    affinity_heads: tuple[int, ...]

    shared_input_count = 1

    @property
    def layers(self) -> Layers:
        """The linear layers of `weights`."""
        return self.weights.layers

    @property
    def inputs(self) -> list[tuple[int, int, Any]]:
        """The shapes and dtypes of the patch pixels and of the position embedding."""
        return [(-1, 3 * PATCH_SIDE**2, np.int8), (-1, len(self.weights.gain), np.float32)]

    def forward(self, ops: Operations, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the final tokens, and two attention maps from the last block.

        Per image, the shapes are (token_count, width) for the tokens, (1, token_count) for the class token's
        attention averaged over all heads, and (patch_count, token_count) for the patches' attention averaged
        over `affinity_heads`.
        """
        weights = self.weights
        pixels, positions = inputs
        prefix = ops.create_constant(weights.prefix_tokens)
        tokens = ops.prepend_tokens(prefix, ops.apply_linear("embed", pixels) + positions)
        for index in range(BLOCK_COUNT):
            tokens, queries, keys = apply_block(ops, index, tokens, approximate=False)
        all_heads = list(range(len(weights.gain) // HEAD_SIZE))
        return (
            ops.normalize(tokens) * ops.create_constant(weights.gain) + ops.create_constant(weights.shift),
            ops.compute_attention(queries, keys, all_heads, slice(0, 1)),
            ops.compute_attention(queries, keys, list(self.affinity_heads), slice(PREFIX_TOKEN_COUNT, 2**30)),
        )
