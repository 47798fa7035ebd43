"""Checking a run's inputs against a graph, and working out its dynamic sizes from them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from shoal.backends.base import DeviceArrays
from shoal.errors import ShoalError
from shoal.ir import Array, Dim, Graph, Size
from shoal.ir.dtypes import as_array
from shoal.ir.sizes import evaluate, names_in, names_within
from shoal.ops.evaluate import check_requirements
from shoal.system import require_memory


def check_inputs(
    graph: Graph, inputs: Any, device: DeviceArrays | None = None
) -> tuple[list[Array], dict[str, int]]:
    """Clean arrays in the graph's order, and the value of every dimension. Those on the device stay there.

    A dimension that only optional inputs have is 1 when they are left out.
    """
    if not isinstance(inputs, Mapping):
        raise ShoalError(f"inputs must be a dict of arrays by name, and they are {type(inputs).__name__}")
    for name in inputs:
        if name not in graph.inputs:
            raise unknown_name("input", name, graph.inputs)
    absent = {name: value.type for name, value in graph.inputs.items() if name not in inputs}
    if missing := [f"{name!r} ({tensor})" for name, tensor in absent.items() if name not in graph.defaults]:
        raise ShoalError(f"missing input: {', '.join(missing)}")
    arrays = {}
    for name, given in inputs.items():
        what, dtype = f"input {name!r}", graph.inputs[name].dtype
        if isinstance(given, np.ndarray):
            require_memory(given.size * dtype.itemsize, what)
        adopted = device.adopt(given, dtype, what) if device else None
        arrays[name] = clean(as_array(given, dtype, what)) if adopted is None else adopted
    sizes = solve_sizes(graph, {name: array.shape for name, array in arrays.items()})
    sizes = dict.fromkeys(names_within(tuple(tensor.shape for tensor in absent.values())), 1) | sizes
    check_requirements(graph, sizes)
    for name, tensor in absent.items():
        require_memory(evaluate(tensor.nbytes, sizes), f"input {name!r}")
        arrays[name] = np.full(tensor.shape_at(sizes), graph.defaults[name], tensor.dtype.numpy)
    return [arrays[name] for name in graph.inputs], sizes


def clean(array: Array) -> Array:
    """`array` as kernels need it: row-major and aligned."""
    return array if array.flags.c_contiguous and array.flags.aligned else np.array(array, order="C")


def solve_sizes(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The dimensions that give the inputs these shapes. Inputs without a shape have no say."""
    equations: list[tuple[str, Size, int]] = []
    for name, value in graph.inputs.items():
        if name not in shapes:
            continue
        if len(shapes[name]) != value.ndim:
            raise ShoalError(f"input {name!r} must be {value.type}, and its shape is {shapes[name]}")
        equations += [(name, size, actual) for size, actual in zip(value.shape, shapes[name])]
    sizes: dict[str, int] = {}
    deciders: dict[str, str] = {}
    while equations:
        unsolved = []
        for name, size, actual in equations:
            unknown = names_in(size) - sizes.keys()
            if len(unknown) > 1:
                unsolved.append((name, size, actual))
                continue
            for dimension in unknown:
                sizes[dimension], deciders[dimension] = _solve(size, dimension, actual, sizes), name
            if evaluate(size, sizes) != actual:
                because = [f"{d} = {sizes[d]} from {deciders[d]!r}" for d in sorted(names_in(size) - unknown)]
                raise ShoalError(
                    f"input {name!r} must be {graph.inputs[name].type}, and its shape is {shapes[name]}"
                    + (f" (with {', '.join(because)})" if because else "")
                )
        if len(unsolved) == len(equations):
            raise ShoalError(f"the inputs do not decide each dimension in {unsolved[0][1]}")
        equations = unsolved
    return sizes


def _solve(size: Size, dimension: str, actual: int, sizes: Mapping[str, int]) -> int:
    """The value of the one unknown dimension, taking the size to be linear in it."""
    if isinstance(size, Dim) and size.name:
        return actual
    at_zero, at_one = (evaluate(size, {**sizes, dimension: trial}) for trial in (0, 1))
    return max((actual - at_zero) // (at_one - at_zero), 0) if at_one != at_zero else 0


def unknown_name(role: str, name: object, known: Collection[str]) -> ShoalError:
    import difflib

    shown = list(known) if len(known) <= 8 else difflib.get_close_matches(str(name), known, 4, 0)
    hint = (
        f"the graph has {'' if len(known) <= 8 else f'{len(known)}, such as '}{', '.join(map(repr, shown))}"
    )
    return ShoalError(f"unknown {role} {name!r}: {hint if known else 'the graph has none'}")
