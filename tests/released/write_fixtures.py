"""Writes a release's compatibility fixtures into a folder: `.shoal` files, checkpoints and expected outputs.

Run this script once for each release, on that release's own code, and never write that folder again:

    PYTHONPATH=CHECKOUT/src python tests/released/write_fixtures.py tests/released/COMMIT
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import shoal as sh
from shoal import mesh, ops, train

SAVED_STEP, LAST_STEP = 3, 8
ROWS = np.arange(33, dtype="float32").reshape(11, 3) / 10
OPTIMIZERS = {
    "sgd": train.SGD(0.02),
    "sgd_momentum": train.SGD(train.linear_schedule(0.02, LAST_STEP), momentum=0.9),
    "adamw": train.AdamW(train.cosine_schedule(0.1, LAST_STEP, warmup=2)),
}
LOOPS = ["fit", "mesh"]
ONNX_MODEL = """
<ir_version: 10, opset_import: ["": 19]>
g (float[n, 2, 3] x) => (lstm, scanned, stacked, noise, found, inner) {
    w = Constant<value = float[1, 4, 3] {1, -2, 3, 0, 1, 0, -1, 1, 2, 1, 1, -1}>()
    r = Constant<value = float[1, 4, 1] {0.5, -0.5, 0.25, 1}>()
    lstm = LSTM<hidden_size = 1>(x, w, r)
    first = ReduceMax<keepdims = 0>(x)
    total, scanned = Scan<num_scan_inputs = 1, body = s (float sum, float[2, 3] row) => (next, out) {
        out = Add(row, sum)
        next = ReduceMean<keepdims = 0>(out)
    }>(first, x)
    most = Constant<value = int64 {9}>()
    yes = Constant<value = bool {1}>()
    last, stacked = Loop<body = l (int64 i, bool going, float v) => (more, half, copy) {
        two = Constant<value = float {2}>()
        half = Div(v, two)
        copy = Identity(v)
        limit = Constant<value = float {0.2}>()
        more = Greater(half, limit)
    }>(most, yes, first)
    noise = RandomUniformLike<seed = 5.0>(x)
    positive = Relu(x)
    found = NonZero(positive)
    starts = Constant<value = int64[1] {1}>()
    ends = Constant<value = int64[1] {-1}>()
    axes = Constant<value = int64[1] {0}>()
    steps = Constant<value = int64[1] {2}>()
    inner = Slice(x, starts, ends, axes, steps)
}
"""


def every_op():
    """Build one graph that holds every test sample of every registered op, with the operands as params."""
    from shoal.ir import REGISTRY
    from shoal.ir.rewrite import as_values
    from shoal.runtime.op_conformance import operands

    graph, outputs = sh.Graph("every op"), {}
    for op_name, op in REGISTRY.items():
        for position, sample in enumerate(op.samples):
            name, dtype = f"{op_name}-{position}", sample.dtypes[0]
            arrays = enumerate(operands(sample, dtype))
            built = sample.build(*(graph.param(f"{name}.{i}", x.shape, dtype, x) for i, x in arrays))
            outputs |= {f"{name}.y{i}": y for i, y in enumerate(as_values(built))}
    graph.set_outputs(**outputs)
    assert {node.op.name for node in graph.nodes} == set(REGISTRY)
    return graph, {}


def backward():
    """Build the gradient graph of a network that has dynamic sizes, attention, a loop and a conditional."""
    rng, graph = np.random.default_rng(0), sh.Graph("network")

    def weight(name, *shape):
        return graph.param(name, shape, value=rng.normal(0, 0.5, shape))

    images, labels = graph.input("images", ("batch", 2, 6, 6)), graph.input("labels", ("batch",), "int64")
    x = ops.max_pool(ops.relu(ops.conv(images, weight("filters", 4, 2, 3, 3), padding="same")), 2)
    x = ops.layer_norm(x.reshape(x.shape[0], 1, 4, 9).swapaxes(2, 3), weight("scale", 4), weight("bias", 4))
    shift = weight("embedding", 5, 4)[labels][:, None, None]
    x = ops.gated_residual(x, ops.attention(x, x, x, causal=True), shift)
    x, matrix = ops.ada_layer_norm(x, shift, shift * 2), weight("matrix", 4, 4)
    count = graph.constant(0, "int32")
    _, x = ops.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, ops.gelu(x @ matrix)), count, x)
    x = ops.cond(x.sum() > 0, lambda: ops.log_softmax(x), lambda: ops.sigmoid(x))
    graph.set_outputs(loss=ops.square(x).mean())
    inputs = {"images": rng.standard_normal((3, 2, 6, 6), np.float32), "labels": np.int64([4, 0, 4])}
    return sh.grad_with_loss(graph, [*graph.params, "images"]), inputs


def imported():
    """Import an ONNX model that has loops, random numbers and data-dependent shapes."""
    import onnx

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(ONNX_MODEL), f"{folder}/model.onnx")
        graph = sh.load(f"{folder}/model.onnx")
    return graph, {"x": np.random.default_rng(0).standard_normal((5, 2, 3), np.float32)}


def train_until(steps, loop, optimizer, checkpoint):
    """Train up to step `steps`, resuming from `checkpoint` if it exists, and return the metrics' history.

    The run covers dropout, gradient clipping, a state and a bfloat16 param.
    """
    graph = sh.Graph()
    x, w = graph.input("x", ("batch", 3)), graph.param("w", (3, 2), value=np.ones((3, 2)))
    bias, seen = graph.param("bias", (2,), "bfloat16", [0.5, 0.25]), graph.state("seen", (3,))
    graph.update(seen, seen / 2 + x.mean(0))
    y = train.Random(graph).dropout(x, 0.25) @ w + (bias * 2).astype("float32")
    graph.set_outputs(loss=ops.square(y - 1).mean(), seen=seen.sum())
    options, rule = {"clip_norm": 4, "seed": 7}, OPTIMIZERS[optimizer]
    if loop == "fit":
        trainer = train.Trainer(graph, rule, session=sh.Session("cpu"), **options)
        return train.fit(trainer, train.Batches({"x": ROWS}, 4, seed=3), steps, checkpoint=checkpoint)
    with mesh.connect(1, device="cpu") as ranks:
        job = mesh.Job(graph, rule, {"x": ROWS}, 4, steps, checkpoint=checkpoint, **options)
        return ranks.train(job).history


def write(folder):
    for build in (every_op, backward, imported):
        graph, inputs = build()
        sh.save(graph, folder / f"{build.__name__}.shoal")
        outputs = dict(zip(graph.outputs, sh.Session("reference").compile(graph).run(inputs)))
        arrays = {name: np.array(x, order="C") for name, x in (inputs | outputs).items()}
        save_file(arrays, folder / f"{build.__name__}.answers.safetensors")
    histories = {}
    for loop in LOOPS:
        for optimizer in OPTIMIZERS:
            checkpoint = folder / f"{loop}_{optimizer}.checkpoint"
            train_until(SAVED_STEP, loop, optimizer, checkpoint)
            with tempfile.TemporaryDirectory() as scratch:
                copy = shutil.copy(checkpoint, scratch)
                histories[checkpoint.stem] = train_until(LAST_STEP, loop, optimizer, copy)
    (folder / "histories.json").write_text(json.dumps(histories) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
