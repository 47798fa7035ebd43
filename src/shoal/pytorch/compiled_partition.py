"""One stage of a graph as a program that takes and returns tensors."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from shoal.backends.cpu.openmp import OpenMpBackend
from shoal.errors import ShoalError
from shoal.ir import DType
from shoal.ir.sizes import named
from shoal.pytorch.converters.indexing import BAD_INDEX
from shoal.pytorch.fx_importer import ValueMap
from shoal.pytorch.partitioner import dimensions_of
from shoal.pytorch.symbolic_sizes import Symbols
from shoal.pytorch.tensor_bindings import OutputBinding
from shoal.pytorch.weight_packing import Programs
from shoal.session import Session, session_over


def open_session() -> Session:
    """The CPU, on PyTorch's threads. TorchDynamo compiles again when their number changes."""
    threads = Session("cpu", torch.get_num_threads()).threads
    return session_over(OpenMpBackend(threads, torch._C.__file__))


class CompiledPartition:
    def __init__(
        self, nodes: Sequence[Any], results: Sequence[Any], symbols: Symbols, weights: Collection[Any]
    ) -> None:
        translation = ValueMap(symbols)
        for node in nodes:
            translation.add(node)
        graph = translation.graph
        self._outlets = [OutputBinding(translation.values[node], node.meta["val"]) for node in results]
        graph.set_outputs(*(outlet.value for outlet in self._outlets))
        self.tensors, self.numbers = translation.tensors, translation.numbers
        self.dimensions = sorted(dimensions_of(graph))
        # The tensors need not show every dimension, so each comes first as the length of an empty input.
        rulers = {name: graph.input(name, (named(name), 0), DType.bool) for name in self.dimensions}
        graph.inputs = rulers | graph.inputs
        steady = {inlet.name: place for place, (x, inlet) in enumerate(self.tensors.items()) if x in weights}
        self._programs = Programs(open_session(), graph, steady)
        self._inlets = list(self.tensors.values())

    def run(self, dimensions: Sequence[int], numbers: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
        inputs = {inlet.name: inlet.array(tensor) for inlet, tensor in zip(self._inlets, tensors)}
        for name, size in zip(self.dimensions, dimensions):
            inputs[name] = np.empty((size, 0), bool)
        for value, number in zip(self.numbers.values(), numbers):
            inputs[value.name] = np.array(number, value.dtype.numpy)
        try:
            arrays = self._programs.run(inputs, tensors)
        except ShoalError as error:
            plainly = re.sub(rf"index {BAD_INDEX} .*? size \d+", "an index is out of range", str(error))
            raise ShoalError(plainly) from None
        return [outlet.tensor(array) for outlet, array in zip(self._outlets, arrays)]
