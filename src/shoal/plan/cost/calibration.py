"""Measuring a device or a link, and what to assume of a device that has not been measured."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from shoal import progress
from shoal.backends import device_traits
from shoal.backends.base import Backend, Device
from shoal.errors import ShoalError
from shoal.ir import Graph
from shoal.plan.cost import calibration_cache, microbenchmarks
from shoal.plan.cost.cost_model import CostModel, OpCost, seconds
from shoal.plan.cost.hardware import GIGA, DeviceProfile, GemmTiming, LinkProfile, Machine
from shoal.runtime.program import Program
from shoal.runtime.segments import compile_graph
from shoal.system import usable_cores, usable_memory

_STREAMED_BYTES = 80 << 20
_ROUNDS = 5
_TURN_SECONDS = 0.004
_TRIAL_SECONDS = 0.3
_STREAM_SECONDS = 0.04
_LONG_RUN_SECONDS = 0.012
"""After a run this long, a probe tries no more rows."""
_CHAIN = 33
_COPIED_ROWS = 1 << 20
_LINK_SECONDS = 0.05
_LARGEST_MESSAGE = 4 << 20
_FREE_MEMORY = 0.9
"""The share of a machine's memory that a plan may count on."""
_CORE_GFLOPS = {"avx512": 100.0, "avx2": 60.0, "neon": 35.0, "sse2": 15.0}
_CORE_GIGABYTES_PER_SECOND = 14.0


class Session(Protocol):
    """What this needs of the real one, which is a layer above."""

    @property
    def backend(self) -> Backend: ...


def local_machine(session: Session, name: str, *, measure: bool = False) -> Machine:
    """This process as a rank. With `measure`, a device that has no saved figures is calibrated first."""
    device, threads = session.backend.device(), session.backend.threads
    if measure and not calibration_cache.find(device, threads):
        return dataclasses.replace(calibrate(session), name=name)
    return dataclasses.replace(known_machine(device, threads), name=name)


def known_machine(device: Device, threads: int) -> Machine:
    """A device of this machine, with its saved figures or else those that are assumed."""
    saved = calibration_cache.find(device, threads)
    return _machine(device, saved.device if saved else assumed(device, threads))


def assumed(device: Device, threads: int) -> DeviceProfile:
    """The default for a CPU's instruction set. Of any other device there is only a guess."""
    if not device_traits(device.name).is_host:
        return DeviceProfile(device.name, "uncalibrated", 1e3, 100.0, threads, description=device.description)
    from shoal.backends.cpu.target_machine import host_machine

    cores = min(threads, usable_cores())
    gflops = _CORE_GFLOPS[host_machine().target.name] * cores
    bandwidth = _CORE_GIGABYTES_PER_SECOND * cores**0.6
    return DeviceProfile(device.name, "default", gflops, bandwidth, threads, description=device.description)


def calibrate(session: Session) -> Machine:
    """Measure a session's device, and save its figures for later plans."""
    device = session.backend.device()
    figures = measure_device(session, min(_STREAMED_BYTES, _memory(device) // 32))
    calibration_cache.save(device, machine := _machine(device, figures))
    return machine


def measure_device(session: Session, streamed_bytes: int = _STREAMED_BYTES) -> DeviceProfile:
    """All the trials take turns, so that a burst of other work spoils no one figure.

    A slow device gets fewer layers, rows and turns, so that it too is done in seconds.
    """
    backend, device = session.backend, session.backend.device()
    one, chain = (_trials(backend, microbenchmarks.kernels(count), (1,))[0] for count in (1, _CHAIN))
    (layer,) = _trials(backend, microbenchmarks.stream("float32", 0, 1), (1,))
    each = max(min(layer.run() for _ in range(3)) - min(one.run() for _ in range(3)), 1e-6)
    wanted = microbenchmarks.products(streamed_bytes, most_layers=int(_STREAM_SECONDS / each))
    with progress.task(f"Calibrating {device.name}", len(wanted) + _ROUNDS, "steps") as advance:
        sweep = _trials(backend, microbenchmarks.elementwise(), (128, 4096))[-1]
        is_host = device_traits(device.name).is_host
        copies = [] if is_host else _trials(backend, microbenchmarks.copies(), (_COPIED_ROWS,))
        products = _trials(backend, wanted[0].build(), wanted[0].rows)
        for probe in wanted[1:]:
            advance(1)
            with contextlib.suppress(ShoalError):  # a device may lack a type, and then has no such samples
                products += _trials(backend, probe.build(), probe.rows)
        advance(1)
        for _ in range(_ROUNDS):
            for trial in (one, chain, sweep, *copies, *products):
                trial.take_turn()
            advance(1)
    dispatch = max(chain.seconds - one.seconds, 0) / (_CHAIN - 1)
    round_trip = max(one.seconds - 2 * dispatch, 0)
    figures = DeviceProfile(device.name, "measured", GIGA, GIGA, backend.threads, dispatch, round_trip)
    stream = sum(work.nbytes for work in products[0].works) / GIGA / products[0].net_seconds(figures)
    figures = dataclasses.replace(
        figures,
        gigabytes_per_second=stream,
        elementwise_gflops=_gigaflop(sweep.works) / sweep.net_seconds(figures),
        copy_gigabytes_per_second=next(
            (8 * _COPIED_ROWS / GIGA / x.net_seconds(figures) for x in copies), None
        ),
    )
    samples = tuple(sample for trial in products for sample in trial.samples(figures))
    peak = max(sample.gflops for sample in samples if sample.kind == "float32")
    return dataclasses.replace(figures, gflops=peak, samples=samples, description=device.description)


def measure_link(exchange: Callable[[int], object]) -> LinkProfile:
    """`exchange` sends so many bytes and waits for a short reply. Messages grow while they are quick."""

    def typical(nbytes: int, most: int) -> float:
        times: list[float] = []
        while len(times) < 2 or (len(times) < most and sum(times) < _LINK_SECONDS):
            started = time.perf_counter()
            exchange(nbytes)
            times.append(time.perf_counter() - started)
        return statistics.median_low(times)

    empty, nbytes = typical(0, 25), 16 << 10
    while (full := typical(nbytes, 3)) < empty + _LINK_SECONDS and nbytes < _LARGEST_MESSAGE:
        nbytes *= 4
    return LinkProfile(empty / 2, nbytes / GIGA / max(full - empty, full / 4), "measured")


class _Trial:
    """A probe at one number of rows."""

    def __init__(self, graph: Graph, program: Program, rows: int) -> None:
        pricer = CostModel(graph, {"rows": rows})
        self.works = [work for node in graph.nodes for work in pricer.works(node)]
        self._program, self._inputs = program, {"x": np.ones((rows, 1), np.float32)}
        self._times: list[float] = []

    @property
    def seconds(self) -> float:
        return statistics.median(self._times)

    def run(self) -> float:
        started = time.perf_counter()
        self._program.run(self._inputs)
        return time.perf_counter() - started

    def take_turn(self) -> None:
        """The first run wakes the threads and takes the new sizes, so it counts only if it is long."""
        if sum(self._times) > _TRIAL_SECONDS:
            return
        times = [self.run()]
        while times[0] < 2 * _TURN_SECONDS and sum(times[1:]) < _TURN_SECONDS:
            times.append(self.run())
        self._times.append(statistics.median(times[1:] or times))

    def net_seconds(self, figures: DeviceProfile, besides: float = 0) -> float:
        """Without the overheads, which noise must not let swallow the whole."""
        launches = sum(work.launches for work in self.works) * figures.dispatch_seconds
        return max(self.seconds - figures.round_trip_seconds - launches - besides, self.seconds / 10)

    def samples(self, figures: DeviceProfile) -> list[GemmTiming]:
        products = [work for work in self.works if work.kind]
        others = sum(seconds(work._replace(launches=0), figures) for work in self.works if not work.kind)
        gflops = _gigaflop(products) / self.net_seconds(figures, others)
        shapes = dict.fromkeys((work.kind, work.shape) for work in products)
        return [GemmTiming(kind, *shape, gflops) for kind, shape in shapes if kind]


def _trials(backend: Backend, graph: Graph, rows: tuple[int, ...]) -> list[_Trial]:
    program, trials = Program(graph, compile_graph(backend, graph)), []
    for count in rows:
        trials.append(trial := _Trial(graph, program, count))
        if trial.run() > _LONG_RUN_SECONDS and trial.run() > _LONG_RUN_SECONDS:
            break
    return trials


def _gigaflop(works: list[OpCost]) -> float:
    return sum(work.elements * work.flops_each for work in works) / GIGA


def _machine(device: Device, figures: DeviceProfile) -> Machine:
    return Machine(device.name, _memory(device), figures, cores=usable_cores())


def _memory(device: Device) -> int:
    return int((device.memory or usable_memory()) * _FREE_MEMORY)
