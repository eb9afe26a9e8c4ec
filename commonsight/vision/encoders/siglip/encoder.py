"""Embed images and texts with SigLIP 2."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image
from safetensors.numpy import load
lazy from sentencepiece import SentencePieceProcessor

from commonsight.base.arrays import Floats, Ints, normalize_vectors
from commonsight.vision.encoders.base import Checkpoint, CheckpointLoader, Identity
from commonsight.vision.encoders.engines import create_network
from commonsight.vision.encoders.engines.operations import Network
from commonsight.vision.encoders.siglip.towers import (
    IMAGE_SIDE,
    TEXT_LENGTH,
    AttentionPooling,
    ImageTower,
    TextTower,
    extract_patch_pixels,
)

IDENTITY = Identity(
    "google/siglip2-base-patch16-224",
    "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "224 by 224, base.safetensors",
)
DOWNLOAD_MEGABYTES = 1_500
TOKENIZER_FILE = "tokenizer.model"
PROMPT = "this is a photo of {}."
# The calibration holds a copy of this tensor, to verify that it matches the loaded checkpoint.
CHECKED_TENSOR = "vision_model.post_layernorm.weight"
DIMENSIONS = 768
_TEXT_BATCH_SIZE = 16  # Larger batches take more memory.

_load_lock = threading.Lock()


@dataclass(frozen=True)
class Siglip:
    """SigLIP's configuration. It is cheap to send with a task: each tower is loaded on first use."""

    device: str
    checkpoints: CheckpointLoader

    identity = IDENTITY
    side = IMAGE_SIDE

    def load_checkpoint(self) -> Checkpoint:
        """Load the published checkpoint, downloading it if necessary."""
        return self.checkpoints.load(IDENTITY, {CHECKED_TENSOR: load_calibration()[CHECKED_TENSOR]})

    def encode(self, images: Iterable[Image.Image]) -> Iterator[Floats]:
        """Yield a unit vector, (DIMENSIONS,), for each of `images`."""
        with _load_lock:
            network, pooling = _load_image_tower(self)
        inputs = ((extract_patch_pixels(image),) for image in images)
        return (pooling(tokens) for (tokens,) in network(inputs))

    def encode_text(self, texts: Sequence[str]) -> Floats:
        """Return unit vectors, (text_count, DIMENSIONS), of each of `texts` inserted into PROMPT."""
        with _load_lock:
            tower, tokenizer = _load_text_tower(self)
        ids = tokenize_texts(tokenizer, texts)
        starts = range(0, len(ids), _TEXT_BATCH_SIZE)
        return np.concatenate([tower(ids[start : start + _TEXT_BATCH_SIZE]) for start in starts])


def tokenize_texts(tokenizer: Any, texts: Sequence[str]) -> Ints:
    """Return the token ids, (text_count, TEXT_LENGTH), of PROMPT filled with each text in lower case."""
    ids = np.full((len(texts), TEXT_LENGTH), tokenizer.pad_id())
    for row, text in zip(ids, texts, strict=True):
        words = " ".join(text.lower().replace("_", " ").split())
        tokens = [*tokenizer.encode(PROMPT.format(words))[: TEXT_LENGTH - 1], tokenizer.eos_id()]
        row[: len(tokens)] = tokens
    return ids


@cache
def load_calibration() -> dict[str, Floats]:
    """Load the int8 ranges, which ship with the package."""
    return load(files(__package__).joinpath("base.safetensors").read_bytes())


@cache
def load_vocabulary() -> tuple[list[str], Floats]:
    """Load the shipped nouns, most frequent first, and their unit vectors, (word_count, DIMENSIONS)."""
    directory = files(__package__)
    vectors = load(directory.joinpath("vocabulary.safetensors").read_bytes())["vectors"]
    words = directory.joinpath("vocabulary.txt").read_text("utf-8").splitlines()
    return words, normalize_vectors(vectors)


@lru_cache(maxsize=1)
def _load_image_tower(encoder: Siglip) -> tuple[Network, AttentionPooling]:
    checkpoint = encoder.load_checkpoint()
    network = create_network(encoder.device, ImageTower(checkpoint), load_calibration())
    return network, AttentionPooling(checkpoint)


@lru_cache(maxsize=1)
def _load_text_tower(encoder: Siglip) -> tuple[TextTower, Any]:
    tower = TextTower(encoder.load_checkpoint())
    return tower, SentencePieceProcessor(model_proto=encoder.checkpoints.read(IDENTITY, TOKENIZER_FILE))
