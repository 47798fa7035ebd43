"""Device selection for `Session("auto")`, which plans over the CPU and the calibrated accelerators."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence

from shoal.backends import open_backend
from shoal.backends.base import Backend, Executable
from shoal.errors import ShoalError
from shoal.ir import Graph
from shoal.plan.cost import calibration_cache
from shoal.plan.cost.calibration import known_machine
from shoal.plan.cost.hardware import Cluster, LinkProfile, Machine, why_unranked
from shoal.plan.multi_device_executable import DeviceStep, MultiDeviceExecutable, sharded_steps
from shoal.plan.placement import Objective, Plan
from shoal.plan.planner import InsufficientMemory, plan, with_op_sharding
from shoal.runtime.graph_segments import compile_graph

_BETWEEN_THREADS = LinkProfile(5e-5, 1e6, "default")
"""The link between two devices of one process. It costs only a hand-over between Python threads, since each
device's own profile accounts for copies to and from that device."""


def plan_locally(
    graph: Graph,
    machines: Sequence[Machine],
    sizes: Mapping[str, int] | None,
    objective: Objective = "latency",
    placement: str = "auto",
) -> Plan:
    """Plan a graph over the devices of one process. The first of `machines` must be the CPU."""
    links = dict.fromkeys(itertools.combinations(range(len(machines)), 2), _BETWEEN_THREADS)
    result = plan(graph, Cluster(tuple(machines), links), sizes, objective, placement, ("single", "pipeline"))
    return with_op_sharding(result) if placement == "auto" else result


def _fastest_family(accelerators: Sequence[Machine]) -> list[Machine]:
    """The accelerators on the fastest one's back end, since one GPU may be both `cuda:0` and `webgpu`."""
    rankable = [x.device for x in accelerators if not why_unranked(x.device)]
    family = max(rankable, key=lambda device: device.gflops).name.partition(":")[0] if rankable else None
    return [x for x in accelerators if x.device.name.partition(":")[0] == family]


class LocalDevices:
    """The CPU and the calibrated accelerators. An accelerator is opened only when a plan uses it."""

    def __init__(self, cpu: Backend) -> None:
        self._cpu, self._accelerators = cpu, calibration_cache.accelerators()
        self._cpu_machine = known_machine(cpu.device(), cpu.threads)
        self._opened: dict[Machine, Backend | None] = {self._cpu_machine: cpu}

    def fastest_backend(self) -> Backend:
        """The back end of the device with the most GFLOP/s, among those that can be opened."""
        fastest_first = sorted([self._cpu_machine, *self._accelerators], key=lambda x: -x.device.gflops)
        return next(filter(None, map(self._open, fastest_first)))

    def compile(
        self, graph: Graph, sizes: Mapping[str, int] | None
    ) -> tuple[Executable, Backend, Plan | None]:
        """Plan and compile a graph. Returns the executable, the back end of its first stage, and the plan.

        If a device is missing or refuses the graph, it is dropped and the graph is planned again. If no plan
        works, the graph is compiled for the CPU and the plan is None.
        """
        remaining = list(self._accelerators)
        while accelerators := _fastest_family(remaining):
            try:
                result = plan_locally(graph, [self._cpu_machine, *accelerators], sizes)
            except InsufficientMemory:
                break
            used = [x for rank, x in enumerate(result.cluster.machines) if rank not in result.left_out]
            if used == [self._cpu_machine]:
                return compile_graph(self._cpu, graph), self._cpu, result
            if not (failed := [machine for machine in used if not self._open(machine)]):
                with contextlib.suppress(ShoalError):
                    return *self._compile_plan(graph, result), result
            remaining = [x for x in remaining if x not in (failed or used)]
        return compile_graph(self._cpu, graph), self._cpu, None

    def _compile_plan(self, graph: Graph, result: Plan) -> tuple[Executable, Backend]:
        backends = [self._opened.get(machine) or self._cpu for machine in result.cluster.machines]
        leaders = [backends[stage.ranks[0]] for stage in result.chosen.stages]
        if result.shards:
            workers = [backends[rank] for rank in result.shards.ranks]
            steps = sharded_steps(result.shards.graph, result.shards.shardings, workers)
        elif len(leaders) > 1:
            steps = [[DeviceStep(*pair)] for pair in zip(result.graphs(), leaders)]
        else:
            return compile_graph(leaders[0], graph), leaders[0]
        return MultiDeviceExecutable(graph, steps), leaders[0]

    def _open(self, machine: Machine) -> Backend | None:
        """A device's back end, or None if the device is missing, emulated, or not the one calibrated."""
        if machine not in self._opened:
            self._opened[machine] = None
            with contextlib.suppress(ShoalError):
                backend = open_backend(machine.device.name, self._cpu.threads)
                device = backend.device()
                if not device.software and device.description == machine.device.description:
                    self._opened[machine] = backend
        return self._opened[machine]
