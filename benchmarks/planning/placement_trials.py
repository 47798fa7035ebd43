"""Times the planner's choice against other placements. Arguments: SCENARIO TIMING_JSON WORKLOAD..."""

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
from benchmarks.planning.llm_workload import language_model, step_inputs
from benchmarks.planning.scenarios import SCENARIOS, Testbed
from benchmarks.pretrained_models import MINILM, tokens
from benchmarks.timing import TimingConfig, check_and_time
from shoal import mesh
from shoal.ir import Array
from shoal.plan.cost.hardware import Cluster, DeviceProfile, LinkProfile, Machine
from shoal.plan.placement import Objective
from shoal.plan.planner import plan
from shoal.runtime.inputs import check_inputs

_STREAM = 16
_MAX_SLOWDOWN = 4
"""On a throttled link, a tensor-parallel placement this many times slower than rank 0 alone is left out of
the interleaved rounds, and the time of a single run is reported for it."""
_CHOSEN = "chosen"


class Workload(NamedTuple):
    graph: Callable[[], sh.Graph]
    inputs: Inputs
    objective: Objective


WORKLOADS = {
    "MiniLM 1x128": Workload(lambda: sh.load(MINILM.onnx_path()), tokens(1, 128), "latency"),
    "MiniLM 1x128, a stream": Workload(lambda: sh.load(MINILM.onnx_path()), tokens(1, 128), "throughput"),
    "SmolLM2, a token": Workload(lambda: language_model("BF16"), step_inputs(1, 256), "latency"),
}


def compare(
    workload: Workload, testbed: Testbed, meshes: Callable[[int], mesh.Mesh], config: TimingConfig
) -> dict[str, Any]:
    graph = workload.graph()
    sizes = check_inputs(graph, workload.inputs)[1]
    testbed.throttle(False)
    programs: dict[str, sh.Program | mesh.Pipeline] = {"0": sh.Session("cpu", 1).compile(graph)}
    for layout in ["1", *(f"0:1+1:{ratio}" for ratio in testbed.scenario.ratios)]:
        programs[layout] = meshes(len(programs)).compile(graph, sizes, placement=layout)
    for ratio in testbed.scenario.ratios if workload.objective == "throughput" else [1]:
        stages = list(map(mesh.Stage, _stages(graph, sizes, ratio)))
        programs[f"0,1 cut 1:{ratio}"] = meshes(len(programs)).pipeline(stages)
    testbed.throttle(True)
    programs[_CHOSEN] = chosen = meshes(0).compile(
        graph, sizes, placement="auto", objective=workload.objective
    )
    assert chosen.plan
    once = functools.partial(_seconds, inputs=workload.inputs)
    limit = _MAX_SLOWDOWN * min(once(programs["0"]) for _ in range(2))
    tensor_parallel = (name for name in programs if "+" in name and testbed.scenario.isolated)
    tried = {
        name: seconds
        for name in tensor_parallel
        if once(programs[name]) > limit and (seconds := once(programs[name])) > limit
    }
    counts = {name: _stream_length(x, workload) for name, x in programs.items() if name not in tried}
    runners = {
        name: functools.partial(_run, programs[name], [workload.inputs] * n) for name, n in counts.items()
    }
    tried |= {
        name: x / counts[name] for name, x in check_and_time(runners, runners["0"](), config).seconds.items()
    }
    return {
        "layout": chosen.plan.chosen.layout,
        "predicted": chosen.plan.chosen.seconds(workload.objective),
        "seconds": tried.pop(_CHOSEN),
        "tried": tried,
        "plan": chosen.plan.report(),
    }


def _stages(graph: sh.Graph, sizes: dict[str, int], ratio: float) -> list[sh.Graph]:
    """Cut a graph into two pipeline stages, of which the second has `ratio` times the work of the first."""
    machines = tuple(
        Machine("", 1 << 50, DeviceProfile("cpu", "default", 50 * x, 10 * x)) for x in (1, ratio)
    )
    cluster = Cluster(machines, {(0, 1): LinkProfile(0, 1, "default")})
    return plan(graph, cluster, sizes, placement="pipeline").graphs()


def _seconds(program: sh.Program | mesh.Pipeline, inputs: Inputs) -> float:
    return timeit.timeit(lambda: program.run(inputs), number=1)


def _stream_length(program: sh.Program | mesh.Pipeline, workload: Workload) -> int:
    """Return how many inputs to time per call. Streaming helps only if a stage runs off the coordinator."""
    if workload.objective == "latency" or not isinstance(program, mesh.Pipeline):
        return 1
    return _STREAM if not program.plan or program.plan.chosen.stages[-1].ranks[0] else 1


def _run(program: sh.Program | mesh.Pipeline, inputs: Sequence[Inputs]) -> list[Array]:
    if len(inputs) > 1 and isinstance(program, mesh.Pipeline):
        return list(program.stream(inputs))[-1]
    return program.run(inputs[0])


def main(scenario: str, config: TimingConfig, workloads: Sequence[str]) -> None:
    with contextlib.ExitStack() as stack:
        testbed = Testbed(SCENARIOS[scenario], stack)
        meshes = functools.cache(lambda number: testbed.connect())
        for name in workloads:
            print(
                json.dumps({"workload": name} | compare(WORKLOADS[name], testbed, meshes, config)), flush=True
            )


if __name__ == "__main__":
    main(sys.argv[1], TimingConfig(*json.loads(sys.argv[2])), sys.argv[3:])
