"""Run SAM on images and prompts, and return its masks."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.special import expit

from commonsight.base.arrays import Array, Floats
from commonsight.vision.encoders.base import Checkpoint, CheckpointLoader, Identity
from commonsight.vision.encoders.engines import create_network
from commonsight.vision.encoders.engines.operations import PIXEL_MEAN, Network
from commonsight.vision.encoders.sam.network import (
    KERNEL_SIDE,
    STRIDE,
    WIDTH,
    Sam,
    compute_token_order,
    encode_positions,
)

IDENTITY = Identity("facebook/sam2.1-hiera-tiny", "de431c4043854a71d8101e17995dfe596bf101a5", "square")
DOWNLOAD_MEGABYTES = 156

_load_lock = threading.Lock()


class Segments(NamedTuple):
    """SAM's masks for one image, several per prompt. Each is a square map that covers the whole image."""

    logits: Floats  # (prompt_count, mask_count, side, side)
    predicted_iou: Floats  # (prompt_count, mask_count): SAM's estimate of each mask's IoU


@dataclass(frozen=True)
class Segmenter:
    """SAM's configuration. It is cheap to send with a task: the network is loaded on first use."""

    device: str
    checkpoints: CheckpointLoader
    side: int  # in pixels, a multiple of 64
    prompt_count: int  # per image

    def load_checkpoint(self) -> Checkpoint:
        """Load the published checkpoint, downloading it if necessary."""
        return self.checkpoints.load(IDENTITY, {"prompt_encoder.point_embed.weight": None})

    def segment(self, images: Sequence[Image.Image], prompts: Sequence[Floats]) -> Iterator[Segments]:
        """Yield the masks of each of `images` for its `prompts`, (prompt_count, 4).

        A prompt is x0, y0, x1, y1 as fractions of the width and height. A box of zero size is a point.
        """
        with _load_lock:
            network, checkpoint = _load_network(self)
        order = compute_token_order(self.side // 32, 3)
        mask_side = self.side // STRIDE
        inputs = (
            (
                _extract_patches(image, self.side)[order],
                _encode_prompts(checkpoint, image_prompts + 0.5 / self.side),
            )
            for image, image_prompts in zip(images, prompts, strict=True)
        )
        for masks, iou_logits in network(inputs):
            logits = masks.take(np.argsort(order), axis=2).reshape(*masks.shape[:2], mask_side, mask_side)
            yield Segments(logits, expit(iou_logits[:, 0]))


@lru_cache(maxsize=1)
def _load_network(segmenter: Segmenter) -> tuple[Network, Checkpoint]:
    checkpoint = segmenter.load_checkpoint()
    architecture = Sam(checkpoint, segmenter.side, segmenter.prompt_count)
    return create_network(segmenter.device, architecture, {}), checkpoint


def _extract_patches(image: Image.Image, side: int) -> Array:
    """Pad `image` with the mean colour. Return its overlapping patches in row-major order, minus 128."""
    padded = Image.new("RGB", (side + KERNEL_SIDE - 1,) * 2, tuple(round(level) for level in PIXEL_MEAN))
    padded.paste(image.resize((side, side), Image.Resampling.BILINEAR), (KERNEL_SIDE // 2,) * 2)
    pixels = (np.asarray(padded) ^ np.uint8(128)).view(np.int8)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (KERNEL_SIDE, KERNEL_SIDE, 3))
    patches = windows[::STRIDE, ::STRIDE]
    return patches.reshape(-1, 3 * KERNEL_SIDE**2)


def _encode_prompts(checkpoint: Checkpoint, prompts: Floats) -> Floats:
    """Return the decoder's input tokens for `prompts`, with shape (prompt_count × PROMPT_LENGTH, WIDTH)."""
    output_tokens = [
        checkpoint[f"mask_decoder.{name}.weight"] for name in ("obj_score_token", "iou_token", "mask_tokens")
    ]
    _, foreground_label, top_left_label, bottom_right_label = checkpoint["prompt_encoder.point_embed.weight"]
    [padding] = checkpoint["prompt_encoder.not_a_point_embed.weight"]
    corner_encodings = encode_positions(checkpoint, prompts.reshape(-1, 2, 2))
    tokens = []
    for prompt, (top_left, bottom_right) in zip(prompts, corner_encodings, strict=True):
        is_point = (prompt[:2] == prompt[2:]).all()
        if is_point:
            point_tokens = [top_left + foreground_label, padding]
        else:
            point_tokens = [top_left + top_left_label, bottom_right + bottom_right_label]
        tokens += [*output_tokens, *point_tokens, padding]
    return np.vstack(tokens).reshape(-1, WIDTH)
