"""The WebAssembly back end: it compiles a graph's CPU kernels into one module, for a browser to run."""

from __future__ import annotations

from shoal.backends.base import Backend, Device
from shoal.backends.cpu import capabilities
from shoal.backends.wasm.executable import WasmExecutable
from shoal.backends.wasm.wasm_runtime import WasmHost
from shoal.compiler.passes.lower_sort import sort_in_kernels
from shoal.compiler.pipeline import make_launch_plan
from shoal.ir import Graph
from shoal.kernels.lang.target import WASM


class WasmBackend(Backend):
    """Compiles graphs for a `WasmHost`. It needs that host, so it cannot be opened by a device name."""

    def __init__(self, host: WasmHost) -> None:
        super().__init__(1, self.devices("wasm")[0])
        self.host = host

    @classmethod
    def devices(cls, family: str) -> list[Device]:
        return [Device(family, "WebAssembly with SIMD, in a browser")]

    def lower_host_ops(self, graph: Graph) -> Graph:
        return sort_in_kernels(graph)

    def compile(self, graph: Graph) -> WasmExecutable:
        return WasmExecutable(make_launch_plan(graph, capabilities(WASM)), self.host, graph.name)
