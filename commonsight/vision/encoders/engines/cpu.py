"""Run a network on a CPU with OpenVINO: int8 matrix products, with bf16 between them where supported."""

import os
import platform
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from commonsight.base.arrays import Array, Floats
from commonsight.vision.encoders.engines.operations import (
    HEAD_SIZE,
    LAYER_NORM_EPSILON,
    Architecture,
    Input,
    Output,
    Tensor,
    run_in_batches,
)

# Importing OpenVINO loads its model converter, which sends telemetry. Inference does not need it.
_is_converter_blocked = sys.modules.setdefault("openvino.tools.ovc", None) is None  # type: ignore[arg-type]
import openvino as ov  # noqa: E402
import openvino.opset14 as op  # noqa: E402

if _is_converter_blocked:
    del sys.modules["openvino.tools.ovc"]

# SmoothQuant's α: the fraction of the input channels' scale imbalance that is moved into the weights.
# Higher quantises the inputs more precisely, and the weights less.
SMOOTHQUANT_ALPHA = 0.6


class Graph:
    """Implements `Operations` by building OpenVINO nodes. The layers named in `ranges` are int8."""

    def __init__(self, architecture: Architecture, ranges: Mapping[str, Floats]) -> None:
        self._layers = architecture.layers
        self._ranges = ranges
        self._width = len(self._layers["embed"][1])
        self._parameters = [
            op.parameter([1, rows, width], dtype) for rows, width, dtype in architecture.inputs
        ]
        self._layer_inputs: dict[str, Tensor] = {}
        float_inputs = [op.convert(parameter, np.float32) for parameter in self._parameters]
        self.outputs = list(architecture.forward(self, *float_inputs))

    def compile(self, outputs: list[Tensor], precision: str | None = None) -> Any:
        """Compile a model that computes the nodes `outputs`, at `precision` or at OpenVINO's default."""
        return _compile_model(ov.Model(outputs, self._parameters), precision)

    def get_input_bounds(self, name: str) -> tuple[Tensor, Tensor]:
        """Return nodes for the minimum and maximum of each input channel of the layer called `name`."""
        tokens = self._layer_inputs[name]
        return op.reduce_min(tokens, [0, 1]), op.reduce_max(tokens, [0, 1])

    def create_constant(self, array: Array | float) -> Tensor:
        return op.constant(np.ascontiguousarray(np.array(array, np.float32, ndmin=3, copy=None)))

    def apply_linear(self, name: str, tokens: Tensor) -> Tensor:
        self._layer_inputs[name] = tokens
        matrix, bias = self._layers[name]
        if name not in self._ranges:
            product = op.matmul(tokens, op.constant(matrix.astype(np.float32)), False, True)
            return product + self.create_constant(bias)

        low, high = self._ranges[name].astype(np.float32)
        # GELU's minimum is near zero, so its output is quantised as unsigned. Other inputs are centred.
        if name.endswith("down"):
            min_level, max_level = 0, 255
            zero_point = low
        else:
            min_level, max_level = -128, 127
            zero_point = (low + high) / 2
        input_ranges = high - low + 1e-3
        weight_ranges = np.abs(matrix).max(axis=0) + 1e-5
        smoothing = input_ranges**SMOOTHQUANT_ALPHA / weight_ranges ** (1 - SMOOTHQUANT_ALPHA)
        step = smoothing * ((high - zero_point) / smoothing).max() / max_level
        levels = tokens * self.create_constant(1 / step) + self.create_constant(-zero_point / step)
        bounds = map(self.create_constant, (min_level, max_level, min_level, max_level))
        levels = op.fake_quantize(levels, *bounds, 256)
        bias = bias + matrix @ zero_point
        matrix = matrix * step
        row_scales = np.abs(matrix).max(axis=1, keepdims=True) / 127 + np.float32(1e-20)
        quantised_matrix = op.convert(op.constant(np.rint(matrix / row_scales).astype(np.int8)), np.float32)
        product = op.matmul(levels, quantised_matrix * op.constant(row_scales), False, True)
        return product + self.create_constant(bias)

    def normalize(self, tokens: Tensor) -> Tensor:
        return op.mvn(tokens, op.constant(np.array([-1])), True, LAYER_NORM_EPSILON, "inside_sqrt")

    def apply_gelu(self, tokens: Tensor, approximate: bool) -> Tensor:
        return op.gelu(tokens, "tanh" if approximate else "erf")

    def prepend_tokens(self, prefix: Tensor, tokens: Tensor) -> Tensor:
        return op.concat([prefix, tokens], 1)

    def split_heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        head_count = self._width // HEAD_SIZE
        heads = op.transpose(op.reshape(qkv, [1, -1, 3 * head_count, HEAD_SIZE], False), [0, 2, 1, 3])
        queries, keys, values = op.split(heads, 1, 3).outputs()
        return queries, keys, values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Apply attention on 3-D tensors, because OpenVINO's fused 4-D version transposes keys slowly."""
        shape = [self._width // HEAD_SIZE, -1, HEAD_SIZE]
        queries, keys, values = (op.reshape(tensor, shape, False) for tensor in (queries, keys, values))
        scores = op.matmul(queries, keys, False, True) * self.create_constant(HEAD_SIZE**-0.5)
        heads = op.matmul(op.softmax(scores, 2), values, False, False)
        return op.reshape(op.transpose(heads, [1, 0, 2]), [1, -1, self._width], False)

    def compute_attention(self, queries: Tensor, keys: Tensor, heads: list[int], rows: slice) -> Tensor:
        queries = op.gather(op.slice(queries, [rows.start], [rows.stop], [1], [2]), heads, 1)
        keys = op.gather(keys, heads, 1)
        scores = op.matmul(queries, keys, False, True) * self.create_constant(HEAD_SIZE**-0.5)
        return op.reduce_mean(op.softmax(scores, 3), [1])

    def attend_multihead(self, head_count: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        split_inputs = (
            op.transpose(op.reshape(tensor, [0, 0, head_count, -1], True), [0, 2, 1, 3])
            for tensor in (queries, keys, values)
        )
        attended = op.scaled_dot_product_attention(*split_inputs)
        return op.reshape(op.transpose(attended, [0, 2, 1, 3]), [0, 0, -1], True)

    def apply_relu(self, tokens: Tensor) -> Tensor:
        return op.relu(tokens)

    def reshape(self, tensor: Tensor, shape: list[int]) -> Tensor:
        return op.reshape(tensor, shape, False)

    def reduce_max(self, tensor: Tensor, axis: int) -> Tensor:
        return op.reduce_max(tensor, [axis])

    def take(self, tensor: Tensor, indices: list[int], axis: int) -> Tensor:
        return op.gather(tensor, indices, axis)

    def concatenate(self, tensors: list[Tensor], axis: int) -> Tensor:
        return op.concat(tensors, axis)

    def compute_dot_products(self, left: Tensor, right: Tensor) -> Tensor:
        return op.matmul(left, right, False, True)


class Network:
    """A compiled network. With empty `ranges` and `precision` "f32", it equals the published model."""

    def __init__(
        self,
        architecture: Architecture,
        ranges: Mapping[str, Floats],
        precision: str | None = None,
    ) -> None:
        # Without VNNI, int8 products are slower than float32, and their sums overflow.
        graph = Graph(architecture, ranges if _has_vnni() else {})
        self._compiled = graph.compile(graph.outputs, precision)
        self._thread_local = threading.local()

    def __call__(self, inputs: Iterable[Input]) -> Iterator[Output]:
        return run_in_batches(self._run_batch, inputs)

    def _run_batch(self, batch: list[Input]) -> Iterator[Output]:
        """Run each input of `batch` separately, so that no image's result depends on another's."""
        if not hasattr(self._thread_local, "request"):
            self._thread_local.request = self._compiled.create_infer_request()
        for arrays in batch:
            outputs = self._thread_local.request.infer([array[None] for array in arrays], share_inputs=False)
            yield tuple(output[0] for output in outputs.values())


def _compile_model(model: Any, precision: str | None) -> Any:
    """Compile `model` for one thread, since each core has a worker. On x86, bf16 is used if supported."""
    options: dict[str, Any] = {"INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
    # OpenVINO selects bf16 by the CPU's features, and ignores a limit on oneDNN's instruction set.
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "ALL")).upper()
    is_bf16_allowed = re.search("ALL|DEFAULT|BF16|FP16|AMX|AVX10", max_isa) is not None
    # On Arm, OpenVINO defaults to f16. SigLIP's activations reach 671, whose square overflows f16.
    if precision or not _is_x86() or not is_bf16_allowed:
        options["INFERENCE_PRECISION_HINT"] = precision or "f32"
    return ov.Core().compile_model(model, "CPU", options)


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def _has_vnni() -> bool:
    """Return whether OpenVINO uses VNNI, by running an int8 product that overflows without it."""
    if not _is_x86():
        return False
    levels = op.parameter([1, 8, 64], np.uint8)
    int8_matrix = op.constant(np.full((64, 64), 127, np.int8))
    matrix = op.convert(int8_matrix, np.float32) * op.constant(np.array([[0.5]], np.float32))
    bounds = (op.constant(np.float32(bound)) for bound in (0, 255, 0, 255))
    product = op.matmul(op.fake_quantize(op.convert(levels, np.float32), *bounds, 256), matrix, False, True)
    compiled = _compile_model(ov.Model([product], [levels]), "f32")
    return bool(np.allclose(compiled(np.full((1, 8, 64), 255, np.uint8))[0], 255 * 127 * 32, rtol=1e-2))
