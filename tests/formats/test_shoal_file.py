"""Tests of saving and loading `.shoal` files, including an old file and malformed ones."""

import contextlib
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file
from testing_utils import SAMPLES, assert_close, random_array, trace

import shoal as sh
from shoal import ops
from shoal.ir import DType, sizes

VERSION_1 = Path(__file__).parent / "fixtures/version_1.shoal"


def accumulator():
    """Builds the graph that `fixtures/version_1.shoal` holds. That file must never be regenerated."""
    graph = sh.Graph("accumulator")
    x, flag = graph.input("x", ("rows + 1", 2)), graph.input("flag", (), "bool")
    weights = graph.param("weights", (2, 2), value=[[1, 2], [3, 4]])
    total = graph.state("total", (2,), value=[10, 20])
    y = ops.cond(flag, lambda a: a @ weights, lambda a: ops.maximum(a, -math.inf), x[1:])
    graph.update(total, total + y.sum(0))
    graph.set_outputs(y=y, normal=ops.layer_norm(y, eps=0.0), total=total)
    return graph


def reloaded(graph, folder):
    """Saves and loads a graph, checks that nothing has changed, and returns the loaded graph."""
    sh.save(graph, folder / "model.shoal")
    loaded = sh.load(folder / "model.shoal")
    assert str(loaded) == str(graph)
    assert [node.origin for node in loaded.nodes] == [node.origin for node in graph.nodes]
    assert (loaded.requirements, loaded.defaults) == (graph.requirements, graph.defaults)
    return loaded


def edited(folder, edit, version="1"):
    """Writes a copy of the version 1 fixture with `edit` applied to its JSON, and returns the path."""
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        graph = json.loads(file.metadata()["shoal.graph"])
    edit(graph)
    save_file(
        load_file(VERSION_1), folder / "edited", {"shoal.version": version, "shoal.graph": json.dumps(graph)}
    )
    return folder / "edited"


def node(graph, op):
    return next(each for each in graph["nodes"] if each["op"] == op)


def test_version_1_opens(device):
    program = sh.Session(device).compile(sh.load(VERSION_1))
    x = [[9, 9], [1, 0], [0, 2]]
    for flag, y, total in [(True, [[1, 2], [6, 8]], [10, 20]), (False, x[1:], [17, 30])]:
        normal = np.sign(y - np.mean(y, 1, keepdims=True))
        assert_close(program.run({"x": x, "flag": flag}), [np.float32(each) for each in (y, normal, total)])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("sample", SAMPLES)
def test_every_op_round_trips(sample, dynamic, tmp_path):
    rng = np.random.default_rng(0)
    arrays = [random_array(rng, shape, sample.dtypes[0], sample.low, sample.high) for shape in sample.shapes]
    try:
        graph, inputs = trace(sample.build, *arrays, dynamic=dynamic)
    except sh.ShoalError:
        assert dynamic, "only a sample that needs fixed sizes may be refused"
        return
    actual, expected = (
        sh.Session("reference").compile(g).run(inputs) for g in (reloaded(graph, tmp_path), graph)
    )
    assert_close(actual, expected, 0)


@pytest.mark.parametrize("dtype", DType)
def test_every_dtype_round_trips(dtype, tmp_path):
    array, graph = random_array(np.random.default_rng(0), (3, 2), dtype), sh.Graph()
    sources = [graph.param("w", (3, 2), dtype, array), graph.state("s", (), dtype, array[0, 0])]
    graph.set_outputs(*sources, graph.constant(array.T), graph.constant(array[:0]))
    outputs = sh.Session("reference").compile(reloaded(graph, tmp_path)).run()
    assert_close(outputs, [array, np.asarray(array[0, 0]), array.T, array[:0]], 0)
    assert_close(load_file(tmp_path / "model.shoal")["w"], array, 0)


def test_awkward_names_and_unbound_sources(tmp_path):
    graph = sh.Graph("a graph\n\udc80")
    x = graph.input("é/x:0", [sizes.named("past + 1"), sizes.named("min")])
    bound = [graph.param(name, (), value=i) for i, name in enumerate(["__metadata__", "constant.0"])]
    unbound = [graph.param("unbound", (2,)), graph.state("zeros", (2,)), graph.input("seed", ())]
    graph.defaults["seed"] = math.inf
    graph.set_outputs(x[:7:2, 3:] + 5, *bound, *unbound)
    assert reloaded(graph, tmp_path).arrays == {"__metadata__": 0, "constant.0": 1}


def test_saving_over_the_mapped_file(tmp_path):
    graph = reloaded(accumulator(), tmp_path)
    assert not graph.arrays["weights"].flags.owndata
    graph.arrays["weights"] = graph.arrays["weights"].T
    assert reloaded(graph, tmp_path).arrays["weights"].tolist() == [[1, 3], [2, 4]]
    (tmp_path / "plain").touch()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.shoal", "plain"]
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("no/model.shoal", "folder does not exist"), (".", "is a folder"), ("x" * 300, "too long")],
)
def test_unwritable_paths(tmp_path, name, message):
    with pytest.raises(sh.ShoalError, match=f"cannot write .*{message}"):
        sh.save(accumulator(), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_only_whole_graphs_are_saved(tmp_path):
    with pytest.raises(sh.ShoalError, match="no outputs"):
        sh.save(sh.Graph(), tmp_path / "model.shoal")
    with pytest.raises(sh.ShoalError, match="takes a Graph"):
        sh.save("model.shoal", accumulator())


def test_other_safetensors_files_are_refused(tmp_path):
    with pytest.raises(sh.ShoalError, match=r"version 2.*upgrade"):
        sh.load(edited(tmp_path, lambda graph: None, "2"))
    save_file({"w": np.ones(2)}, tmp_path / "weights")
    with pytest.raises(sh.ShoalError, match="weights alone"):
        sh.load(tmp_path / "weights")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g: node(g, "slice").update(op="future"), "the op is unknown"),
        (lambda g: node(g, "slice").update(inputs=[]), "cannot take 0 operands"),
        (lambda g: node(g, "add").update(inputs=[0, 0, 0]), "takes 2 operands"),
        (lambda g: node(g, "slice").update(inputs=[-1]), "value -1 is used before"),
        (
            lambda g: node(g, "slice")["attributes"].update(steps=[1, True]),
            "Expected `int`, got `bool` - at `$.steps[1]`",
        ),
        (lambda g: node(g, "slice")["attributes"].update(starts=[1, 5]), "past the last element"),
        (lambda g: node(g, "slice")["attributes"].update(starts=["other", 0]), "no input has the dimension"),
        (lambda g: node(g, "slice")["attributes"].update(more=1), "unknown field `more`: a newer Shoal"),
        (lambda g: node(g, "slice")["attributes"].pop("steps"), "missing required field `steps`"),
        (
            lambda g: node(g, "cond")["attributes"].update(then=[]),
            "Expected `object`, got `array` - at `$.then`",
        ),
        (lambda g: node(g, "slice")["attributes"].update(steps=[1, 2**64]), "at `$.steps[1]`"),
        (lambda g: node(g, "slice")["attributes"].update(starts=[True, 0]), "got `bool` - at `$.starts[0]`"),
        (lambda g: node(g, "slice")["attributes"].update({"\udc80": 1}), "surrogates not allowed"),
        (lambda g: node(g, "cond")["attributes"]["then"].update(more=1), "unknown field `more`"),
        (lambda g: g["inputs"][0].update(shape=["1 +", 2]), "'past + seq' - at `$.inputs[0].shape[0]`"),
        (lambda g: g["inputs"][0].update(more=1), "unknown field `more` - at `$.inputs[0]`"),
        (lambda g: g["params"][0].update(tensor="total"), "does not match"),
        (lambda g: g["params"][0].update(tensor="absent"), "no tensor 'absent'"),
        (lambda g: g["updates"].update(total=0), "does not match any state"),
    ],
)
def test_malformed_graphs(tmp_path, edit, message):
    with pytest.raises(sh.ShoalError, match=re.escape(message)):
        sh.load(edited(tmp_path, edit))


def test_damage_raises_only_shoal_errors(damaged_copies):
    for copy in damaged_copies(VERSION_1.read_bytes(), 1000, b"0123456789-"):
        with contextlib.suppress(sh.ShoalError):
            sh.load(copy)
