"""What is known of devices and links, and the one rule for which figures may be compared.

Figures come from other machines and from files, so a record may hold any numbers. Only those that
`why_unusable` passes are ever computed with.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from shoal.errors import ShoalError

Calibration: TypeAlias = Literal["measured", "default", "uncalibrated"]
"""Measured on the machine itself, the default for its architecture, or a guess. The best comes first."""
Kind: TypeAlias = Literal["float32", "half", "int8", "int6", "int4", "integer", "convolution", "attention"]
"""A kind of product: a matmul by how its weights are stored, of bytes by bytes, a dense 3x3 convolution, or
attention. `int6` stands for the block formats of five and six bits."""

GIGA = 1e9
MAX_MACHINES = 1024
MAX_SAMPLES = 256

_LOWEST_RATE, _HIGHEST_RATE, _LONGEST_DELAY = 1e-9, 1e9, 3600
_CALIBRATIONS: tuple[Calibration, ...] = ("measured", "default", "uncalibrated")
_BYTES_PER_WEIGHT = {"half": 2, "int8": 34 / 32, "int6": 22 / 32, "int4": 18 / 32, "integer": 1}
_AXIS_WEIGHTS = (1, 0.5, 0.25)
"""How much a doubling of m, k and n sets two products apart."""


@dataclass(frozen=True)
class GemmTiming:
    """The speed of [m, k] by [k, n]. For attention those are the queries, the features and the keys."""

    kind: Kind
    m: int
    k: int
    n: int
    gflops: float


@dataclass(frozen=True)
class DeviceProfile:
    name: str
    calibration: Calibration
    gflops: float
    """Of a large float32 matmul."""
    gigabytes_per_second: float
    """Of reading the device's memory."""
    threads: int = 1
    dispatch_seconds: float = 2e-6
    """What each kernel adds to a run."""
    round_trip_seconds: float = 2e-6
    """What a run takes besides its kernels and its copies."""
    copy_gigabytes_per_second: float | None = None
    """Of inputs and outputs, for a device that does not work in the host's memory."""
    elementwise_gflops: float | None = None
    """Of all work that is not a product. By default, half of `gflops`."""
    samples: tuple[GemmTiming, ...] = ()
    description: str = ""

    def gflops_at(self, m: int, k: int, n: int, kind: Kind = "float32") -> float:
        """The roofline at this shape, bent to pass through the samples. The nearest count the most."""
        samples = [x for x in self.samples if x.kind == kind] or [
            x for x in self.samples if x.kind == "float32"
        ]
        if not samples:
            return self.gflops
        bend = total = 0.0
        for x in samples:
            steps = zip(_AXIS_WEIGHTS, (m / x.m, k / x.k, n / x.n))
            weight = (sum((scale * math.log2(ratio)) ** 2 for scale, ratio in steps) + 1e-6) ** -1.5
            bend += weight * math.log(x.gflops / self._roofline(x.m, x.k, x.n, x.kind))
            total += weight
        return self._roofline(m, k, n, kind) * math.exp(bend / total)

    def _roofline(self, m: int, k: int, n: int, kind: Kind) -> float:
        return min(self.gflops, self.gigabytes_per_second * 2 * m / _BYTES_PER_WEIGHT.get(kind, 4))

    def run_seconds(self, copied_bytes: float) -> float:
        """What a run takes besides its kernels, with so many bytes of inputs and outputs."""
        return self.round_trip_seconds + copied_bytes / ((self.copy_gigabytes_per_second or math.inf) * GIGA)


@dataclass(frozen=True)
class LinkProfile:
    latency_seconds: float
    """Of a small message, one way."""
    gigabytes_per_second: float
    calibration: Calibration

    def seconds(self, nbytes: float) -> float:
        return self.latency_seconds + nbytes / (self.gigabytes_per_second * GIGA)

    def then(self, onward: LinkProfile) -> LinkProfile:
        """This link and another, with a relay between them."""
        if broken := [x for x in (self, onward) if why_unusable(x)]:
            return broken[0]
        return LinkProfile(
            self.latency_seconds + onward.latency_seconds,
            min(self.gigabytes_per_second, onward.gigabytes_per_second),
            max(self.calibration, onward.calibration, key=_CALIBRATIONS.index),
        )


IN_PLACE = LinkProfile(0.0, _HIGHEST_RATE, "default")
"""From a rank to itself, or between the devices of one process, whose own figures count their copies."""
SHARED_MEMORY = LinkProfile(1e-6, 10.0, "default")
UNKNOWN_LINK = LinkProfile(5e-4, 0.1, "uncalibrated")


@dataclass(frozen=True)
class Machine:
    """One rank: a device, and the memory that it may use."""

    name: str
    memory: int
    device: DeviceProfile
    host: str = ""
    """Ranks that name the same host join through shared memory, and share its `cores`."""
    cores: int = 0
    teams: bool = True
    """Whether it can take part in tensor parallelism."""


@dataclass(frozen=True)
class Cluster:
    """Machines by rank. Inputs begin on rank 0, and outputs end there."""

    machines: tuple[Machine, ...]
    links: Mapping[tuple[int, int], LinkProfile] = field(default_factory=dict)
    """Each serves both ways. Two ranks that have none reach each other through rank 0."""

    def __post_init__(self) -> None:
        if not 0 < len(self.machines) <= MAX_MACHINES:
            raise ShoalError(f"a plan takes from 1 to {MAX_MACHINES} machines, not {len(self.machines)}")

    def link(self, a: int, b: int) -> LinkProfile:
        if a == b:
            return IN_PLACE
        if given := self.links.get((a, b)) or self.links.get((b, a)):
            return given
        return self.link(a, 0).then(self.link(0, b)) if a and b else UNKNOWN_LINK

    def why_unranked(self, rank: int) -> str | None:
        return why_left_out(self.machines[rank].device, self.link(0, rank))


def why_left_out(device: DeviceProfile, link: LinkProfile) -> str | None:
    """Why a device at the end of a link cannot be ranked."""
    if reason := why_unranked(device):
        return f"its device {reason}"
    return (reason := why_unranked(link)) and f"its link {reason}"


def why_unranked(figures: DeviceProfile | LinkProfile) -> str | None:
    """The ranking rule: measured and default figures may be compared, and a guess never, however good."""
    if figures.calibration not in ("measured", "default"):
        return why_unusable(figures) or "is uncalibrated"
    return why_unusable(figures)


def why_unusable(figures: DeviceProfile | LinkProfile) -> str | None:
    """What is wrong with the numbers themselves, as the end of a sentence."""
    rates: list[float | None] = [figures.gigabytes_per_second]
    if isinstance(figures, LinkProfile):
        delays = [figures.latency_seconds]
    else:
        if len(figures.samples) > MAX_SAMPLES:
            return f"has more than {MAX_SAMPLES} samples"
        if min([figures.threads, *(min(x.m, x.k, x.n) for x in figures.samples)]) < 1:
            return "has a size or a number of threads below 1"
        delays = [figures.dispatch_seconds, figures.round_trip_seconds]
        rates += [figures.gflops, figures.copy_gigabytes_per_second, figures.elementwise_gflops]
        rates += [x.gflops for x in figures.samples]
    for rate in rates:
        if rate is not None and not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
            problem = "out of range" if 0 < rate < math.inf else "not finite and positive"
            return f"has a rate of {rate:g}, which is {problem}"
    for delay in delays:
        if not 0 <= delay <= _LONGEST_DELAY:
            return f"has a delay of {delay:g} s, which is not from 0 to {_LONGEST_DELAY}"
    return None
