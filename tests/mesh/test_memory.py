"""A job's memory goes back when the job ends, with the cycle collector off. The nodes are threads."""

import contextlib
import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import meshes
import numpy as np
import pytest

import shoal as sh
from shoal import mesh, ops, terminal, train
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
    *(zmq_links.Links, replica.Replica, weight_cache.WeightCache, worker.Worker),
)
X = np.ones((2, WIDTH), np.float32)


@pytest.fixture
def alive():
    """Lists the names of the owners of memory that the test has made, and that still exist."""

    def owners():
        return [x for x in gc.get_objects() if issubclass(type(x), OWNERS)]

    gc.collect()
    gc.disable()
    earlier = weakref.WeakSet(owners())
    yield lambda: [type(x).__name__ for x in owners() if x not in earlier]
    gc.enable()


@contextlib.contextmanager
def connected(world):
    (address,) = meshes.free_addresses(1)

    def serve():
        guest = init_group.Guest(parse_peers(address), None, None, meshes.TOKEN, "a", terminal.silently)
        node.serve(
            guest.join(meshes.PATIENCE), node_resources.NodeResources(sh.Session("cpu", 1)), terminal.silently
        )

    with ThreadPoolExecutor() as threads:
        nodes = [threads.submit(serve) for _ in range(1, world)]
        with mesh.connect(world, peers=address, token=meshes.TOKEN, device="cpu", threads=1) as ranks:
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
        arrays = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
    finally:
        tracemalloc.stop()
    assert alive() == []
    assert sum(trace.size for trace in arrays.traces) < WEIGHT_BYTES / 2


def test_a_later_pipeline_frees_the_earlier_ones_stages_on_every_rank(alive):
    graph = network()
    with connected(3) as ranks:
        earlier = ranks.compile(graph)
        assert len(earlier.placement) == alive().count("Program") == 3
        later = ranks.pipeline([mesh.Stage(graph)])
        ranks.crew.list_devices()  # each worker answers, and so has handled all that came before
        assert len(later.placement) == alive().count("Program") == 1
