"""What `Session("auto")` does once an accelerator has been calibrated: plan on this machine's devices."""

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
from shoal.plan.multi_device import DeviceStep, MultiDeviceExecutable, sharded_steps
from shoal.plan.placement import Objective, Plan
from shoal.plan.planner import NoRoom, plan, with_shards
from shoal.runtime.segments import compile_graph

_BETWEEN_THREADS = LinkProfile(5e-5, 1e6, "default")
"""Python hands the arrays on. Each device's own figures count its copies."""


def plan_locally(
    graph: Graph,
    machines: Sequence[Machine],
    sizes: Mapping[str, int] | None,
    objective: Objective = "latency",
    placement: str = "auto",
) -> Plan:
    """For the devices of one process, of which the first is the CPU."""
    links = dict.fromkeys(itertools.combinations(range(len(machines)), 2), _BETWEEN_THREADS)
    found = plan(graph, Cluster(tuple(machines), links), sizes, objective, placement, ("single", "pipeline"))
    return with_shards(found) if placement == "auto" else found


def one_family(accelerators: Sequence[Machine]) -> list[Machine]:
    """Those of the fastest one's kind, since one card may be both `cuda:0` and `webgpu`."""
    ranked = [x.device for x in accelerators if not why_unranked(x.device)]
    family = max(ranked, key=lambda device: device.gflops).name.partition(":")[0] if ranked else None
    return [x for x in accelerators if x.device.name.partition(":")[0] == family]


class LocalDevices:
    """The CPU and the calibrated accelerators. One is opened only when a plan uses it."""

    def __init__(self, cpu: Backend) -> None:
        self._cpu, self._saved = cpu, calibration_cache.accelerators()
        self._home = known_machine(cpu.device(), cpu.threads)
        self._opened: dict[Machine, Backend | None] = {self._home: cpu}

    def strongest(self) -> Backend:
        """The device for large work."""
        fastest_first = sorted([self._home, *self._saved], key=lambda machine: -machine.device.gflops)
        return next(filter(None, map(self._open, fastest_first)))

    def compile(
        self, graph: Graph, sizes: Mapping[str, int] | None
    ) -> tuple[Executable, Backend, Plan | None]:
        """Also the back end that has most of it. A device that is gone or refuses is passed over."""
        remaining = list(self._saved)
        while accelerators := one_family(remaining):
            try:
                found = plan_locally(graph, [self._home, *accelerators], sizes)
            except NoRoom:
                break
            machines = found.cluster.machines
            used = [machines[rank] for rank in range(len(machines)) if rank not in found.left_out]
            if used == [self._home]:
                return compile_graph(self._cpu, graph), self._cpu, found
            if not (failed := [machine for machine in used if not self._open(machine)]):
                with contextlib.suppress(ShoalError):
                    return *self._carry_out(graph, found), found
            remaining = [x for x in remaining if x not in (failed or used)]
        return compile_graph(self._cpu, graph), self._cpu, None

    def _carry_out(self, graph: Graph, found: Plan) -> tuple[Executable, Backend]:
        backends = [self._opened.get(machine) or self._cpu for machine in found.cluster.machines]
        leaders = [backends[stage.ranks[0]] for stage in found.chosen.stages]
        if found.shards:
            workers = [backends[rank] for rank in found.shards.ranks]
            steps = sharded_steps(found.shards.graph, found.shards.shardings, workers)
        elif len(leaders) > 1:
            steps = [[DeviceStep(*pair)] for pair in zip(found.graphs(), leaders)]
        else:
            return compile_graph(leaders[0], graph), leaders[0]
        return MultiDeviceExecutable(graph, steps), leaders[0]

    def _open(self, machine: Machine) -> Backend | None:
        if machine not in self._opened:
            self._opened[machine] = None
            with contextlib.suppress(ShoalError):
                backend = open_backend(machine.device.name, self._cpu.threads)
                device = backend.device()
                if not device.software and device.description == machine.device.description:
                    self._opened[machine] = backend
        return self._opened[machine]
