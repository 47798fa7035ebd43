"""Races the planner's choice against other placements. The arguments are a scene, a pace, and works."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import shoal as sh
from benchmarks.onnx_runtimes import Inputs
from benchmarks.planning.llm_workload import language_model, step
from benchmarks.planning.scenarios import SCENES, Site
from benchmarks.pretrained_models import MINILM, tokens
from benchmarks.timing import Pace, race
from shoal import mesh
from shoal.ir import Array
from shoal.plan.cost.hardware import Cluster, DeviceProfile, LinkProfile, Machine
from shoal.plan.placement import Objective
from shoal.plan.planner import plan
from shoal.runtime.inputs import check_inputs

_STREAM = 16
_HOPELESS = 4
"""A team that takes so many times as long as rank 0 alone over a link is not raced."""
_CHOSEN = "chosen"


class Work(NamedTuple):
    graph: Callable[[], sh.Graph]
    inputs: Inputs
    objective: Objective


WORKS = {
    "MiniLM 1x128": Work(lambda: sh.load(MINILM.onnx_path()), tokens(1, 128), "latency"),
    "MiniLM 1x128, a stream": Work(lambda: sh.load(MINILM.onnx_path()), tokens(1, 128), "throughput"),
    "SmolLM2, a token": Work(lambda: language_model("BF16"), step(1, 256), "latency"),
}


def compare(work: Work, site: Site, meshes: Callable[[int], mesh.Mesh], pace: Pace) -> dict[str, Any]:
    graph = work.graph()
    sizes = check_inputs(graph, work.inputs)[1]
    site.throttle(False)
    programs: dict[str, sh.Program | mesh.Pipeline] = {"0": sh.Session("cpu", 1).compile(graph)}
    for layout in ["1", *(f"0:1+1:{ratio}" for ratio in site.scene.ratios)]:
        programs[layout] = meshes(len(programs)).compile(graph, sizes, placement=layout)
    for ratio in site.scene.ratios if work.objective == "throughput" else [1]:
        stages = list(map(mesh.Stage, _stages(graph, sizes, ratio)))
        programs[f"0,1 cut 1:{ratio}"] = meshes(len(programs)).pipeline(stages)
    site.throttle(True)
    programs[_CHOSEN] = chosen = meshes(0).compile(graph, sizes, placement="auto", objective=work.objective)
    assert chosen.plan
    once = functools.partial(_seconds, inputs=work.inputs)
    limit = _HOPELESS * min(once(programs["0"]) for _ in range(2))
    teams = (name for name in programs if "+" in name and site.scene.apart)
    tried = {
        name: seconds
        for name in teams
        if once(programs[name]) > limit and (seconds := once(programs[name])) > limit
    }
    counts = {name: _runs_at_once(x, work) for name, x in programs.items() if name not in tried}
    contestants = {
        name: functools.partial(_run, programs[name], [work.inputs] * n) for name, n in counts.items()
    }
    tried |= {
        name: x / counts[name] for name, x in race(contestants, contestants["0"](), pace).seconds.items()
    }
    return {
        "layout": chosen.plan.chosen.layout,
        "predicted": chosen.plan.chosen.seconds(work.objective),
        "seconds": tried.pop(_CHOSEN),
        "tried": tried,
        "plan": chosen.plan.report(),
    }


def _stages(graph: sh.Graph, sizes: dict[str, int], ratio: float) -> list[sh.Graph]:
    """Of which the second has `ratio` times the work of the first."""
    machines = tuple(
        Machine("", 1 << 50, DeviceProfile("cpu", "default", 50 * x, 10 * x)) for x in (1, ratio)
    )
    cluster = Cluster(machines, {(0, 1): LinkProfile(0, 1, "default")})
    return plan(graph, cluster, sizes, placement="pipeline").graphs()


def _seconds(program: sh.Program | mesh.Pipeline, inputs: Inputs) -> float:
    return timeit.timeit(lambda: program.run(inputs), number=1)


def _runs_at_once(program: sh.Program | mesh.Pipeline, work: Work) -> int:
    """Runs overlap only where some stage is not the coordinator's."""
    if work.objective == "latency" or not isinstance(program, mesh.Pipeline):
        return 1
    return _STREAM if not program.plan or program.plan.chosen.stages[-1].ranks[0] else 1


def _run(program: sh.Program | mesh.Pipeline, inputs: Sequence[Inputs]) -> list[Array]:
    if len(inputs) > 1 and isinstance(program, mesh.Pipeline):
        return list(program.stream(inputs))[-1]
    return program.run(inputs[0])


def main(scene: str, pace: Pace, works: Sequence[str]) -> None:
    with contextlib.ExitStack() as stack:
        site = Site(SCENES[scene], stack)
        meshes = functools.cache(lambda number: site.connect())
        for name in works:
            print(json.dumps({"work": name} | compare(WORKS[name], site, meshes, pace)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Pace(*json.loads(sys.argv[2])), sys.argv[3:])
