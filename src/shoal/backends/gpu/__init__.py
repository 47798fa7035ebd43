"""What the GPU back ends share. Each adds a renderer and a `GpuDriver`."""

from __future__ import annotations

import abc

from shoal.backends.base import Backend, Executable, require_dtypes
from shoal.backends.gpu.driver import GpuDriver
from shoal.backends.gpu.executable import GpuExecutable
from shoal.backends.shape_tables import compile_with_tables
from shoal.compiler.capabilities import Capabilities
from shoal.compiler.pipeline import make_launch_plan
from shoal.ir import DType, Graph, Node
from shoal.kernels.gpu.attention import MAX_HEAD_DIM
from shoal.kernels.gpu.gemm import BLOCK_PANEL
from shoal.ops.activations import Gelu
from shoal.ops.dot_product_attention import Attention


class GpuBackend(Backend):
    @abc.abstractmethod
    def card(self) -> GpuDriver:
        """The same one for as long as the process lives, since it keeps the compiled kernels."""

    def compile(self, graph: Graph) -> Executable:
        return compile_with_tables(graph, self.device(), self._compile)

    def _compile(self, graph: Graph) -> Executable:
        plan = make_launch_plan(graph, CAPABILITIES)
        require_dtypes(plan.raised, self.device())
        return GpuExecutable(plan, self.card())


def _has_kernel(node: Node) -> bool:
    if isinstance(node.op, Attention):
        features = node.inputs[2].shape[-1]
        few = isinstance(features, int) and features <= MAX_HEAD_DIM
        return few and all(0 not in value.shape for value in node.inputs)
    return node.op == Gelu(tanh_form=False)


def _panel_width(dtype: DType) -> int:
    """Panels of one column are a transposed matrix, which a team and the vendor's library both read well."""
    return BLOCK_PANEL if dtype is DType.uint8 else 1


CAPABILITIES = Capabilities(_has_kernel, _panel_width, rearranges_operands=False, calls_blas=True)
