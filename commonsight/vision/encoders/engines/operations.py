"""The tensor operations that every engine implements, so that each network is defined only once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np

from commonsight.base.arrays import Array, Floats
from commonsight.vision.encoders.base import Checkpoint

type Tensor = Any  # an OpenVINO node, a torch tensor or a NumPy array. All support + and *
type Input = tuple[Array, ...]  # one image's pixels, followed by any other input arrays
type Output = tuple[Floats, ...]  # the results of `Architecture.forward` for one image
type Network = Callable[[Iterable[Input]], Iterator[Output]]
type Layers = dict[str, tuple[Floats, Floats]]  # by name: a matrix (output_size, input_size) and a bias

READ_AHEAD_COUNT = 128  # images that are grouped by shape. More give larger batches, and take more memory
HEAD_SIZE = 64  # the dimensions of an attention head in DINOv2 and SigLIP
LAYER_NORM_EPSILON = 1e-6
# ImageNet's channel means and standard deviations, with which DINOv2 and SAM normalise pixels.
PIXEL_MEAN = np.array([0.485, 0.456, 0.406]) * 255
PIXEL_STD = np.array([0.229, 0.224, 0.225]) * 255


class BlockOperations(Protocol):
    """The operations of a transformer block.

    Tokens have shape (batch, token_count, width), and heads (batch, head_count, token_count, HEAD_SIZE).
    """

    def apply_linear(self, name: str, tokens: Tensor) -> Tensor:
        """Apply the linear layer called `name` to `tokens`."""

    def normalize(self, tokens: Tensor) -> Tensor:
        """Apply layer normalisation to `tokens`, without gain or shift."""

    def apply_gelu(self, tokens: Tensor, approximate: bool) -> Tensor:
        """Apply GELU to `tokens`: the tanh approximation if `approximate`, else the exact function."""

    def split_heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split `qkv`, (batch, token_count, 3 × width), into query, key and value heads."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Apply scaled dot-product attention to heads, and concatenate the results into tokens."""


class Operations(BlockOperations, Protocol):
    """All the operations that an image network uses."""

    def create_constant(self, array: Floats) -> Tensor:
        """Convert `array` to a tensor."""

    def prepend_tokens(self, prefix: Tensor, tokens: Tensor) -> Tensor:
        """Concatenate `prefix`, (1, prefix_count, width), and the patch `tokens` of each image."""

    def compute_attention(self, queries: Tensor, keys: Tensor, heads: list[int], rows: slice) -> Tensor:
        """Return the attention weights of the query `rows` over all keys, averaged over `heads`."""

    def attend_multihead(self, head_count: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Apply attention to tokens, split into `head_count` heads of any size. Return tokens."""

    def apply_relu(self, tokens: Tensor) -> Tensor:
        """Apply ReLU to `tokens`."""

    def reshape(self, tensor: Tensor, shape: list[int]) -> Tensor:
        """Reshape `tensor` to `shape`."""

    def reduce_max(self, tensor: Tensor, axis: int) -> Tensor:
        """Return the maximum of `tensor` along `axis`."""

    def take(self, tensor: Tensor, indices: list[int], axis: int) -> Tensor:
        """Select the entries of `tensor` at `indices` along `axis`."""

    def concatenate(self, tensors: list[Tensor], axis: int) -> Tensor:
        """Concatenate `tensors` along `axis`."""

    def compute_dot_products(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left` @ `right`ᵀ, over the last two axes."""


class Architecture(Protocol):
    """An image network: its weights, its inputs and its forward pass."""

    @property
    def layers(self) -> Layers:
        """The linear layers by name. Those of block 3 are "3.qkv", "3.out", "3.up" and "3.down"."""

    @property
    def inputs(self) -> Sequence[tuple[int, int, Any]]:
        """The row count (-1 if variable), the width and the dtype of each array of an `Input`."""

    @property
    def shared_input_count(self) -> int:
        """The number of trailing inputs that are the same array object for all images of one shape."""

    def forward(self, ops: Operations, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Compute the outputs for a batch of `inputs`, using `ops`."""


def apply_block(
    ops: BlockOperations, block_index: int, tokens: Tensor, approximate: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply transformer block `block_index` to `tokens`. Return the new tokens, the queries and the keys."""
    queries, keys, values = ops.split_heads(ops.apply_linear(f"{block_index}.qkv", ops.normalize(tokens)))
    tokens = tokens + ops.apply_linear(f"{block_index}.out", ops.attend(queries, keys, values))
    hidden = ops.apply_gelu(ops.apply_linear(f"{block_index}.up", ops.normalize(tokens)), approximate)
    return tokens + ops.apply_linear(f"{block_index}.down", hidden), queries, keys


def read_layer(checkpoint: Checkpoint, name: str) -> tuple[Floats, Floats]:
    """Return the weight and bias of the layer called `name` in `checkpoint`."""
    return checkpoint[f"{name}.weight"], checkpoint[f"{name}.bias"]


def read_patch_layer(checkpoint: Checkpoint, name: str) -> tuple[Floats, Floats]:
    """Read the patch convolution `name` as a linear layer, with the pixel normalisation folded in."""
    kernel, bias = read_layer(checkpoint, name)
    kernel = kernel.transpose(0, 2, 3, 1) / PIXEL_STD
    # Pixels have 128 subtracted, which keeps them exact in bf16 and the sums small.
    return kernel.reshape(len(bias), -1), bias + (kernel * (128 - PIXEL_MEAN)).sum(axis=(1, 2, 3))


def read_layers_after_norm(checkpoint: Checkpoint, norm_name: str, *names: str) -> tuple[Floats, Floats]:
    """Read and concatenate the layers `names`, folding in the gain and shift of the preceding `norm_name`."""
    matrix, bias = map(np.concatenate, zip(*(read_layer(checkpoint, name) for name in names), strict=True))
    gain, shift = read_layer(checkpoint, norm_name)
    bias += matrix @ shift
    matrix *= gain
    return matrix, bias


def run_in_batches(
    run: Callable[[list[Input]], Iterable[Output]], inputs: Iterable[Input]
) -> Iterator[Output]:
    """Yield the output for each of `inputs`, in order, calling `run` on batches of equal patch count.

    A GPU processes such a batch at once, and OpenVINO is slower whenever the input shape changes.
    """
    inputs = iter(inputs)
    while window := list(islice(inputs, READ_AHEAD_COUNT)):
        indices_by_patch_count = defaultdict(list)
        for index, (pixels, *_) in enumerate(window):
            indices_by_patch_count[len(pixels)].append(index)
        outputs: dict[int, Output] = {}
        for indices in indices_by_patch_count.values():
            outputs.update(zip(indices, run([window[index] for index in indices]), strict=True))
        yield from (outputs.pop(index) for index in range(len(window)))
