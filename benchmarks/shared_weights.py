"""Measures the memory of several programs that share weights, and a small call's latency during a large one.

The `startup` suite includes this benchmark, and `python -m benchmarks.shared_weights` runs it alone. It reads
/proc, so it needs Linux.
"""

from __future__ import annotations

import gc
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import shoal as sh
from benchmarks import THREADS
from benchmarks.fresh_process import fresh_process
from benchmarks.onnx_runtimes import Inputs
from benchmarks.pretrained_models import MINILM, RESNET, Model, image, tokens
from benchmarks.report import RATIO, Metric, Row, Table, mebibytes
from shoal.system import trim_heap

_NUM_PROGRAMS, _ROUNDS = 4, 5


def run() -> Iterator[Table]:
    yield Table(
        "Shared weights",
        "Resident memory that holds weights. Under `torch.compile` that includes the module's own tensors.",
        [
            _memory("MiniLM-L6, a load and a Session each", _programs, MINILM),
            _memory("MiniLM-L6 under `torch.compile`, a graph for each batch size", _torch_graphs, MINILM),
            _memory("ResNet-50 under `torch.compile`, a graph for each batch size", _torch_graphs, RESNET),
        ],
    )
    yield Table(
        "Overlapping calls",
        f"Two callers of one MiniLM-L6 Program, {THREADS} threads.",
        [_concurrent_calls()],
    )


def _memory(name: str, measure: Callable[[Model], list[int]], model: Model) -> Row:
    with fresh_process() as process:
        one, *_, several = process.submit(measure, model).result()
    return {
        "Programs": name,
        "One": mebibytes(one),
        f"All {_NUM_PROGRAMS}": mebibytes(several),
        "Ratio": Metric(several / one, RATIO, at_most=1.2),
    }


def _resident_bytes() -> int:
    gc.collect()
    trim_heap()
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _programs(model: Model) -> list[int]:
    """Open a model several times, and return the growth in resident memory after each, arenas included."""

    def open_and_run() -> sh.Program:
        program = sh.Session("cpu", THREADS).compile(sh.load(model.onnx_path()))
        program.run(tokens(1, 16))
        return program

    open_and_run()  # A warm-up, so that imports and kernel compilation are not counted.
    start, programs, sizes = _resident_bytes(), [], []
    for _ in range(_NUM_PROGRAMS):
        programs.append(open_and_run())
        sizes.append(_resident_bytes() - start)
    return sizes


def _torch_graphs(model: Model) -> list[int]:
    """Compile a module for several batch sizes, and return the bytes of weights held after each.

    The weight arrays are summed directly, because PyTorch's own memory grows with each graph that it traces.
    """
    import torch

    module, sizes = model.module(), []
    compiled = torch.compile(module, backend="shoal", dynamic=False)
    module_bytes = sum(x.nbytes for x in module.state_dict().values())
    for batch in range(1, _NUM_PROGRAMS + 1):
        inputs = tokens(1, 16) if model == MINILM else image()
        with torch.no_grad():
            compiled(**{name: torch.from_numpy(x.repeat(batch, 0)) for name, x in inputs.items()})
        sizes.append(module_bytes + _packed_weight_bytes())
    return sizes


def _packed_weight_bytes() -> int:
    from shoal.compiler.weight_preparation import _cache

    arrays = {id(x): x for weight in _cache.values() for x in (weight.memory, *weight.params)}
    return sum(x.nbytes for x in arrays.values())


def _concurrent_calls() -> Row:
    program = sh.Session("cpu", THREADS).compile(sh.load(MINILM.onnx_path()))
    small, large = tokens(1, 32), tokens(32, 256)

    def seconds(inputs: Inputs) -> float:
        started = time.perf_counter()
        program.run(inputs)
        return time.perf_counter() - started

    alone, large_alone = (min(seconds(inputs) for _ in range(3)) for inputs in (small, large))
    during = []
    with ThreadPoolExecutor(1) as thread:
        for _ in range(_ROUNDS):
            call = thread.submit(seconds, large)
            time.sleep(large_alone / 5)
            during.append(seconds(small))
            call.result()
    return {
        "32 x 256, ms": Metric(large_alone * 1e3),
        "1 x 32 alone, ms": Metric(alone * 1e3),
        "1 x 32 during it, ms": Metric(statistics.median(during) * 1e3),
        "Slowest of those over the large call": Metric(max(during) / large_alone, "{:.3f}", at_most=0.1),
    }


if __name__ == "__main__":
    for table in run():
        print(table.markdown(), end="\n\n", flush=True)
