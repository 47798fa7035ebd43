"""What programs and callers share: the memory of several programs, and a small call beside a large one.

Run it alone with `python -m benchmarks.sharing`. It reads /proc, so it needs Linux.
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
from benchmarks.isolation import fresh_process
from benchmarks.onnx_runtimes import Inputs
from benchmarks.pretrained_models import MINILM, RESNET, Model, image, tokens
from benchmarks.report import RATIO, Figure, Row, Table, mebibytes
from shoal.system import trim_heap

_COPIES, _ROUNDS = 4, 5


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
        "Overlapping calls", f"Two callers of one MiniLM-L6 Program, {THREADS} threads.", [_overlap()]
    )


def _memory(name: str, measure: Callable[[Model], list[int]], model: Model) -> Row:
    with fresh_process() as process:
        one, *_, several = process.submit(measure, model).result()
    return {
        "Programs": name,
        "One": mebibytes(one),
        f"All {_COPIES}": mebibytes(several),
        "Ratio": Figure(several / one, RATIO, at_most=1.2),
    }


def _resident() -> int:
    gc.collect()
    trim_heap()
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _programs(model: Model) -> list[int]:
    """Each measure is how much the process has grown, so it includes the graphs and the arenas."""

    def open_and_run() -> sh.Program:
        program = sh.Session("cpu", THREADS).compile(sh.load(model.onnx_path()))
        program.run(tokens(1, 16))
        return program

    open_and_run()  # for the imports and the kernel cache
    start, programs, sizes = _resident(), [], []
    for _ in range(_COPIES):
        programs.append(open_and_run())
        sizes.append(_resident() - start)
    return sizes


def _torch_graphs(model: Model) -> list[int]:
    """The weights are counted one by one, since PyTorch's own memory grows with each graph that it traces."""
    import torch

    module, sizes = model.module(), []
    compiled = torch.compile(module, backend="shoal", dynamic=False)
    own = sum(x.nbytes for x in module.state_dict().values())
    for batch in range(1, _COPIES + 1):
        inputs = tokens(1, 16) if model == MINILM else image()
        with torch.no_grad():
            compiled(**{name: torch.from_numpy(x.repeat(batch, 0)) for name, x in inputs.items()})
        sizes.append(own + _held_by_shoal())
    return sizes


def _held_by_shoal() -> int:
    from shoal.compiler.weight_preparation import _cache

    arrays = {id(x): x for weight in _cache.values() for x in (weight.memory, *weight.params)}
    return sum(x.nbytes for x in arrays.values())


def _overlap() -> Row:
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
        "32 x 256, ms": Figure(large_alone * 1e3),
        "1 x 32 alone, ms": Figure(alone * 1e3),
        "1 x 32 during it, ms": Figure(statistics.median(during) * 1e3),
        "Slowest of those over the large call": Figure(max(during) / large_alone, "{:.3f}", at_most=0.1),
    }


if __name__ == "__main__":
    for table in run():
        print(table.markdown(), end="\n\n", flush=True)
