"""Hardware profiles of devices and links, and the rule for which profiles the planner may compare.

Profiles come from other machines and from files, so they may hold any numbers. The planner computes only with
those that `why_invalid` accepts.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypeVar, get_args

from shoal.errors import ShoalError
from shoal.ir import Array

Calibration: TypeAlias = Literal["measured", "default", "uncalibrated"]
"""Where a profile's numbers came from, most trusted first: measured on the machine itself, the default for
its architecture, or a guess."""
GemmKind: TypeAlias = Literal[
    "float32", "half", "int8", "int6", "int4", "integer", "convolution", "attention"
]
"""The kinds of matmul-like op that are timed separately. The first five are matmuls by how their weights are
stored, and `int6` covers the block formats of five and six bits. `integer` is an int8 by int8 matmul, and
`convolution` is a dense 3x3 one."""

_Bytes = TypeVar("_Bytes", float, Array)

GIGA = 1e9
MAX_MACHINES = 1024
MAX_SAMPLES = 256

_MIN_RATE, _MAX_RATE, _MAX_DELAY = 1e-9, 1e9, 3600
_BYTES_PER_WEIGHT = {"half": 2, "int8": 34 / 32, "int6": 22 / 32, "int4": 18 / 32, "integer": 1}
_AXIS_WEIGHTS = (1, 0.5, 0.25)
"""How much a doubling of M, of K and of N adds to the distance between two matmul shapes."""


@dataclass(frozen=True)
class GemmTiming:
    """The measured speed of an [m, k] by [k, n] matmul.

    For attention, m is the number of queries, k the head dimension and n the number of keys.
    """

    kind: GemmKind
    m: int
    k: int
    n: int
    gflops: float


@dataclass(frozen=True)
class DeviceProfile:
    """The speeds and overheads of one device, from which the cost model predicts the time of an op."""

    name: str
    calibration: Calibration
    gflops: float
    """The device's peak speed on a large float32 matmul."""
    gigabytes_per_second: float
    """The bandwidth of reading the device's own memory."""
    threads: int = 1
    dispatch_seconds: float = 2e-6
    """The overhead of launching one kernel."""
    round_trip_seconds: float = 2e-6
    """The fixed overhead of one run of a program, apart from its kernels and its copies."""
    copy_gigabytes_per_second: float | None = None
    """The bandwidth of copies between the host and the device, or None if the device uses host memory."""
    elementwise_gflops: float | None = None
    """The device's speed on every op that is not a matmul. None stands for half of `gflops`."""
    samples: tuple[GemmTiming, ...] = ()
    description: str = ""

    def gflops_at(self, m: int, k: int, n: int, kind: GemmKind = "float32") -> float:
        """The predicted speed of a matmul of this shape: the roofline model, corrected by measured samples.

        The correction is interpolated by inverse distance, so a shape that was sampled gets its measured
        speed.
        """
        samples = [x for x in self.samples if x.kind == kind]
        samples = samples or [x for x in self.samples if x.kind == "float32"]
        if not samples:
            return self.gflops
        correction = total = 0.0
        for x in samples:
            ratios = zip(_AXIS_WEIGHTS, (m / x.m, k / x.k, n / x.n))
            weight = (sum((scale * math.log2(ratio)) ** 2 for scale, ratio in ratios) + 1e-6) ** -1.5
            correction += weight * math.log(x.gflops / self._roofline(x.m, x.kind))
            total += weight
        return self._roofline(m, kind) * math.exp(correction / total)

    def _roofline(self, m: int, kind: GemmKind) -> float:
        """The lower of the peak speed and the speed at which memory can deliver weights for `m` rows."""
        return min(self.gflops, self.gigabytes_per_second * 2 * m / _BYTES_PER_WEIGHT.get(kind, 4))

    def run_overhead(self, copied_bytes: float) -> float:
        """The time that a run takes apart from its kernels, given the bytes of its inputs and outputs."""
        return self.round_trip_seconds + copied_bytes / ((self.copy_gigabytes_per_second or math.inf) * GIGA)


@dataclass(frozen=True)
class LinkProfile:
    """The latency and bandwidth of the connection between two ranks."""

    latency_seconds: float
    """The one-way time of a small message."""
    gigabytes_per_second: float
    calibration: Calibration

    @property
    def bytes_per_second(self) -> float:
        return self.gigabytes_per_second * GIGA

    def seconds(self, nbytes: _Bytes) -> _Bytes:
        """The time to send a message of this size one way, or each time for an array of sizes."""
        return self.latency_seconds + nbytes / self.bytes_per_second

    def followed_by(self, onward: LinkProfile) -> LinkProfile:
        """The profile of a route that takes this link to a relay, and the link `onward` from there."""
        if invalid := [x for x in (self, onward) if why_invalid(x)]:
            return invalid[0]
        return LinkProfile(
            self.latency_seconds + onward.latency_seconds,
            min(self.gigabytes_per_second, onward.gigabytes_per_second),
            max(self.calibration, onward.calibration, key=get_args(Calibration).index),
        )


LOCAL_LINK = LinkProfile(0.0, _MAX_RATE, "default")
"""The link from a rank to itself, which is free. A device's own profile accounts for copies to and from
it."""
SHARED_MEMORY = LinkProfile(1e-6, 10.0, "default")
UNKNOWN_LINK = LinkProfile(5e-4, 0.1, "uncalibrated")


@dataclass(frozen=True)
class Machine:
    """One rank of a cluster: a device, and the memory that a plan may use on it."""

    name: str
    memory: int
    device: DeviceProfile
    host: str = ""
    """The physical host, if known. Ranks on one host all-reduce through shared memory, and share its
    `cores`."""
    cores: int = 0
    teams: bool = True
    """Whether the rank can be in a tensor-parallel group. Cluster files and messages store this field's
    name."""


@dataclass(frozen=True)
class Cluster:
    """The machines to plan for, indexed by rank.

    A graph's inputs start on rank 0, and its outputs end there.
    """

    machines: tuple[Machine, ...]
    links: Mapping[tuple[int, int], LinkProfile] = field(default_factory=dict)
    """The link for each pair of ranks, in both directions. Two ranks with no link communicate through rank
    0."""

    def __post_init__(self) -> None:
        if not 0 < len(self.machines) <= MAX_MACHINES:
            raise ShoalError(f"a plan takes from 1 to {MAX_MACHINES} machines, not {len(self.machines)}")

    def link(self, a: int, b: int) -> LinkProfile:
        if a == b:
            return LOCAL_LINK
        if direct := self.links.get((a, b)) or self.links.get((b, a)):
            return direct
        return self.link(a, 0).followed_by(self.link(0, b)) if a and b else UNKNOWN_LINK

    def why_unranked(self, rank: int) -> str | None:
        return why_left_out(self.machines[rank].device, self.link(0, rank))


def why_left_out(device: DeviceProfile, link: LinkProfile) -> str | None:
    """Why the planner cannot compare a device behind this link with others, or None if it can."""
    if reason := why_unranked(device):
        return f"its device {reason}"
    return (reason := why_unranked(link)) and f"its link {reason}"


def why_unranked(profile: DeviceProfile | LinkProfile) -> str | None:
    """Why the planner may not compare a profile with others, as the end of a sentence, or None if it may.

    Measured and default profiles may be compared. A guess never may, however fast it looks.
    """
    is_calibrated = profile.calibration in ("measured", "default")
    return why_invalid(profile) or (None if is_calibrated else "is uncalibrated")


def why_invalid(profile: DeviceProfile | LinkProfile) -> str | None:
    """What is wrong with a profile's numbers, as the end of a sentence, or None if they are all in range."""
    rates: list[float | None] = [profile.gigabytes_per_second]
    if isinstance(profile, LinkProfile):
        delays = [profile.latency_seconds]
    else:
        if len(profile.samples) > MAX_SAMPLES:
            return f"has more than {MAX_SAMPLES} samples"
        if min([profile.threads, *(min(x.m, x.k, x.n) for x in profile.samples)]) < 1:
            return "has a size or a number of threads below 1"
        delays = [profile.dispatch_seconds, profile.round_trip_seconds]
        rates += [profile.gflops, profile.copy_gigabytes_per_second, profile.elementwise_gflops]
        rates += [x.gflops for x in profile.samples]
    for rate in rates:
        if rate is not None and not _MIN_RATE <= rate <= _MAX_RATE:
            problem = "out of range" if 0 < rate < math.inf else "not finite and positive"
            return f"has a rate of {rate:g}, which is {problem}"
    for delay in delays:
        if not 0 <= delay <= _MAX_DELAY:
            return f"has a delay of {delay:g} s, which is not from 0 to {_MAX_DELAY}"
    return None
