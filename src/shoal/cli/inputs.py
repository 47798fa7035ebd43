"""A run's inputs, from the options `--input`, `--dim` and `--seed`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import typer

from shoal.cli.formatting import array_type, sizes_text
from shoal.cli.output import print_table
from shoal.errors import ShoalError
from shoal.formats.array_files import read_arrays
from shoal.ir import Array, Dim, DType, Graph
from shoal.ir.dtypes import as_array
from shoal.ir.sizes import evaluate, names_in, names_within
from shoal.ops.evaluate import check_requirements
from shoal.runtime.inputs import clean, solve_sizes, unknown_name
from shoal.system import require_memory

DEFAULT_BATCH, DEFAULT_SIZE = 1, 16


@dataclass(frozen=True)
class Sizes:
    values: dict[str, int]
    guessed: tuple[str, ...]

    def __str__(self) -> str:
        return sizes_text(self.values) + (" (set them with --dim)" if self.guessed else "")

    @contextlib.contextmanager
    def suspected(self) -> Iterator[None]:
        """Own up to the guesses in any error from this block."""
        try:
            yield
        except ShoalError as error:
            if not self.guessed:
                raise
            guesses = sizes_text({name: self.values[name] for name in self.guessed})
            raise ShoalError(f"{error}\nThese sizes are defaults, which --dim sets: {guesses}") from error


@dataclass(frozen=True)
class Feed:
    arrays: dict[str, Array]
    origins: dict[str, str]
    """For each input, its file or how it was made up."""
    sizes: Sizes

    def report(self) -> dict[str, Any]:
        inputs = {
            name: {"dtype": x.dtype.name, "shape": x.shape, "from": self.origins[name]}
            for name, x in self.arrays.items()
        }
        return {"dimensions": self.sizes.values, "inputs": inputs}

    def print(self) -> None:
        rows = ([name, array_type(x), self.origins[name]] for name, x in self.arrays.items())
        print_table(["Input", "Type", "From"], rows)


def parse_dimensions(options: Sequence[str] | None) -> dict[str, int]:
    dimensions = {}
    for option in options or ():
        name, _, size = option.rpartition("=")
        if not (name and size.isdecimal() and len(size) < 19):
            raise typer.BadParameter(f"write NAME=SIZE, such as batch=8, not {option!r}", param_hint="--dim")
        dimensions[name] = int(size)
    return dimensions


def make_feed(graph: Graph, files: Sequence[str] | None, dimensions: Mapping[str, int], seed: int) -> Feed:
    """The inputs in `files`, of which later ones win, and made-up ones for the rest that the graph needs."""
    arrays, origins = {}, {}
    for option in files or ():
        path, found = _read(graph, option)
        for name, numbers in found.items():
            arrays[name] = clean(as_array(numbers, graph.inputs[name].dtype, f"input {name!r} in {path}"))
            origins[name] = path
    sizes = choose_sizes(graph, dimensions, {name: array.shape for name, array in arrays.items()})
    with sizes.suspected():
        check_requirements(graph, sizes.values)
    for position, (name, value) in enumerate(graph.inputs.items()):
        if name not in arrays and name not in graph.defaults:
            require_memory(evaluate(value.size, sizes.values) * 8, f"making up input {name!r}")
            shape = value.type.shape_at(sizes.values)
            arrays[name], origins[name] = _made_up(name, value.dtype, shape, (seed, position))
    return Feed({name: arrays[name] for name in graph.inputs if name in arrays}, origins, sizes)


def choose_sizes(graph: Graph, asked: Mapping[str, int], shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
    """Each dimension: as the shapes or the user decide it, else as the graph demands it, else a default."""
    declared = [value.shape for value in graph.inputs.values()]
    names = list(dict.fromkeys(x for shape in declared for size in shape for x in sorted(names_in(size))))
    decided = solve_sizes(graph, shapes)
    for name, size in asked.items():
        if name not in names:
            raise unknown_name("dimension", name, names)
        if decided.setdefault(name, size) != size:
            raise ShoalError(f"--dim says that {name} is {size}, and the inputs make it {decided[name]}")
    for left, relation, right in graph.requirements:
        for dimension, number in ((left, right), (right, left)):
            if relation == "==" and isinstance(dimension, Dim) and dimension.name and isinstance(number, int):
                decided.setdefault(dimension.name, number)
    batches = names_within(tuple(shape[0] for shape in declared if len(shape) > 1))
    values = {name: decided.get(name, DEFAULT_BATCH if name in batches else DEFAULT_SIZE) for name in names}
    return Sizes(values, tuple(name for name in names if name not in decided))


def _read(graph: Graph, option: str) -> tuple[str, dict[str, Any]]:
    """The file that an option names, and the inputs that it gives. Names and paths may both hold `=`."""
    name = max((x for x in graph.inputs if option.startswith(f"{x}=")), key=len, default="")
    if not name and "=" in option and not os.path.exists(option):
        raise unknown_name("input", option.partition("=")[0], graph.inputs)
    path = option[len(name) + 1 :] if name else option
    found = read_arrays(path, name)
    if not isinstance(found, dict):
        return path, {name or _implied_name(graph, path): found}
    if name:
        if name not in found and len(found) != 1:
            raise ShoalError(f"{path} holds {len(found)} arrays, and none is called {name!r}")
        return path, {name: found.get(name, next(iter(found.values())))}
    for stranger in found:
        if stranger not in graph.inputs:
            raise ShoalError(f"{path}: {unknown_name('input', stranger, graph.inputs)}")
    return path, found


def _implied_name(graph: Graph, path: str) -> str:
    needed = [name for name in graph.inputs if name not in graph.defaults]
    if Path(path).stem in graph.inputs:
        return Path(path).stem
    if len(needed) != 1:
        raise ShoalError(f"the array in {path} has no name: say which input it is, with --input NAME={path}")
    return needed[0]


def _made_up(name: str, dtype: DType, shape: tuple[int, ...], seed: tuple[int, int]) -> tuple[Array, str]:
    """Integers are mostly indices, and 0 and 1 fit even a table of token types. A mask hides nothing."""
    rng = np.random.default_rng(seed)
    if dtype.kind == "f":
        return rng.standard_normal(shape, np.float32).astype(dtype.numpy), "random normal"
    if "mask" in name.lower():
        return np.ones(shape, dtype.numpy), "ones"
    return rng.integers(0, 2, shape, dtype.numpy), "random 0 or 1"
