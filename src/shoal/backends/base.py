"""What every back end provides."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from shoal.backends.signals import with_signals_deferred
from shoal.errors import ShoalError
from shoal.ir import Array, DType, Graph, Node
from shoal.ir.sizes import evaluate
from shoal.ops.control_flow import HostOp
from shoal.system import require_memory

RunIterations: TypeAlias = Callable[[Sequence[Array], Sequence[Array], int], int]
"""A function `(inputs, outputs, count)` that runs a loop's body up to `count` times in native code.

Iteration i reads row `i % len` of each input array and writes row `i % len` of each output array. The first
output is the continue flag, and the loop ends once it is false. The result is how many iterations finished.
"""


@dataclass(frozen=True)
class Device:
    """A place to run programs, as `devices()` lists it."""

    name: str
    description: str
    available: bool = True
    software: bool = False
    """Whether it is an emulation, there to check answers. `auto` picks no such accelerator."""
    memory: int = 0
    """The bytes that it has of its own, or 0 if it uses the host's."""
    lacks: tuple[DType, ...] = ()
    """The dtypes that a graph on this device cannot have."""
    alias_of: str | None = None
    """The name under which the list already has this very device."""
    install: str | None = None
    """For an unavailable device, the command that installs its libraries."""

    @property
    def family(self) -> str:
        """`cuda`, for `cuda:1`."""
        return self.name.partition(":")[0]


class UnsupportedDtype(ShoalError):
    """A graph needs a dtype that its device does not have."""


@dataclass(frozen=True)
class Stats:
    kernels: int = 0
    """Kernel launches in one run."""
    compilations: int = 0
    """Kernels compiled so far, not counting those that a cache had."""
    arena_bytes: int = 0
    """Memory held for intermediate results."""
    weight_bytes: int = 0
    """Memory held for params, constants and state."""


class KernelReport(NamedTuple):
    """One launch of a run, with the work that it does at the run's sizes."""

    name: str
    ops: tuple[str, ...]
    shape: tuple[int, ...]
    origin: str
    flops: int
    bytes: int
    calls: int = 1
    """In a loop it runs once a turn, and the work is that of all the turns."""


def zero_states(graph: Graph) -> dict[str, Array]:
    require_memory(
        sum(evaluate(state.type.nbytes, {}) for state in graph.states.values()), "holding the state"
    )
    return {
        name: np.zeros(state.type.shape_at({}), state.dtype.numpy) for name, state in graph.states.items()
    }


def require_dtypes(graph: Graph, device: Device) -> None:
    """Refuse a graph that the device cannot hold. Folding constants first may spare it."""
    values = [*graph.inputs.values(), *graph.states.values(), *graph.results]
    values += (value for node in graph.nodes for value in (*node.inputs, *node.outputs))
    if lacking := [value for value in values if value.dtype in device.lacks]:
        value = min(lacking, key=lambda value: value.node is not None)
        what = f"the result of {value.node.op.name} ({value.node.origin})" if value.node else repr(value.name)
        raise UnsupportedDtype(
            f"device {device.name!r} has no {value.dtype}, and {what} is {value.type}: "
            "use another dtype, or the cpu device"
        )


class DeviceArrays(abc.ABC):
    """Inputs and outputs that stay in a device's own memory."""

    @abc.abstractmethod
    def adopt(self, data: Any, dtype: DType, what: str) -> Any:
        """A user's array as kernels need it, or None if it is on the host."""

    @abc.abstractmethod
    def run(
        self, executable: Executable, inputs: Sequence[Any], sizes: Mapping[str, int], *, fetch: bool
    ) -> list[Any]:
        """`Executable.run`, where any input may be adopted. Outputs come to the host only with `fetch`."""


class Executable(abc.ABC):
    """A compiled graph. `Program` checks all that it passes in, and makes one call at a time.

    It must not be part of a reference cycle, so that its memory goes back as soon as its Program is dropped.
    """

    graph: Graph
    """The graph as it runs, after any passes."""
    arrays: DeviceArrays | None = None
    """Those of its back end."""
    signal_safe = False
    """Whether a signal handler may run during a call, and raise or read state. Then `run` lets none run from
    its first change of state until it has returned. For other executables, callers defer signals."""
    replicable = False
    """Whether it has `replica`."""

    def replica(self) -> Self:
        """For a graph with no state: an executable that can run while this one does, and be made meanwhile.

        It shares the code and the present weights, and has working memory of its own. Nothing writes to it.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def write(self, name: str, array: Array) -> None:
        """Set a param or a state. Nobody changes the array afterwards."""

    @abc.abstractmethod
    def read_state(self, name: str) -> Array:
        """A copy of a state."""

    @abc.abstractmethod
    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        """New arrays for the outputs. Inputs are in the graph's order, aligned and row-major."""

    def prepare(self, sizes: Mapping[str, int]) -> None:  # noqa: B027
        """Do the slow work that `run` needs for new sizes, such as compiling, while Ctrl-C can stop it."""

    def run_atomically(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        """`run`, so that no signal can make it raise once it has changed state."""
        if self.signal_safe:
            return self.run(inputs, sizes)
        self.prepare(sizes)
        return with_signals_deferred(self.run, inputs, sizes)

    def repeat(self, inputs: Any) -> list[Array] | None:
        """Run on a user's unchecked dict, if its arrays are just like those of the last run."""
        return None

    @property
    def run_iterations(self) -> RunIterations | None:
        """What repeats the last run as the body of a loop, if the device has such a thing."""
        return None

    def stats(self) -> Stats:
        return Stats()

    def kernels(self, sizes: Mapping[str, int]) -> list[KernelReport]:
        """The launches of a run, in order."""
        return []

    def time_kernels(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[float]:
        """Run, and return the seconds that each of `kernels` took."""
        return []

    def host_ops(self) -> list[Node]:
        """The nodes that the device leaves to the host."""
        return [node for node in self.graph.nodes if isinstance(node.op, HostOp)]

    def code(self, form: str) -> dict[str, str]:
        """The source of each distinct kernel, by name.

        `form` is "kernel", "source" for the device's own language, or on the CPU "llvm" or "asm".
        """
        return {}


class Backend(abc.ABC):
    runs_control_flow = False
    """Whether `compile` takes graphs with host ops. If not, the runtime cuts the graph around them."""
    arrays: DeviceArrays | None = None

    def __init__(self, threads: int, device: Device) -> None:
        self.threads, self._device = threads, device

    @classmethod
    @abc.abstractmethod
    def devices(cls, family: str) -> list[Device]:
        """The devices that go by this name: one or more, best first. Several cards are `name:0`, `name:1`.

        With none it raises an error that says why, or the ImportError of its library.
        """

    def device(self) -> Device:
        """The one of `devices` that this back end was opened on."""
        return self._device

    def lower_host_ops(self, graph: Graph) -> Graph:
        """The graph, with the host ops that this device can carry out restated as ops for `compile`."""
        return graph

    @abc.abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """Compile a verified graph. Its states start as zeros, and its params are written afterwards."""
