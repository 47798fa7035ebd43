"""The small graphs that calibration times. Most have tiny inputs and outputs, so that copies do not count."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shoal import ops
from shoal.formats.weight_conversion import Weight
from shoal.ir import Array, DType, Graph, Value
from shoal.ops.int8 import integer_matmul

_WIDTH = 1024
_FEW_ROWS, _MANY_ROWS = (1, 4, 16), (48, 192, 1024, 8192)
_STORAGES = ("float32", "bfloat16", "Q8_0", "Q5_0", "Q4_0", "int8")
_FEW_LAYERS, _MANY_LAYERS = 4, 40


class Microbenchmark(NamedTuple):
    """A function that builds a graph whose input `x` is [rows, 1], and the row counts at which to time it."""

    build: Callable[[], Graph]
    rows: tuple[int, ...]


def gemm_benchmarks(weight_bytes: int, max_layers: int) -> list[Microbenchmark]:
    """The matmul, convolution and attention benchmarks. The first is of float32 GEMVs.

    With few rows a matmul is bound by reading its weights, so those benchmarks use up to `weight_bytes` of
    weights, to overflow the caches as a real model does.
    """
    layer_counts = {_FEW_ROWS: min(max_layers, _MANY_LAYERS), _MANY_ROWS: min(max_layers, _FEW_LAYERS)}
    return [
        *(
            Microbenchmark(functools.partial(matmul_chain, storage, weight_bytes, layers), rows)
            for storage in _STORAGES
            for rows, layers in layer_counts.items()
        ),
        Microbenchmark(_narrow_matmuls, (2048, 16384)),
        Microbenchmark(functools.partial(_convolutions, 28, 128), (1, 8)),
        Microbenchmark(functools.partial(_convolutions, 7, 512), (1,)),
        Microbenchmark(_attention, (1, 16, 128, 1024)),
    ]


def tiny_kernels(count: int) -> Graph:
    """A graph of `count` matmuls with almost nothing to compute, which measures the launch overhead."""
    x = _expand_input(16)
    weights = _param(x.graph, _random_matrix(16, 16))
    for _ in range(count):
        x = x @ weights
    x.graph.set_outputs(x)
    return x.graph


def copies() -> Graph:
    """A graph whose time is dominated by copying its input to the device and its output back."""
    graph = Graph("calibration")
    graph.set_outputs(graph.input("x", ("rows", 1)) + 1)
    return graph


def elementwise() -> Graph:
    x = _expand_input(512)
    for _ in range(4):
        x = ops.gelu(ops.layer_norm(x))
    return _finish(x)


def matmul_chain(storage: str, weight_bytes: int, max_layers: int) -> Graph:
    """A chain of square matmuls on weights in the format `storage`, as long as both limits allow."""
    x, weight = _expand_input(_WIDTH), _matrix(storage)
    for layer in range(max(min(weight_bytes // weight.array.nbytes, max_layers), 1)):
        stored = weight.declare(x.graph, f"w{layer}")
        x = _int8_matmul(x, stored) if storage == "int8" else x @ weight.elements(stored).T
    return _finish(x)


@functools.lru_cache(maxsize=1)
def _matrix(storage: str) -> Weight:
    numbers = _random_matrix(_WIDTH, _WIDTH)
    if storage in DType.__members__:
        return Weight(numbers.astype(DType(storage).numpy))
    return Weight(numbers).converted(storage)


def _int8_matmul(x: Value, weights: Value) -> Value:
    zeros = x.graph.constant(1, "uint8"), x.graph.constant(0, "int8")
    return integer_matmul(x.astype("uint8"), weights, *zeros).astype("float32")


def _narrow_matmuls() -> Graph:
    x = _expand_input(64)
    up, down = _param(x.graph, _random_matrix(256, 64).T), _param(x.graph, _random_matrix(64, 256).T)
    for _ in range(3):
        x = x @ up @ down
    return _finish(x)


def _convolutions(side: int, channels: int) -> Graph:
    x = _expand_input(side * side * channels).reshape(-1, side, side, channels).transpose(0, 3, 1, 2)
    filters = _random_matrix(channels, channels * 9).reshape(channels, channels, 3, 3)
    for _ in range(3):
        x = ops.conv(x, _param(x.graph, filters), padding=1)
    return _finish(x)


def _attention() -> Graph:
    x = _expand_input(8 * 64).reshape(-1, 8, 64).swapaxes(0, 1)
    for _ in range(8):
        keys, values = (_param(x.graph, _random_matrix(8 * 256, 64).reshape(8, 256, 64)) for _ in range(2))
        x = ops.attention(x, keys, values)
    return _finish(x)


def _expand_input(width: int) -> Value:
    """Start a graph whose [rows, 1] input is expanded on the device to [rows, width]."""
    graph = Graph("calibration")
    return graph.input("x", ("rows", 1)) * _param(graph, _random_matrix(width, 1).T)


def _finish(x: Value) -> Graph:
    """Finish a graph with one element of `x` as its output, so that almost nothing is copied back."""
    x.graph.set_outputs(x[..., :1].reshape(-1)[:1])
    return x.graph


def _param(graph: Graph, array: Array) -> Value:
    return Weight(array).declare(graph, f"p{len(graph.params)}")


def _random_matrix(rows: int, columns: int) -> Array:
    """A random matrix scaled to preserve a vector's norm, so that a chain of them avoids subnormals."""
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)
