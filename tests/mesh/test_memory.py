"""Tests that a job's memory is freed when it ends, without the cycle collector. The nodes are threads."""

import contextlib
import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import mesh_processes
import numpy as np
import pytest

import shoal as sh
from shoal import mesh, ops, train
from shoal.mesh import node, worker
from shoal.mesh.bootstrap import init_group
from shoal.mesh.collectives import all_reduce
from shoal.mesh.control import node_resources, weight_cache
from shoal.mesh.parallel import replica
from shoal.mesh.transport import zmq_links
from shoal.mesh.transport.addresses import parse_peers
from shoal.system.shared_memory import SharedMemory

WIDTH = 512
WEIGHT_BYTES = 4 * WIDTH * WIDTH
OWNERS = (
    *(sh.Program, mesh.Pipeline, mesh.ProcessGroup, SharedMemory, all_reduce.PersistentAllReduce),
    *(zmq_links.LinkManager, replica.Replica, weight_cache.WeightCache, worker.Worker),
)
X = np.ones((2, WIDTH), np.float32)


@pytest.fixture
def alive():
    """A function that lists the types of the memory-owning objects from this test that are still alive."""

    def owners():
        return [x for x in gc.get_objects() if issubclass(type(x), OWNERS)]

    gc.collect()
    gc.disable()
    earlier = weakref.WeakSet(owners())
    yield lambda: [type(x).__name__ for x in owners() if x not in earlier]
    gc.enable()


@contextlib.contextmanager
def connected(world):
    (address,) = mesh_processes.free_addresses(1)

    def serve():
        client = init_group.RendezvousClient(
            parse_peers(address), None, None, mesh_processes.TOKEN, "a", print
        )
        node.serve(
            client.join(mesh_processes.TIMEOUT), node_resources.NodeResources(sh.Session("cpu", 1)), print
        )

    with ThreadPoolExecutor() as threads:
        nodes = [threads.submit(serve) for _ in range(1, world)]
        with mesh.connect(world, peers=address, token=mesh_processes.TOKEN, device="cpu", threads=1) as ranks:
            yield ranks
        assert [each.exception() for each in nodes] == [None] * (world - 1)


def network():
    rng, graph = np.random.default_rng(0), sh.Graph()
    x = graph.input("x", ("batch", WIDTH))
    for layer in range(4):
        x = ops.tanh(x @ graph.param(f"w{layer}", (WIDTH, WIDTH), value=rng.normal(0, 0.05, (WIDTH, WIDTH))))
    graph.set_outputs(loss=ops.take(x, graph.input("row", "batch", "int64"), 0).mean())
    return graph


def infer(ranks, graph, placement):
    pipeline = ranks.compile(graph, {"batch": 2}, placement=placement)
    pipeline.run({"x": X, "row": [0, 1]})
    with pytest.raises(sh.ShoalError):
        pipeline.run({"x": X, "row": [0, 9]})


@pytest.mark.parametrize("job", ["pipeline", "shared memory", "messages", "training"])
def test_both_ends_give_a_jobs_memory_back(job, alive, monkeypatch):
    if job == "messages":
        monkeypatch.setattr(node_resources, "host_identity", str)
    graph = network()

    def work():
        with connected(2) as ranks:
            if job == "training":
                ranks.train(mesh.Job(graph, train.AdamW(0.1), {"x": X, "row": [0, 0]}, 2, 2))
            else:
                infer(ranks, graph, None if job == "pipeline" else "0:1+1:1")

    tracemalloc.start()
    try:
        work()
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    assert alive() == []
    arrays = (trace for trace in snapshot.traces if trace.domain == np.lib.tracemalloc_domain)
    assert sum(trace.size for trace in arrays) < WEIGHT_BYTES / 2


def test_a_later_pipeline_frees_the_earlier_ones_stages_on_every_rank(alive):
    graph = network()
    with connected(3) as ranks:
        earlier = ranks.compile(graph)
        assert len(earlier.placement) == alive().count("Program") == 3
        later = ranks.pipeline([mesh.Stage(graph)])
        ranks.client.list_devices()  # a worker that replies has handled all earlier requests
        assert len(later.placement) == alive().count("Program") == 1
