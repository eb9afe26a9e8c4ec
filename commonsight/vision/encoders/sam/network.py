"""SAM 2.1's image encoder (Hiera) and mask decoder, for a fixed number of prompts.

Tokens are ordered by `compute_token_order`, in which every attention window and every 2×2 pooling block is
contiguous. Windowing, pooling and upsampling are therefore reshapes.
"""

from typing import Any

import numpy as np
lazy import cv2

from commonsight.base.arrays import Floats, Ints
from commonsight.vision.encoders.base import Checkpoint
from commonsight.vision.encoders.engines.operations import (
    Layers,
    Operations,
    Tensor,
    read_layer,
    read_layers_after_norm,
    read_patch_layer,
)

STRIDE = 4  # between patches, in pixels
KERNEL_SIDE = 7  # the side of a patch, in pixels
MASK_COUNT = 4  # per prompt: one for an unambiguous prompt, and three alternatives for an ambiguous one
PROMPT_LENGTH = 2 + MASK_COUNT + 3  # per prompt: two score tokens, the mask tokens, and three point tokens
WIDTH = 256  # of the decoder

_STAGES = (0, 1, 1, 2, 2, 2, 2, 2, 2, 2, 3, 3)  # the stage of each block
_GLOBAL_BLOCKS = (5, 7, 9)  # the blocks with global attention
_ENCODER_HEAD_SIZE = 96  # the dimensions of an attention head
_DECODER_HEAD_COUNT = 8
_BACKBONE = "vision_encoder.backbone"
_FINAL_ATTENTION = "transformer.final_attn_token_to_image"
_DECODER_NORMS = [
    *(f"transformer.layers.{index}.layer_norm{norm}" for index in range(2) for norm in range(1, 5)),
    "transformer.layer_norm_final_attn",
    "upscale_layer_norm",
]


def compute_token_order(cell_count: int, level_count: int) -> Ints:
    """Return the row-major indices of a square grid, ordered by quadrant, then cell, then nested 2×2 block.

    The grid has `cell_count` cells per side, and each cell has 2^`level_count` tokens per side.
    """
    axis_shape = (2, cell_count // 2, *[2] * level_count)
    axes = [axis + dimension * len(axis_shape) for axis in range(len(axis_shape)) for dimension in (0, 1)]
    indices = np.arange((cell_count << level_count) ** 2)
    return indices.reshape(*axis_shape, *axis_shape).transpose(axes).ravel()


def encode_positions(checkpoint: Checkpoint, points: Floats) -> Floats:
    """Return the Fourier features, (..., WIDTH), of `points`, (..., 2), given as x and y from 0 to 1."""
    angles = 2 * np.pi * (2 * points - 1) @ checkpoint["shared_image_embedding.positional_embedding"]
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=-1, dtype=np.float32)


class Sam:
    """SAM as an `operations.Architecture`, for square images whose `side` is a multiple of 64.

    The last two stages have four windows at any `side`. At 448 the windows have their published sizes.
    """

    shared_input_count = 0

    def __init__(self, checkpoint: Checkpoint, side: int, prompt_count: int) -> None:
        self._cell_count = side // 32
        self._prompt_count = prompt_count
        self.layers = _read_encoder_layers(checkpoint) | _read_decoder_layers(checkpoint)
        self.inputs: list[tuple[int, int, Any]] = [
            ((side // STRIDE) ** 2, 3 * KERNEL_SIDE**2, np.int8),
            (prompt_count * PROMPT_LENGTH, WIDTH, np.float32),
        ]
        centres = (np.indices((side // 16,) * 2).reshape(2, -1).T[:, ::-1] + 0.5) / (side // 16)
        position_embedding = _read_position_embedding(checkpoint, side // STRIDE)
        self._constants = {
            "patches": position_embedding[compute_token_order(self._cell_count, 3)],
            "image": encode_positions(checkpoint, centres[compute_token_order(self._cell_count, 1)]),
            "prompts": np.zeros((prompt_count, 1, 1), np.float32),
        }
        for name in _DECODER_NORMS:
            gain, shift = read_layer(checkpoint, f"mask_decoder.{name}")
            self._constants[f"{name}.gain"] = gain
            self._constants[f"{name}.shift"] = shift

    def forward(self, ops: Operations, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return each prompt's mask logits, at a stride of STRIDE, and the logits of their predicted IoUs."""
        pixels, prompts = inputs
        image, middle, fine = self._encode(ops, pixels)
        prompts = ops.reshape(prompts, [-1, self._prompt_count, PROMPT_LENGTH, WIDTH])
        tokens, image = self._decode(ops, prompts, image)

        token_count = 4 * self._cell_count**2
        image = ops.apply_linear("up1", image)
        image = ops.reshape(image, [-1, self._prompt_count, 4 * token_count, 64]) + middle
        image = ops.apply_gelu(self._apply_norm(ops, "upscale_layer_norm", image), False)
        image = ops.apply_linear("up2", image)
        image = ops.reshape(image, [-1, self._prompt_count, 16 * token_count, 32]) + fine
        filters = [
            _apply_mlp(ops, f"output_hypernetworks_mlps.{index}", ops.take(tokens, [2 + index], 2))
            for index in range(MASK_COUNT)
        ]
        masks = ops.compute_dot_products(ops.concatenate(filters, 2), ops.apply_gelu(image, False))
        return masks, _apply_mlp(ops, "iou_prediction_head", ops.take(tokens, [1], 2))

    def _encode(self, ops: Operations, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the feature maps at strides 16, 8 and 4, each of shape (batch, 1, token_count, width)."""
        tokens = ops.apply_linear("embed", pixels) + ops.create_constant(self._constants["patches"])
        counts = [self._cell_count**2 * 4 ** (3 - stage) for stage in range(4)]  # tokens in each stage
        stage_outputs = {}
        window_sizes = 64, 16, counts[2] // 4, counts[3] // 4
        for index, (previous_stage, stage) in enumerate(zip((0, *_STAGES), _STAGES, strict=False)):
            window_size = counts[previous_stage] if index in _GLOBAL_BLOCKS else window_sizes[previous_stage]
            width = _ENCODER_HEAD_SIZE << stage
            normalised = ops.normalize(tokens)
            queries, keys, values = (
                ops.apply_linear(f"{index}.{projection}", normalised) for projection in "qkv"
            )
            if stage > previous_stage:
                tokens, queries = (
                    ops.reduce_max(ops.reshape(tensor, [-1, counts[stage], 4, width]), 2)
                    for tensor in (ops.apply_linear(f"{index}.skip", normalised), queries)
                )
            attended = ops.attend_multihead(
                width // _ENCODER_HEAD_SIZE,
                ops.reshape(queries, [-1, window_size // 4 ** (stage - previous_stage), width]),
                *(ops.reshape(tensor, [-1, window_size, width]) for tensor in (keys, values)),
            )
            attended = ops.reshape(attended, [-1, counts[stage], width])
            tokens = tokens + ops.apply_linear(f"{index}.out", attended)
            hidden = ops.apply_gelu(ops.apply_linear(f"{index}.up", ops.normalize(tokens)), False)
            tokens = tokens + ops.apply_linear(f"{index}.down", hidden)
            stage_outputs[stage] = tokens

        fine, middle, image, coarse = (
            ops.apply_linear(f"neck.{stage}", stage_outputs[stage]) for stage in range(4)
        )
        image = ops.reshape(image, [-1, counts[3], 4, WIDTH]) + ops.reshape(coarse, [-1, counts[3], 1, WIDTH])
        return (
            ops.reshape(image, [-1, 1, counts[2], WIDTH]),
            ops.reshape(middle, [-1, 1, counts[1], 64]),
            ops.reshape(fine, [-1, 1, counts[0], 32]),
        )

    def _decode(self, ops: Operations, prompts: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        """Run the two-way transformer, where prompts and `image` attend to each other. Return both."""
        image_positions = ops.create_constant(self._constants["image"])
        token_count = 4 * self._cell_count**2
        # Adding these zeros broadcasts a tensor to one copy per prompt.
        prompt_zeros = ops.create_constant(self._constants["prompts"])

        def apply_attention(
            name: str, queries: Tensor, keys: Tensor, values: Tensor, lengths: tuple[int, int]
        ) -> Tensor:
            """Apply the attention layer `name`. `lengths` holds the numbers of queries and of keys."""
            width = len(self.layers[f"{name}.q_proj"][1])
            projected = []
            for projection, tensor, length in zip(
                "qkv", (queries, keys, values), (*lengths, lengths[1]), strict=True
            ):
                tensor = ops.apply_linear(f"{name}.{projection}_proj", tensor) + prompt_zeros
                projected.append(ops.reshape(tensor, [-1, length, width]))
            attended = ops.attend_multihead(_DECODER_HEAD_COUNT, *projected)
            attended = ops.reshape(attended, [-1, self._prompt_count, lengths[0], width])
            return ops.apply_linear(f"{name}.o_proj", attended)

        tokens = prompts
        for index in range(2):
            prefix = f"transformer.layers.{index}"
            positioned = tokens + prompts if index else tokens
            attended = apply_attention(
                f"{prefix}.self_attn", positioned, positioned, tokens, (PROMPT_LENGTH, PROMPT_LENGTH)
            )
            tokens = self._apply_norm(ops, f"{prefix}.layer_norm1", tokens + attended if index else attended)
            positioned = image + image_positions
            attended = apply_attention(
                f"{prefix}.cross_attn_token_to_image",
                tokens + prompts,
                positioned,
                image,
                (PROMPT_LENGTH, token_count),
            )
            tokens = self._apply_norm(ops, f"{prefix}.layer_norm2", tokens + attended)
            hidden = ops.apply_relu(ops.apply_linear(f"{prefix}.mlp.proj_in", tokens))
            mlp_output = ops.apply_linear(f"{prefix}.mlp.proj_out", hidden)
            tokens = self._apply_norm(ops, f"{prefix}.layer_norm3", tokens + mlp_output)
            attended = apply_attention(
                f"{prefix}.cross_attn_image_to_token",
                positioned,
                tokens + prompts,
                tokens,
                (token_count, PROMPT_LENGTH),
            )
            image = self._apply_norm(ops, f"{prefix}.layer_norm4", image + attended)
        attended = apply_attention(
            _FINAL_ATTENTION, tokens + prompts, image + image_positions, image, (PROMPT_LENGTH, token_count)
        )
        return self._apply_norm(ops, "transformer.layer_norm_final_attn", tokens + attended), image

    def _apply_norm(self, ops: Operations, name: str, tokens: Tensor) -> Tensor:
        gain, shift = (
            ops.create_constant(self._constants[f"{name}.{parameter}"]) for parameter in ("gain", "shift")
        )
        return ops.normalize(tokens) * gain + shift


def _apply_mlp(ops: Operations, name: str, token: Tensor) -> Tensor:
    """Apply the three-layer perceptron called `name` to `token`."""
    hidden = ops.apply_relu(ops.apply_linear(f"{name}.proj_in", token))
    hidden = ops.apply_relu(ops.apply_linear(f"{name}.layers.0", hidden))
    return ops.apply_linear(f"{name}.proj_out", hidden)


def _read_position_embedding(checkpoint: Checkpoint, side: int) -> Floats:
    """Return the position embedding of a row-major grid of `side`² patches, (patch_count, width)."""
    global_embedding, window_embedding = (
        checkpoint[f"{_BACKBONE}.{name}"][0] for name in ("pos_embed", "pos_embed_window")
    )
    resized = np.stack(
        [cv2.resize(channel, (side, side), interpolation=cv2.INTER_CUBIC) for channel in global_embedding]
    )
    embedding = resized + np.tile(window_embedding, (side // 8, side // 8))
    return np.ascontiguousarray(embedding.reshape(len(global_embedding), -1).T)


def _read_encoder_layers(checkpoint: Checkpoint) -> Layers:
    layers = {"embed": read_patch_layer(checkpoint, f"{_BACKBONE}.patch_embed.projection")}
    for index, (previous_stage, stage) in enumerate(zip((0, *_STAGES), _STAGES, strict=False)):
        prefix = f"{_BACKBONE}.blocks.{index}"
        matrices, biases = (
            np.split(array, 3)
            for array in read_layers_after_norm(checkpoint, f"{prefix}.layer_norm1", f"{prefix}.attn.qkv")
        )
        layers |= {f"{index}.{projection}": (matrices[i], biases[i]) for i, projection in enumerate("qkv")}
        if stage > previous_stage:
            layers[f"{index}.skip"] = read_layers_after_norm(
                checkpoint, f"{prefix}.layer_norm1", f"{prefix}.proj"
            )
        layers[f"{index}.out"] = read_layer(checkpoint, f"{prefix}.attn.proj")
        layers[f"{index}.up"] = read_layers_after_norm(
            checkpoint, f"{prefix}.layer_norm2", f"{prefix}.mlp.proj_in"
        )
        layers[f"{index}.down"] = read_layer(checkpoint, f"{prefix}.mlp.proj_out")
    for stage in range(4):
        kernel, bias = read_layer(checkpoint, f"vision_encoder.neck.convs.{3 - stage}")
        matrix = kernel[:, :, 0, 0]
        if stage < 2:  # The decoder immediately projects these maps, so fold the two layers into one.
            projection_kernel, projection_bias = read_layer(checkpoint, f"mask_decoder.conv_s{stage}")
            matrix = projection_kernel[:, :, 0, 0] @ matrix
            bias = projection_kernel[:, :, 0, 0] @ bias + projection_bias
        if stage == 2:
            bias = (
                bias
                + checkpoint["no_memory_embedding"][0, 0]
                + checkpoint["prompt_encoder.no_mask_embed.weight"][0]
            )
        layers[f"neck.{stage}"] = matrix, bias
    return layers


def _read_decoder_layers(checkpoint: Checkpoint) -> Layers:
    blocks = [f"transformer.layers.{index}" for index in range(2)]
    kinds = "self_attn", "cross_attn_token_to_image", "cross_attn_image_to_token"
    attentions = [_FINAL_ATTENTION, *(f"{prefix}.{kind}" for prefix in blocks for kind in kinds)]
    heads = ["iou_prediction_head", *(f"output_hypernetworks_mlps.{mask}" for mask in range(MASK_COUNT))]
    names = [f"{prefix}.{suffix}_proj" for prefix in attentions for suffix in "qkvo"]
    names += [f"{prefix}.mlp.{suffix}" for prefix in blocks for suffix in ("proj_in", "proj_out")]
    names += [f"{prefix}.{suffix}" for prefix in heads for suffix in ("proj_in", "layers.0", "proj_out")]
    layers = {name: read_layer(checkpoint, f"mask_decoder.{name}") for name in names}
    for index in (1, 2):  # A transposed convolution maps each token to four.
        kernel, bias = read_layer(checkpoint, f"mask_decoder.upscale_conv{index}")
        layers[f"up{index}"] = kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel)), np.tile(bias, 4)
    return layers
