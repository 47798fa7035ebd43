"""Tests of cutting a graph into pipeline stages that together compute the same outputs and state."""

import numpy as np
import pytest
import tiny_language_models as tiny
from planner_fixtures import check_stages, normal_param, stage_runner
from random_graphs import RandomGraph
from testing_utils import assert_close, random_array, trace

import shoal as sh
from shoal import ops
from shoal.llm import checkpoint
from shoal.ops.dot_product_attention import Attention
from shoal.plan.partition.pipeline_stages import cut


def layers(count):
    rng, graph = np.random.default_rng(0), sh.Graph()
    x = graph.input("x", ("batch", 256))
    for layer in range(count):
        weights = normal_param(graph, f"w{layer}", (256, 256), rng, 0.06)
        x = ops.tanh(x @ weights + normal_param(graph, f"b{layer}", 256, rng))
    graph.set_outputs(y=x)
    return graph


def test_equal_layers_are_split_evenly_and_keep_their_biases():
    stages = cut(layers(6), 3)
    assert [list(stage.arrays) for stage in stages] == [
        [f"{kind}{layer}" for layer in pair for kind in "wb"] for pair in ((0, 1), (2, 3), (4, 5))
    ]


@pytest.mark.parametrize("count", [1, 2, 3, 5, 100])
def test_skips_sizes_defaults_state_and_control_flow_cross_any_cut(graph, count):
    x, scale = graph.input("x", ("a", "b")), graph.input("scale", ())
    graph.defaults["scale"] = 2.0
    total, last, before = (graph.state(name, (), value=1) for name in ("total", "last", "before"))
    flat = ops.exp(x).reshape(-1)
    early = ops.sin(flat)
    graph.update(last, scale * 3)
    graph.update(before, last)
    chosen = ops.cond(early.sum() > 0, lambda v: v * flat, lambda v: v - 1, early)
    graph.update(total, total + chosen.sum())
    late = ops.cos(chosen).reshape(x.shape) * scale + ops.arange(graph, x.shape[1]).astype("float32")
    graph.set_outputs(x=late + x, early=early, same=x, total=total, before=before, one=graph.constant(1))
    stages = cut(graph, count)
    assert len(stages) == count or 5 < len(stages) < count
    whole, pipeline = sh.Session("reference").compile(graph), stage_runner(stages, "cpu")
    for shape in ((2, 3), (5, 1), (0, 4)):
        inputs = {"x": random_array(np.random.default_rng(0), shape, low=-1, high=1)}
        assert_close(pipeline(inputs), whole.run(inputs))


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_keep_their_outputs_and_their_state(seed):
    case = RandomGraph(seed)
    check_stages(case.graph, cut(case.graph, 2 + seed % 7), case.inputs, 1e-4)


def test_attention_that_is_spelled_out_stays_whole():
    def attend(x):
        return ops.tanh(ops.softmax(x @ x.T * 0.25) @ x)

    graph, _ = trace(lambda x: attend(attend(x)), np.zeros((4, 16), np.float32))
    assert sum(isinstance(node.op, Attention) for stage in cut(graph, 100) for node in stage.nodes) == 2


def test_a_language_model_is_cut_at_its_residual_and_each_kv_cache_stays_with_its_layer(tmp_path):
    module = tiny.make_module(num_hidden_layers=6, hidden_size=256, intermediate_size=512)
    source = checkpoint.read(str(tiny.save_gguf(module, tmp_path / "model.gguf")))
    stages = cut(source.architecture.graph(source.weights, 32), 3)
    for stage in stages:
        assert stage.states.keys() == stage.updates.keys() and len(stage.states) == 4
        assert all(name.replace("keys", "attn_k.weight") in stage.params for name in list(stage.states)[::2])
    for stage in stages[1:]:
        assert [x.shape for x in stage.inputs.values() if 0 not in x.shape and x.dtype.kind == "f"] == [
            ("seq", 256)
        ]


def test_a_count_below_one_is_refused():
    with pytest.raises(sh.ShoalError, match="a count of 1 or more"):
        cut(layers(1), 0)
