"""The small models that calibration times. Each keeps its inputs and outputs tiny, so copies do not count."""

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
    """A graph whose input `x` is [rows, 1], and the numbers of rows to try while runs stay short."""

    build: Callable[[], Graph]
    rows: tuple[int, ...]


def products(weight_bytes: int, most_layers: int) -> list[Microbenchmark]:
    """The first is of float32 matmuls by one row.

    With few rows, reading the weights takes the time, so they outgrow the caches as those of a real model do.
    """
    depths = {_FEW_ROWS: min(most_layers, _MANY_LAYERS), _MANY_ROWS: min(most_layers, _FEW_LAYERS)}
    return [
        *(
            Microbenchmark(functools.partial(stream, storage, weight_bytes, layers), rows)
            for storage in _STORAGES
            for rows, layers in depths.items()
        ),
        Microbenchmark(_shallow, (2048, 16384)),
        Microbenchmark(functools.partial(_convolutions, 28, 128), (1, 8)),
        Microbenchmark(functools.partial(_convolutions, 7, 512), (1,)),
        Microbenchmark(_attention, (1, 16, 128, 1024)),
    ]


def kernels(count: int) -> Graph:
    """So many kernels that have next to nothing to do."""
    graph, x = _begin(16)
    weights = _weights(graph, _normal(16, 16))
    for _ in range(count):
        x = x @ weights
    graph.set_outputs(x)
    return graph


def copies() -> Graph:
    graph = Graph("calibration")
    graph.set_outputs(graph.input("x", ("rows", 1)) + 1)
    return graph


def elementwise() -> Graph:
    _, x = _begin(512)
    for _ in range(4):
        x = ops.gelu(ops.layer_norm(x))
    return _end(x)


def stream(storage: str, weight_bytes: int, most_layers: int) -> Graph:
    graph, x = _begin(_WIDTH)
    weight = _matrix(storage)
    for layer in range(max(min(weight_bytes // weight.array.nbytes, most_layers), 1)):
        stored = weight.declare(graph, f"w{layer}")
        x = _of_bytes(x, stored) if storage == "int8" else x @ weight.elements(stored).T
    return _end(x)


@functools.lru_cache(maxsize=1)
def _matrix(storage: str) -> Weight:
    numbers = _normal(_WIDTH, _WIDTH)
    if storage in DType.__members__:
        return Weight(numbers.astype(DType(storage).numpy))
    return Weight(numbers).converted(storage)


def _of_bytes(x: Value, weights: Value) -> Value:
    zeros = x.graph.constant(1, "uint8"), x.graph.constant(0, "int8")
    return integer_matmul(x.astype("uint8"), weights, *zeros).astype("float32")


def _shallow() -> Graph:
    graph, x = _begin(64)
    up, down = _weights(graph, _normal(256, 64).T), _weights(graph, _normal(64, 256).T)
    for _ in range(3):
        x = x @ up @ down
    return _end(x)


def _convolutions(side: int, channels: int) -> Graph:
    graph, x = _begin(side * side * channels)
    x = x.reshape(-1, side, side, channels).transpose(0, 3, 1, 2)
    filters = _normal(channels, channels * 9).reshape(channels, channels, 3, 3)
    for _ in range(3):
        x = ops.conv(x, _weights(graph, filters), padding=1)
    return _end(x)


def _attention() -> Graph:
    graph, x = _begin(8 * 64)
    x = x.reshape(-1, 8, 64).swapaxes(0, 1)
    for _ in range(8):
        keys, values = (_weights(graph, _normal(8 * 256, 64).reshape(8, 256, 64)) for _ in range(2))
        x = ops.attention(x, keys, values)
    return _end(x)


def _begin(width: int) -> tuple[Graph, Value]:
    graph = Graph("calibration")
    return graph, graph.input("x", ("rows", 1)) * _weights(graph, _normal(width, 1).T)


def _end(x: Value) -> Graph:
    x.graph.set_outputs(x[..., :1].reshape(-1)[:1])
    return x.graph


def _weights(graph: Graph, array: Array) -> Value:
    return Weight(array).declare(graph, f"p{len(graph.params)}")


def _normal(rows: int, columns: int) -> Array:
    """A matrix that keeps the length of a vector, so that no chain of them ends in subnormal numbers."""
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)
