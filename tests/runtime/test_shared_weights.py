"""Programs with the same params share one packed copy of them, and never see each other's changes."""

import mmap
import sys
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from testing_utils import assert_close

import shoal as sh
from shoal import ops
from shoal.system import collector_paused

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(64, 48)).astype("f"), RNG.normal(size=(5, 64)).astype("f")
packing_devices = pytest.mark.every_device(but=("reference", "wasm"))


def layer(weights=W):
    graph = sh.Graph()
    graph.set_outputs(loss=ops.tanh(graph.input("x", ("n", 64)) @ graph.param("w", W.shape, value=weights)))
    return graph


def memory_of(program):
    """The device memory of each weight that is computed from a param, keyed by its `id`."""
    weights = program._executable._weights._bound.values()
    return {id(weight.memory): weight.memory for weight in weights if weight.params}


def check(program, weights):
    assert_close(program.run({"x": X}), [np.tanh(X @ weights)], 1e-4)


@packing_devices
def test_sessions_share_a_weight_until_one_program_sets_it(device):
    graph = layer()
    first, second = (sh.Session(device, threads).compile(graph) for threads in (1, 2))
    assert memory_of(first) and memory_of(first).keys() == memory_of(second).keys()
    for scale in (2, -1):
        check(first, first.get_param("w"))
        first.set_param("w", scale * W)
        check(first, scale * W)
        check(second, W)
    check(sh.Session(device).compile(graph), W)


@packing_devices
def test_a_graph_shares_with_its_gradient(device):
    graph, session = layer(), sh.Session(device)
    graph.set_outputs(loss=graph.outputs["loss"].sum())
    forward, backward = session.compile(graph), session.compile(sh.grad_with_loss(graph, ["w"]))
    assert memory_of(forward) and memory_of(forward).keys() <= memory_of(backward).keys()
    assert_close(backward.run({"x": X})[-1:], [X.T @ (1 - np.tanh(X @ W) ** 2)], 1e-3)


def test_other_views_and_other_ops_are_other_weights():
    square, programs = layer().arrays["w"][:48], []
    functions = [lambda w: w, lambda w: w.T, lambda w: w * 2, lambda w: w * 3, lambda w: w[::-1]]
    for array in (square, square.T):
        for function in functions:
            graph = sh.Graph()
            graph.set_outputs(graph.input("x", (5, 48)) @ function(graph.param("w", (48, 48))))
            graph.arrays["w"] = array
            programs.append(sh.Session("cpu", 1).compile(graph))
            assert_close(programs[-1].run({"x": X[:, :48]}), [X[:, :48] @ function(array)], 1e-3)


@pytest.mark.parametrize("kind", ["writeable", "read-only view", "locked", "mapped"])
def test_an_array_that_changes_between_compiles_is_packed_again(kind, tmp_path):
    graph, programs = layer(), []
    own = np.memmap(tmp_path / "w", "f", "w+", shape=W.shape) if kind == "mapped" else W.copy()
    graph.arrays["w"] = np.broadcast_to(own, W.shape) if kind == "read-only view" else own
    if kind == "mapped":
        graph.arrays["w"] = np.asarray(np.memmap(tmp_path / "w", "f", "r", shape=W.shape))
    for scale in (1, 2):
        own.flags.writeable = True
        own[...] = scale * W
        own.flags.writeable = kind != "locked"
        programs.append(sh.Session("cpu", 1).compile(graph))
    check(programs[0], W)
    check(programs[1], 2 * W)
    with pytest.raises(ValueError, match="WRITEABLE"):
        layer().arrays["w"].flags.writeable = True


def save_with_external_data(graph, path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[n, 64] x) => (float[n, 48] y)'
        "{ h = MatMul(x, w) y = Tanh(h) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(graph.arrays["w"], "w"))
    path.with_name("data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="data")


@pytest.mark.parametrize(("name", "save"), [("m.shoal", sh.save), ("m.onnx", save_with_external_data)])
def test_loads_of_one_version_of_a_file_share(name, save, tmp_path):
    session, path = sh.Session("cpu", 1), tmp_path / name
    save(layer(), path)
    first, second = session.compile(sh.load(path)), session.compile(sh.load(path))
    assert memory_of(first) and memory_of(first).keys() == memory_of(second).keys()
    save(layer(-W), path)
    check(session.compile(sh.load(path)), -W)
    check(first, W)


@packing_devices
def test_a_weight_is_freed_with_its_last_user(device):
    graph = layer()
    with collector_paused():
        first, second = sh.Session(device).compile(graph), sh.Session(device).compile(graph)
        (memory,) = map(weakref.ref, memory_of(first).values())
        del first
        check(second, W)
        del second
        assert memory() is None


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_one_shared_weight_does_not_keep_its_neighbours_resident():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    graph, session = layer(), sh.Session("cpu", 1)
    small = graph.outputs["loss"]
    graph.set_outputs(small, graph.param("large", 8 << 20, value=np.ones(8 << 20, "f")) * small.sum())
    both = session.compile(graph)
    graph.set_outputs(small)
    kept, before = session.compile(graph), resident()
    del both
    assert before - resident() > 24 << 20
    check(kept, W)
