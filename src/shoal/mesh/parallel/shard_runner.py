"""One rank's part in a tensor-parallel team: its shard, compiled around a join, and its runs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from shoal import ops
from shoal.backends import device_traits
from shoal.backends.cpu.all_reduce import MAILBOX_BYTES, NativeAllReduce
from shoal.compiler.buffers import ExternalBuffer
from shoal.ir import Array, Checks, Graph, Node, TensorType, Value, apply
from shoal.ir.graph import unused_name
from shoal.ir.rewrite import ValueMap, clone_interface, replay
from shoal.mesh.collectives.all_reduce import PersistentAllReduce
from shoal.mesh.transport import messages as m
from shoal.ops.all_reduce import AllReduce
from shoal.ops.control_flow import RunSubgraph
from shoal.ops.views import narrow
from shoal.runtime.program import Program
from shoal.session import Session

_AFTER_A_RUN, _AFTER_A_FAILURE = 2, 1 << 32
"""How far the turns jump. Both are even, to keep the staging's alternation. No rank can reach the second."""


class ShardRunner:
    """The first rank leads: it is given a run's inputs, cues the others with them, and has the outputs."""

    def __init__(self, join: PersistentAllReduce, ring: int, session: Session, shard: Graph) -> None:
        self._join, self._ring, self._jump = join, ring, _AFTER_A_RUN
        self._program = compile_shard(session, shard, join)
        self.leader, self.inputs, self.outputs = join.ranks[0], self._program.inputs, list(shard.outputs)

    def run(self, inputs: m.Tensors) -> list[Array]:
        join = self._join
        last, cue = join.start, m.Cue(self._ring, join.turn + self._jump)
        self._jump = _AFTER_A_FAILURE
        with join.running(cue.turn):
            if deaf := join.ring_bells(last, self._terse(cue.turn, inputs)):
                join.group.post_to_all(deaf, m.Channel.REQUEST, cue, inputs)
            *outputs, _ = self._program.run(inputs)
        self._jump = _AFTER_A_RUN
        return outputs

    def follow(self, cue: m.Cue, inputs: m.Tensors) -> None:
        """This run, and any that are cued right after it. An error reaches the leader through the join."""
        turn = cue.turn
        with contextlib.suppress(Exception):
            while True:
                with self._join.running(turn):
                    self._program.run(inputs)
                if (terse := self._join.listen()) is None:
                    return
                turn, inputs = self._spelled_out(terse)

    def _terse(self, turn: int, inputs: m.Tensors) -> bytes | None:
        """A small cue as the turn, the shapes and the elements, since the ranks all know the rest."""
        arrays = [
            x
            for name, tensor in self.inputs.items()
            if (x := inputs.get(name)) is not None and (x.dtype, x.ndim) == (tensor.dtype.numpy, tensor.ndim)
        ]
        if len(arrays) < len(self.inputs) or sum(x.nbytes for x in arrays) > MAILBOX_BYTES:
            return None
        numbers = np.array([turn, *(size for x in arrays for size in x.shape)], np.int64)
        return b"".join(x.tobytes() for x in (numbers, *arrays))

    def _spelled_out(self, terse: bytes) -> tuple[int, m.Tensors]:
        numbers = np.frombuffer(terse, np.int64, 1 + sum(x.ndim for x in self.inputs.values()))
        (turn, *sizes), offset, inputs = numbers.tolist(), numbers.nbytes, {}
        for name, tensor in self.inputs.items():
            shape, sizes = sizes[: tensor.ndim], sizes[tensor.ndim :]
            inputs[name] = np.frombuffer(terse, tensor.dtype.numpy, math.prod(shape), offset).reshape(shape)
            offset += inputs[name].nbytes
        return turn, inputs


@dataclass(frozen=True)
class _HostedJoin(AllReduce):
    """A join between the segments of a device that cannot call out. Other operands must only come first."""

    join: Callable[[Array], Array]

    def infer(self, check: Checks, x: TensorType, *others: TensorType) -> TensorType:
        return x

    def execute(self, run: RunSubgraph, x: Array, *others: Array) -> Sequence[Array]:
        return [self.join(np.require(x, requirements=["C", "A"]))]


def compile_shard(session: Session, shard: Graph, join: PersistentAllReduce) -> Program:
    """The program has one more output than the shard, last and empty.

    That output and each join depend on the join before, so the compiler can neither drop nor reorder any.
    """
    graph, translation = clone_interface(shard)
    is_native, control = device_traits(session.device).native_all_reduce, ExternalBuffer(join.control)
    last: list[Value] = []

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value:
        op = NativeAllReduce(control) if is_native else _HostedJoin(len(new.nodes), join)
        last[:] = [apply(op, translation[node.inputs[0]], *last)]
        return last[0]

    replay(shard.nodes, graph, translation, rule, AllReduce)
    graph.outputs = {name: translation[value] for name, value in shard.outputs.items()}
    graph.updates = {name: translation[value] for name, value in shard.updates.items()}
    with graph.building("join"):
        ending = ops.expand_dims(last[0] if last else graph.constant(0.0), 0)
        graph.outputs[unused_name("joined", graph.outputs)] = narrow(ending, 0, 0, 0)
    return session.compile(graph)
