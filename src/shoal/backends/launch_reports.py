"""A plan's launches, in a user's terms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from shoal.backends.base import KernelReport
from shoal.compiler.fusion.groups import Launch
from shoal.errors import ShoalError
from shoal.ir import Node, Size
from shoal.ir.sizes import evaluate
from shoal.ir.types import MAX_ELEMENTS
from shoal.ops.indexing import index_error


def report(name: str, launch: Launch, sizes: Mapping[str, int]) -> KernelReport:
    times = launch.loop.times if launch.loop else 1
    return KernelReport(
        name,
        tuple(node.op.name for node in launch.nodes),
        tuple(evaluate(size, sizes) for size in launch.shape),
        launch.nodes[0].origin if launch.nodes else "",
        evaluate(launch.template.flops * times, sizes),
        sum(evaluate(size * times, sizes) for size in launch.traffic),
        evaluate(times, sizes),
    )


def require_countable(domains: Iterable[Size], sizes: Mapping[str, int]) -> None:
    """`domains` count the launches' elements. With a broadcast they can be far more than memory holds."""
    if any(evaluate(size, sizes) > MAX_ELEMENTS for size in domains):
        raise ShoalError("with these inputs a tensor is too large: the limit is 2**48 elements")


def bad_index(node: Node, index: int, size: int) -> ShoalError:
    return ShoalError(f"{node.op.name}: {index_error(index, size)} ({node.origin})")
