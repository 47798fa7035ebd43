"""The bench of the join, between the cards of this process."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from shoal.backends import find_device
from shoal.ir import Array
from shoal.mesh.collectives.all_reduce import WARM_UP
from shoal.mesh.diagnostics.all_reduce_bench import (
    OUTPUTS,
    AllReduceBench,
    MatmulCheck,
    ShardedMatmul,
    judge_join,
    rows_for,
)
from shoal.mesh.transport.messages import JoinTime

if TYPE_CHECKING:
    from shoal.backends.cuda.driver import CudaDriver
    from shoal.backends.gpu.driver import DeviceBuffer


def bench_gpus(devices: Sequence[str], width: int, repetitions: int) -> tuple[AllReduceBench, MatmulCheck]:
    """A card that is named twice takes part through two streams."""
    indices = [int(find_device(name).name.partition(":")[2]) for name in devices]
    from shoal.backends.cuda.driver import CudaDriver

    cards = [CudaDriver(index) for index in indices]
    return _bench_join(cards, width, repetitions), _check_product(cards)


def _bench_join(cards: Sequence[CudaDriver], width: int, repetitions: int) -> AllReduceBench:
    """The first joins are queued with no wait between them, so that only their own order protects them."""
    from shoal.backends.cuda.all_reduce import PeerCopyAllReduce

    rows, join = rows_for(len(cards), width), PeerCopyAllReduce(cards, width)
    turns = [[_holding(card, row) for card, row in zip(cards, turn)] for turn in rows.swapaxes(0, 1)]
    sums = [_blocks(cards, join.row_bytes) for _ in range(len(turns) + 1)]
    for sources, targets in zip(turns, sums):
        join(sources, targets)
    for count in (min(repetitions, WARM_UP), repetitions):
        join.wait()
        started = time.perf_counter()
        for _ in range(count):
            join(turns[-1], sums[-1])
    join.wait()
    seconds = (time.perf_counter() - started) / repetitions
    found = np.stack([_fetched(cards, blocks, width) for blocks in sums], 1)
    return judge_join(
        rows, [JoinTime(seconds, hashlib.sha256(x.data).hexdigest()) for x in found], "peer copies"
    )


def _check_product(cards: Sequence[CudaDriver]) -> MatmulCheck:
    from shoal.backends.cuda.all_reduce import PeerCopyAllReduce, executable_on

    product, join = ShardedMatmul(len(cards)), PeerCopyAllReduce(cards, OUTPUTS)
    terms, sums = _blocks(cards, join.row_bytes), _blocks(cards, join.row_bytes)
    shards = []
    for rank, card in enumerate(cards):
        (term := product.term(rank)).graph.set_outputs(term)
        shards.append(executable_on(card, term.graph))
    for shard, block in zip(shards, terms):
        shard.start([shard.staged(0, product.inputs["x"])], [block], {})
    join(terms, sums)
    return product.judge(_fetched(cards, sums, OUTPUTS))


def _blocks(cards: Sequence[CudaDriver], nbytes: int) -> list[DeviceBuffer]:
    return [card.allocate(nbytes, "a row of a join") for card in cards]


def _holding(card: CudaDriver, row: Array) -> DeviceBuffer:
    card.upload(block := card.allocate(row.nbytes, "a row of a join"), row)
    return block


def _fetched(cards: Sequence[CudaDriver], blocks: Sequence[DeviceBuffer], width: int) -> Array:
    rows = np.empty((len(cards), width), np.float32)
    for card, block, row in zip(cards, blocks, rows):
        card.download([(block, row)])
    return rows
