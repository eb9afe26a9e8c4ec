"""Run a network on a GPU with torch, in batches."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from commonsight.base.arrays import Floats
from commonsight.vision.encoders.engines.operations import (
    HEAD_SIZE,
    LAYER_NORM_EPSILON,
    Architecture,
    Input,
    Output,
    Tensor,
    run_in_batches,
)

# Excludes cuDNN's attention, which compiles a plan for each new shape.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Network:
    """Implements `Operations` in torch, in float16 on a GPU and in float32 on torch's CPU device."""

    def __init__(self, architecture: Architecture, device: str) -> None:
        self._architecture = architecture
        self._device = device
        self._dtype = torch.float32 if device == "cpu" else torch.float16
        self._device_constants: dict[int, tuple[Floats, Tensor]] = {}

    def __call__(self, inputs: Iterable[Input]) -> Iterator[Output]:
        return run_in_batches(self._run_batch, inputs)

    def _run_batch(self, batch: list[Input]) -> Iterable[Output]:
        inputs = list(zip(*batch, strict=True))
        unshared_count = len(inputs) - self._architecture.shared_input_count
        tensors = []
        for arrays in inputs[:unshared_count]:
            tensors.append(torch.from_numpy(np.stack(arrays)).to(self._device).to(self._dtype))
        for arrays in inputs[unshared_count:]:
            tensors.append(torch.stack([self.create_constant(array) for array in arrays]))
        with torch.inference_mode(), sdpa_kernel(ATTENTION_BACKENDS):
            outputs = self._architecture.forward(self, *tensors)
        return zip(*(output.float().cpu().numpy() for output in outputs), strict=True)

    def create_constant(self, array: Floats) -> Tensor:
        """Return `array` on the device. It is copied once, and referenced so that its `id` is not reused."""
        if id(array) not in self._device_constants:
            tensor = torch.tensor(array, dtype=self._dtype, device=self._device)
            self._device_constants[id(array)] = array, tensor
        return self._device_constants[id(array)][1]

    def apply_linear(self, name: str, tokens: Tensor) -> Tensor:
        return functional.linear(tokens, *map(self.create_constant, self._architecture.layers[name]))

    def normalize(self, tokens: Tensor) -> Tensor:
        return functional.layer_norm(tokens, tokens.shape[-1:], eps=LAYER_NORM_EPSILON)

    def apply_gelu(self, tokens: Tensor, approximate: bool) -> Tensor:
        return functional.gelu(tokens, approximate="tanh" if approximate else "none")

    def prepend_tokens(self, prefix: Tensor, tokens: Tensor) -> Tensor:
        return torch.cat([prefix.expand(len(tokens), -1, -1), tokens], dim=1)

    def split_heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = qkv.unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        return queries, keys, values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)

    def compute_attention(self, queries: Tensor, keys: Tensor, heads: list[int], rows: slice) -> Tensor:
        scores = queries[:, heads, rows].float() @ keys[:, heads].float().transpose(2, 3)
        return (scores * HEAD_SIZE**-0.5).softmax(dim=3).mean(dim=1)

    def attend_multihead(self, head_count: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return self.attend(
            *(tensor.unflatten(2, (head_count, -1)).transpose(1, 2) for tensor in (queries, keys, values))
        )

    def apply_relu(self, tokens: Tensor) -> Tensor:
        return functional.relu(tokens)

    def reshape(self, tensor: Tensor, shape: list[int]) -> Tensor:
        return tensor.reshape(shape)

    def reduce_max(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.amax(dim=axis)

    def take(self, tensor: Tensor, indices: list[int], axis: int) -> Tensor:
        leading_axes = [slice(None)] * axis
        return tensor[(*leading_axes, indices)]

    def concatenate(self, tensors: list[Tensor], axis: int) -> Tensor:
        return torch.cat(tensors, dim=axis)

    def compute_dot_products(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right.transpose(-1, -2)
