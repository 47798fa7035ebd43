"""The MLX back end's lowering decisions, and the cases in which MLX's own ops differ from Shoal's."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from quantized_weights import random_blocks
from testing_utils import assert_close, random_array, require_device, run, trace

import shoal as sh
from shoal import ops
from shoal.cli import main
from shoal.ir import REGISTRY, apply
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.ops.control_flow import HostOp
from shoal.ops.creation import Constant
from shoal.ops.dot_product_attention import Attention
from shoal.runtime import profiling

UNARY = ["sqrt", "exp", "log", "log1p", "tanh", "erf", "sigmoid", "softplus", "round", "ceil", "sin", "cos"]
EDGES = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-20, 88, -104, 3e9, -1e30, np.inf, -np.inf, np.nan])


@pytest.fixture(autouse=True)
def mlx():
    require_device("mlx")
    import shoal.backends.mlx

    return shoal.backends.mlx


def floats(*shapes):
    rng = np.random.default_rng(0)
    return [random_array(rng, shape) for shape in shapes]


def assert_agrees(function, *arrays, **options):
    assert_close(*(run(function, *arrays, device=device, **options) for device in ("mlx", "reference")))


def compile_with_reference(graph):
    return [sh.Session(device).compile(graph) for device in ("mlx", "reference")]


def kernels(graph, sizes=()):
    return [kernel.ops[0] for kernel in profiling.kernels(sh.Session("mlx").compile(graph), dict(sizes))]


def test_every_primitive_has_a_lowering(mlx):
    composite = {name for name, op in REGISTRY.items() if op.decompose is not sh.ir.Op.decompose}
    elsewhere = {name for name, op in REGISTRY.items() if issubclass(op, HostOp | Constant)}
    assert REGISTRY.keys() - composite - elsewhere - mlx.primitives.LOWERINGS.keys() == set()


def test_fused_kernels_are_used():
    def block(x, image, filters, scale):
        q = ops.layer_norm(x, scale, scale)
        return [ops.attention(q, x, x, causal=True), ops.rms_norm(x, scale), ops.conv(image, filters)]

    graph, _ = trace(block, *floats((2, 3, 5, 8), (1, 2, 5, 5), (4, 2, 3, 3), (8,)))
    assert sorted(kernels(graph)) == ["attention", "conv", "weighted_norm", "weighted_norm"]


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_packed_weights_stay_packed_and_exact(format):
    rng, graph, (x,) = np.random.default_rng(0), sh.Graph(), floats((2, 3, 512))
    packed, second = (random_blocks(rng, format, 7, 512) for _ in range(2))
    weights = graph.param("w", packed.shape, "uint8", packed)
    graph.set_outputs(graph.input("x", (2, "rows", 512)) @ ops.dequantize(weights, format).T)
    assert kernels(graph, {"rows": 3}) == ["affine_matmul"]
    programs = compile_with_reference(graph)
    assert programs[0].stats.weight_bytes <= 2 * 7 * 512
    for rows in (3, 1, 0):
        assert_close(*(program.run({"x": x[:, :rows]}) for program in programs))
        for program in programs:
            program.set_param("w", second)


@pytest.mark.parametrize(
    "name", ["fmod", "remainder", "floor_divide", "power", "maximum", "minimum", "divide", "less", "equal"]
)
def test_binary_ops_at_the_edges(name):
    actual, expected = (run(getattr(ops, name), EDGES[:, None], EDGES, device=x) for x in ("mlx", "cpu"))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("name", UNARY)
def test_unary_ops_at_the_edges(name):
    actual, expected = (run(getattr(ops, name), EDGES, device=x) for x in ("mlx", "reference"))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6 if name == "erf" else 1e-37)


def test_casts_saturate():
    assert_agrees(lambda x: [x.astype(dtype) for dtype in (*sh.ir.dtypes.INTEGERS, "bool")], EDGES)


@pytest.mark.parametrize("dtype", sh.ir.dtypes.INTEGERS)
def test_integers_at_their_limits(dtype):
    def work(x):
        a, b, none = x[:, None], x, x[:0]
        return [a // b, a % b, a**b, a << b, a >> b, a @ b[None], abs(x), x.max(), none.min(), none.max()]

    low, high = dtype.limits
    assert_agrees(work, np.array([low, low + 1, high - 1, high, 0, 1, 2, 7, max(low, -1)], dtype))


@pytest.mark.parametrize("zero_rows", ["masked", "undefined", "none"])
@pytest.mark.parametrize("diagonal", [None, -2, 0, 1])
def test_attention_keeps_its_meaning_for_rows_with_no_key(zero_rows, diagonal):
    def attend(q, k, v, penalty):
        op = Attention(0.5, diagonal, zero_rows)
        return [apply(op, q, k, v, *mask) for mask in ([], [penalty], [penalty == 0])]

    q, k, v = floats((2, 4, 8), (2, 5, 8), (2, 5, 3))
    penalty = np.float32(
        [[0, 0, -np.inf, 0, 1], [-np.inf] * 5, [-3.4e38] * 5, [-3.4e38, -2e38, -3e38, -np.inf, -3e38]]
    )
    assert_agrees(attend, q, k, v, penalty)
    q[0, 0, 0] = v[1, 0, 1] = np.nan
    assert_agrees(attend, q, k, v, penalty)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: ops.conv(x, w, padding=2), [(1, 2, 0), (3, 2, 2)]),
        (lambda x, w: ops.conv(x, w), [(1, 0, 4, 4), (3, 0, 2, 2)]),
        (lambda q, k, v: ops.attention(q, k, v), [(2, 3, 4), (2, 0, 4), (2, 0, 5)]),
        (lambda q, k, v: ops.attention(q, k, v), [(2, 3, 0), (2, 4, 0), (2, 4, 5)]),
        (lambda x: [ops.pad(x, 1, constant_values=7), ops.prod(x, 0), ops.layer_norm(x)], [(0, 3)]),
        (lambda x, u: ops.scatter(x, ops.arange(x.graph, 0), u), [(2, 3), (0, 3)]),
        (lambda x: ops.take(x, [5], 1), [(0, 3)]),
    ],
)
def test_empty_operands(function, shapes):
    assert_agrees(function, *floats(*shapes))


def test_attention_with_every_way_to_broadcast():
    for batch_shapes in itertools.product([(), (3, 2), (2, 1, 1), (2, 3, 1), (1, 2)], repeat=3):
        q, k, v = floats(*((*sizes, 4, 6) for sizes in batch_shapes))
        (mask,) = floats((*batch_shapes[0], 1, 4))
        assert_agrees(lambda *xs: apply(Attention(0.3), *xs), q, k, v, mask)


@pytest.mark.parametrize("mode", ["set", "add", "multiply", "maximum", "minimum"])
def test_scatters_with_equal_indices_and_nan(mode):
    x, updates = floats((3, 4, 2), (3, 50, 2))
    x[0, 0, 0] = updates[1, 7, 1] = np.nan
    for shape in [(50,), (3, 50, 1), (3, 50, 2)]:
        indices = np.random.default_rng(0).integers(-4, 4, shape)
        assert_agrees(lambda x, i, u: ops.scatter(x, i, u, 1, mode), x, indices, updates / 2)


def cached(rows):
    graph = sh.Graph()
    cache, positions = graph.state("cache", (2, rows, 256)), graph.input("positions", ("n",), "int64")
    updated = ops.scatter(cache, positions, 1, axis=1)
    graph.update(cache, updated)
    graph.set_outputs(updated[:, :8].sum())
    return sh.Session("mlx").compile(graph)


def test_a_cache_changes_in_place_and_not_in_a_run_that_fails(mlx):
    program = cached(4096)
    program.run({"positions": [0]})
    mlx.mx.reset_peak_memory()
    before = mlx.mx.get_active_memory()
    assert program.run({"positions": [1, 2]}) == [3 * 512]
    assert mlx.mx.get_peak_memory() - before < 1 << 20
    with pytest.raises(sh.ShoalError, match="scatter: index 4096 is out of range"):
        program.run({"positions": [3, 4096]})
    assert program.get_state("cache").sum() == 3 * 512


def test_mx_compile_is_used_for_a_bounded_number_of_repeating_sizes(mlx):
    graph = sh.Graph()
    total, x = graph.state("total", ()), graph.input("x", ("n",))
    graph.update(total, total + ops.take(x, graph.input("i", (), "int64")))
    graph.set_outputs(x.sum())
    program = sh.Session("mlx").compile(graph)
    program._executable._use_compile = True  # this is the default only on a GPU
    for length in np.repeat(range(1, 12), 3):
        assert program.run({"x": np.ones(length), "i": 0}) == [length]
    with pytest.raises(sh.ShoalError, match="index 2 is out of range"):
        program.run({"x": np.ones(2), "i": 2})
    assert (program.get_state("total"), program.stats.compilations) == (33, 8)


def test_memory_errors_name_the_limit_and_16_bit_weights_are_widened_only_if_they_fit(mlx, monkeypatch):
    graph, (weights, x) = sh.Graph(), floats((64, 64), (3, 64))
    graph.set_outputs(graph.input("x", ("n", 64)) @ graph.param("w", (64, 64), "float16", weights))
    expected = sh.Session("reference").compile(graph).run({"x": x})
    for capacity, weight_bytes in [(40_000, 16_384), (30_000, 8_192)]:
        monkeypatch.setattr(mlx.memory, "capacity", lambda capacity=capacity: capacity)
        program = sh.Session("mlx").compile(graph)
        assert program.stats.weight_bytes == weight_bytes
        assert_close(program.run({"x": x}), expected)
    with pytest.raises(sh.ShoalError, match=r"needs 33\.0 KiB of memory, .* 29\.3 KiB for device 'mlx'"):
        program.run({"x": np.ones((100, 64))})
    monkeypatch.setattr(mlx.memory, "capacity", lambda: 5_000)
    with pytest.raises(sh.ShoalError, match=r"holding the weights and the state needs 8\.0 KiB"):
        sh.Session("mlx").compile(graph)


def test_results_that_fit_one_by_one_are_refused_only_if_they_must_fit_together(mlx, monkeypatch):
    monkeypatch.setattr(mlx.memory, "capacity", lambda: 10_000)
    x = np.ones(1000, "f")
    assert_agrees(lambda x: ops.sin(ops.cos(ops.sin(ops.exp(x)))), x)
    with pytest.raises(sh.ShoalError, match=r"a run that reaches cos \(test_mlx.py:\d+\) needs 11\.7 KiB"):
        run(lambda x: [ops.sin(x), ops.cos(x), ops.exp(x)], x, device="mlx")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.broadcast_to(x, (2**23, 2**20)).T.reshape(4, -1)[:, ::999].sum(), "needs 32.0 TiB"),
        (lambda x: ops.broadcast_to(x[:1] > 0, (2**31,)).max(), "at most 2,147,483,647 elements on an axis"),
    ],
)
def test_views_beyond_mlx_are_refused(function, message):
    with pytest.raises(sh.ShoalError, match=message):
        run(function, np.ones(2**20, "f"), device="mlx")


def test_scores_that_cannot_fit_are_refused_where_they_would_be_stored():
    if not require_device("mlx").software:
        pytest.skip("MLX's GPU kernel does not store the attention scores")
    with pytest.raises(sh.ShoalError, match=r"attention .* needs 4.0 TiB"):
        run(lambda x: ops.attention(x, x, x), np.ones((2**20, 1), "f"), device="mlx")


def test_an_allocation_that_metal_refuses_is_an_error(mlx, monkeypatch):
    def refuse(*arrays):
        raise RuntimeError("[metal::malloc] Attempting to allocate 9000000000 bytes")

    monkeypatch.setattr(mlx.mx, "eval", refuse)
    with pytest.raises(sh.ShoalError, match=r"device 'mlx' is out of memory: .*9000000000"):
        run(ops.exp, EDGES, device="mlx")


def test_inspect_shows_what_runs_on_the_host_and_bench_times_each_op(tmp_path, capsys):
    def shoal(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main([*arguments, str(tmp_path / "m.shoal"), "--device=mlx"])
        return capsys.readouterr().out

    graph, _ = trace(lambda x: ops.scatter(x, [0], x[1:2], mode="add") * 2, np.arange(3))
    sh.save(graph, tmp_path / "m.shoal")
    assert [x["op"] for x in json.loads(shoal("inspect", "--json"))["host_ops"]] == ["scatter"]
    assert "On the host" in shoal("inspect")
    timed = json.loads(shoal("bench", "--runs=2", "--json"))["kernels"]
    assert [x["ops"] for x in timed if x["seconds"] > 0][-2:] == [["scatter"], ["multiply"]]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_dynamic_resize_computes_its_float64_coordinates_on_the_host(mode, tmp_path):
    import onnx

    text = f"""<ir_version: 10, opset_import: ["": 18]> m (float[1, 2, h, w] x) => (float[1, 2, H, W] y)
        <float[4] scales = {{1, 1, 2, 1.5}}> {{ y = Resize<mode="{mode}">(x, , scales) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    programs = compile_with_reference(sh.load(tmp_path / "m.onnx"))
    for x in floats((1, 2, 3, 4), (1, 2, 3, 4), (1, 2, 5, 7)):
        assert_close(*(program.run({"x": x}) for program in programs))
    assert "divide" in [node.op.name for node in profiling.host_ops(programs[0])]


def test_float64_tensors_are_refused():
    with pytest.raises(sh.ShoalError, match="device 'mlx' has no float64, and the result of cast"):
        run(lambda x: (x.astype("float64") * x.shape[0]).astype("int8"), EDGES, device="mlx", dynamic=True)


def test_a_forked_child_runs_and_both_exit_cleanly():
    if not require_device("mlx").software:
        pytest.skip("Metal does not survive a fork")
    script = """
import os, signal, sys, numpy as np, shoal as sh
double = sh.jit(lambda x: x * 2, device="mlx")
assert double(np.float32(2)) == 4
if not (child := os.fork()):
    signal.alarm(60)
    sys.exit(int(double(np.float32(3)) != 6))
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    subprocess.run([sys.executable, "-c", script], check=True, env={**os.environ, "PATH": ""})
