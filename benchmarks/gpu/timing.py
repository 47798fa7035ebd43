"""Races on a card. Contestants start their work and return, and the clock stops when the card is idle."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch as torch

import shoal as sh
from benchmarks.gpu import DEVICE
from benchmarks.gpu.workloads import Inputs
from benchmarks.report import RATIO, WHOLE, Figure, Row
from benchmarks.timing import DISQUALIFYING_ERROR, QUICK, Contestant, Pace, relative_error, time_in_turns

PLACE = "cuda" if torch.cuda.is_available() else "cpu"
"""Only a quick run, which rehearses this program, may have PyTorch on the CPU."""
SHOAL, EAGER = "Shoal", "PyTorch"
COMPILED = {"torch.compile": "default", "with CUDA graphs": "reduce-overhead"}
_PACE = Pace(rounds=5, seconds=0.15, pause=0.02)
_MOST_COMPARED = 1 << 20


class Times(NamedTuple):
    seconds: dict[str, float]
    """For one call of each contestant that ran."""

    def cells(self) -> Row:
        names = [SHOAL, EAGER, *COMPILED]
        return {x: Figure(self.seconds[x] * 1e6) if x in self.seconds else "did not run" for x in names}

    def speed(self, target: float | None = None) -> Row:
        """Over the faster form of torch.compile."""
        best = min((self.seconds[name] for name in COMPILED if name in self.seconds), default=None)
        ratio = Figure(best / self.seconds[SHOAL], RATIO, at_least=target) if best else "unknown"
        return {"Speed over torch.compile": ratio}

    def rate(self, nbytes: int) -> Row:
        return {"Shoal's GB/s": Figure(nbytes / self.seconds[SHOAL] / 1e9, WHOLE)}


def in_shoal(graph: sh.Graph, inputs: Inputs) -> Contestant:
    arrays = {name: cupy.asarray(x) for name, x in inputs.items()}
    return functools.partial(sh.Session(DEVICE).compile(graph).run_on_device, arrays)


def tensor(array: Any, *, trained: bool = False) -> Any:
    return fixed(torch.tensor(array, device=PLACE, requires_grad=trained))


def fixed(x: Any) -> Any:
    """Mark a tensor's address as fixed, which spares a CUDA graph a copy of it."""
    torch._dynamo.mark_static_address(x)
    return x


def compiled(
    function: Callable[..., Any], contestant: Callable[[Callable[..., Any]], Contestant]
) -> dict[str, Contestant]:
    """A contestant around each form of the compiled function."""
    torch.compiler.reset()  # past a few shapes it would fall back to eager

    def entry(mode: str) -> Contestant:
        run = contestant(torch.compile(function, mode=mode, dynamic=False, fullgraph=True))

        def step() -> Any:
            torch.compiler.cudagraph_mark_step_begin()
            return run()

        return step

    return {name: entry(mode) for name, mode in COMPILED.items()}


def race(
    contestants: Mapping[str, Contestant],
    expected: Sequence[Any],
    calls: int,
    quick: bool,
    peers_error: float = DISQUALIFYING_ERROR,
) -> Times:
    """Check every answer, then time `calls` calls at a time. A peer that cannot run is left out."""
    if PLACE != "cuda" and not quick:
        raise SystemExit("this PyTorch cannot use the card")
    wanted, entered = _on_host(expected), {}
    for name, contestant in contestants.items():
        try:
            error = relative_error(_on_host(contestant()), wanted)
            _repeat(contestant, 3)  # CUDA graphs are captured in these
        except Exception as problem:
            if name not in COMPILED:
                raise
            print(f"{name} did not run: {type(problem).__name__}: {problem}"[:2000], file=sys.stderr)
            continue
        if not error < (DISQUALIFYING_ERROR if name == SHOAL else peers_error):
            raise SystemExit(f"{name} gave a wrong answer, with a relative error of {error:.1e}")
        entered[name] = contestant
    return Times(_time(entered, 1 if quick else calls, quick))


@functools.cache
def copy_rate(quick: bool) -> float:
    """Bytes read and written in a second, by the driver's copy of more than the cache holds."""
    runtime, nbytes = cupy.cuda.runtime, 1 << (10 if quick else 30)
    source, target = cupy.asarray(np.random.default_rng(0).random(nbytes // 8)), cupy.cuda.alloc(nbytes)
    copy = functools.partial(
        runtime.memcpyAsync, target.ptr, source.data.ptr, nbytes, runtime.memcpyDefault, 0
    )
    return 2 * nbytes / _time({"copy": copy}, 10, quick)["copy"]


def _time(contestants: Mapping[str, Contestant], calls: int, quick: bool) -> dict[str, float]:
    batches = {name: functools.partial(_repeat, each, calls) for name, each in contestants.items()}
    pace = QUICK._replace(seconds=0, pause=1e-3) if quick else _PACE
    return {name: seconds / calls for name, seconds in time_in_turns(batches, pace).items()}


def _repeat(contestant: Contestant, calls: int) -> None:
    for _ in range(calls):
        contestant()
    cupy.cuda.runtime.deviceSynchronize()  # PyTorch has the same context


def _on_host(arrays: Sequence[Any]) -> list[Any]:
    """Of a large array, elements at even steps."""

    def fetched(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.detach().float().cpu().numpy()
        return x.get() if isinstance(x, cupy.ndarray) else x

    return [x.ravel()[:: x.size // _MOST_COMPARED | 1].copy() for x in map(fetched, arrays)]
