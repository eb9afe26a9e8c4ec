"""SigLIP's image and text towers, built from a checkpoint in the transformers library's format."""

import numpy as np
from PIL import Image

from commonsight.base.arrays import Array, Floats, Ints, normalize_vectors
from commonsight.vision.encoders.base import Checkpoint
from commonsight.vision.encoders.engines.numpy_operations import NumpyOperations, compute_softmax
from commonsight.vision.encoders.engines.operations import (
    HEAD_SIZE,
    Layers,
    Operations,
    Tensor,
    apply_block,
    read_layer,
    read_layers_after_norm,
)

BLOCK_COUNT = 12
IMAGE_SIDE = 224  # in pixels
PATCH_SIDE = 16
TEXT_LENGTH = 64  # in tokens; every text is truncated or padded to it
# This matrix is half of the checkpoint, and a text needs only a few of its rows.
TOKEN_EMBEDDING = "text_model.embeddings.token_embedding.weight"


def _read_block_layers(checkpoint: Checkpoint, tower: str) -> Layers:
    layers = {}
    for index in range(BLOCK_COUNT):
        prefix = f"{tower}.encoder.layers.{index}"
        projection_names = (f"{prefix}.self_attn.{projection}_proj" for projection in "qkv")
        layers[f"{index}.qkv"] = read_layers_after_norm(
            checkpoint, f"{prefix}.layer_norm1", *projection_names
        )
        layers[f"{index}.out"] = read_layer(checkpoint, f"{prefix}.self_attn.out_proj")
        layers[f"{index}.up"] = read_layers_after_norm(
            checkpoint, f"{prefix}.layer_norm2", f"{prefix}.mlp.fc1"
        )
        layers[f"{index}.down"] = read_layer(checkpoint, f"{prefix}.mlp.fc2")
    return layers


def extract_patch_pixels(image: Image.Image) -> Array:
    """Resize `image` to a square, and return its pixels minus 128 as int8, (patch_count, 3 × PATCH_SIDE²)."""
    resized = image.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BILINEAR)
    pixels: Array = np.asarray(resized) ^ np.uint8(128)  # Viewed as int8, this subtracts 128.
    grid_side = IMAGE_SIDE // PATCH_SIDE
    patches = pixels.view(np.int8).reshape(grid_side, PATCH_SIDE, grid_side, -1).swapaxes(1, 2)
    return patches.reshape(-1, 3 * PATCH_SIDE**2)


class ImageTower:
    """The image tower without its pooling head, as an `operations.Architecture`."""

    inputs = ((-1, 3 * PATCH_SIDE**2, np.int8),)
    shared_input_count = 0

    def __init__(self, checkpoint: Checkpoint) -> None:
        kernel, bias = read_layer(checkpoint, "vision_model.embeddings.patch_embedding")
        kernel = kernel.transpose(0, 2, 3, 1).reshape(len(bias), -1) / np.float32(127.5)
        # The input is pixel - 128, where the published network takes (pixel - 127.5) / 127.5.
        bias = bias + kernel.sum(axis=1) / 2
        self.layers = _read_block_layers(checkpoint, "vision_model") | {"embed": (kernel, bias)}
        self._positions = checkpoint["vision_model.embeddings.position_embedding.weight"]

    def forward(self, ops: Operations, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the normalised final tokens, (batch, patch_count, width), of the patch pixels."""
        tokens = ops.apply_linear("embed", inputs[0]) + ops.create_constant(self._positions)
        for index in range(BLOCK_COUNT):
            tokens = apply_block(ops, index, tokens, approximate=True)[0]
        return (ops.normalize(tokens),)


class AttentionPooling:
    """The attention pooling head, which reduces an image's tokens to one vector.

    There is only one query, so it is folded into the key matrix, and the value matrix is applied after
    pooling. No per-token key or value is computed.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        prefix = "vision_model.head"
        self._gain, self._shift = read_layer(checkpoint, "vision_model.post_layernorm")
        queries, keys, values = np.split(checkpoint[f"{prefix}.attention.in_proj_weight"], 3)
        query_bias, _, self._value_bias = np.split(checkpoint[f"{prefix}.attention.in_proj_bias"], 3)
        query = (queries @ checkpoint[f"{prefix}.probe"].ravel() + query_bias).reshape(-1, HEAD_SIZE)
        head_keys = keys.reshape(len(query), HEAD_SIZE, -1)
        self._score_matrix = np.einsum("hd,hdw->hw", query * HEAD_SIZE**-0.5, head_keys)
        self._value_matrix = values.reshape(len(query), HEAD_SIZE, -1)
        layers = {
            "out": read_layer(checkpoint, f"{prefix}.attention.out_proj"),
            "up": read_layers_after_norm(checkpoint, f"{prefix}.layernorm", f"{prefix}.mlp.fc1"),
            "down": read_layer(checkpoint, f"{prefix}.mlp.fc2"),
        }
        self._ops = NumpyOperations(layers)

    def __call__(self, tokens: Floats) -> Floats:
        """Return the unit vector, (width,), of one image's `tokens`, (patch_count, width)."""
        ops = self._ops
        tokens = tokens * self._gain + self._shift
        head_means = compute_softmax(self._score_matrix @ tokens.T) @ tokens
        attended = (self._value_matrix @ head_means[:, :, None]).ravel() + self._value_bias
        pooled = ops.apply_linear("out", attended)
        hidden = ops.apply_gelu(ops.apply_linear("up", ops.normalize(pooled)), approximate=True)
        return normalize_vectors(pooled + ops.apply_linear("down", hidden))


class TextTower:
    """The text tower, which runs in NumPy."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        head = read_layers_after_norm(checkpoint, "text_model.final_layer_norm", "text_model.head")
        self._ops = NumpyOperations(_read_block_layers(checkpoint, "text_model") | {"head": head})
        self._checkpoint = checkpoint
        self._positions = checkpoint["text_model.embeddings.position_embedding.weight"]

    def __call__(self, ids: Ints) -> Floats:
        """Return unit vectors, (text_count, width), from the last token of each row of `ids`."""
        token_embeddings = self._checkpoint.read_rows(TOKEN_EMBEDDING, ids.ravel())
        tokens = token_embeddings.reshape(*ids.shape, -1) + self._positions
        for index in range(BLOCK_COUNT):
            tokens = apply_block(self._ops, index, tokens, approximate=True)[0]
        return normalize_vectors(self._ops.apply_linear("head", self._ops.normalize(tokens[:, -1])))
