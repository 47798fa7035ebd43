"""Whole workloads on each accelerator, compared with the CPU, the reference device and ONNX Runtime."""

import mesh_processes
import numpy as np
import pytest
from llama_configs import llama_config
from random_graphs import RandomGraph
from testing_utils import assert_close

import shoal as sh
from benchmarks.single_sequence import SingleSequence
from shoal import llm, mesh, ops, train
from shoal.formats.quantizer import quantize
from shoal.formats.weight_conversion import Weight
from shoal.ir import DType
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.models import DiT

pytestmark = pytest.mark.every_device(but=["cpu", "reference"])


def uniform(seed=0, **shapes):
    rng = np.random.default_rng(seed)
    return {name: rng.uniform(-0.5, 0.5, shape).astype("f") for name, shape in shapes.items()}


def graph_of(function, inputs):
    graph = sh.Graph()
    graph.set_outputs(function(*(graph.input(name, x.shape) for name, x in inputs.items())))
    return graph


def differences(graph, inputs, device):
    """For each output, the largest difference from the CPU's result, and that result's largest magnitude."""
    pairs = zip(*(sh.Session(each).compile(graph).run(inputs) for each in (device, "cpu")), strict=True)
    return np.array([(np.abs(ours - cpu).max(), np.abs(cpu).max()) for ours, cpu in pairs]).T


@pytest.mark.parametrize("shape", [(2, 4, 8), (3, 7, 130)])
@pytest.mark.parametrize("kind", ["layer", "rms", "gate"])
def test_dit_ops_and_their_gradients(kind, shape, device):
    row = (shape[0], 1, shape[2])
    inputs = uniform(x=shape, a=shape if kind == "gate" else row, b=row)
    function = ops.gated_residual if kind == "gate" else lambda *xs: ops.ada_layer_norm(*xs, kind)
    forward = graph_of(function, inputs)
    (value,), _ = differences(forward, inputs, device)
    backward = sh.grad_with_loss(forward, list(inputs))
    (_, *gradients), _ = differences(backward, inputs | uniform(1, d_output=shape), device)
    print(f"{device}, {kind}: {value:.1e}, gradients {max(gradients):.1e}")
    assert value <= (1e-5 if kind == "gate" else 1e-4)
    assert max(gradients) <= 2e-4


@pytest.mark.parametrize(("kind", "shape"), [("layer", (2, 4, 8)), ("rms", (3, 17, 40))])
def test_the_six_sublayer_step(kind, shape, device):
    def loss(scale, shift, gate, x, *weights):
        for weight in weights:
            x = ops.gated_residual(x, ops.ada_layer_norm(x, scale, shift, kind) @ weight, gate)
        return x.sum()

    row, square = (shape[0], 1, shape[2]), (shape[2], shape[2])
    inputs = uniform(scale=row, shift=row, gate=row, x=shape, **{f"w{n}": square for n in range(6)})
    errors, scales = differences(sh.grad_with_loss(graph_of(loss, inputs), list(inputs)), inputs, device)
    print(f"{device}, six sublayers: {(errors / scales).max():.1e} relative")
    assert (errors / scales).max() <= 2e-4


def test_a_dit_trains_as_the_reference_does(device):
    model = DiT(image_size=4, channels=1, classes=2, width=8, depth=1, heads=2)
    start = uniform(**{name: x.shape for name, x in model.init().items()})
    batch = uniform(1, images=(3, 1, 4, 4), times=(3,)) | {"labels": np.array([2, 0, 2])}
    batch["times"] /= 1000
    graph = sh.Graph()
    params = {name: graph.param(name, x.shape, value=x) for name, x in start.items()}
    inputs = (graph.input(name, x.shape, x.dtype) for name, x in batch.items())
    graph.set_outputs(loss=ops.square(model(params, *inputs)).mean())

    def trained(on):
        trainer = train.Trainer(graph, train.SGD(0.1, 0.9), clip_norm=1, session=sh.Session(on))
        for _ in range(3):
            trainer.step(batch)
        return list(trainer.params.values())

    assert_close(trained(device), trained("reference"), 2e-4)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed, device):
    case = RandomGraph(seed)
    for actual, expected in zip(case.results(device), case.results("reference"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def test_an_encoder_with_a_padding_mask(device):
    """A transformer layer in the form that BERT's ONNX exporters write, at sizes that change between runs."""
    graph, rng = sh.Graph(), np.random.default_rng(0)

    def weight(*shape):
        return graph.param(f"w{len(graph.params)}", shape, value=rng.normal(0, 0.3, shape))

    ids, mask = (graph.input(name, ("batch", "seq"), "int64") for name in ("ids", "mask"))
    x = ops.layer_norm(weight(50, 16)[ids] + weight(20, 16)[: ids.shape[1]], weight(16), weight(16))
    q, k, v = ((x @ weight(16, 16) + weight(16)).reshape(*ids.shape, 2, 8).swapaxes(1, 2) for _ in "qkv")
    penalty = (1 - mask[:, None, None].astype("float32")) * np.finfo("f").min
    mixed = ops.softmax(q @ k.swapaxes(-1, -2) / 8**0.5 + penalty) @ v
    x = ops.layer_norm(x + mixed.swapaxes(1, 2).reshape(x.shape), weight(16), weight(16))
    graph.set_outputs(ops.gelu(x @ weight(16, 40)) @ weight(40, 16))
    programs = [sh.Session(each).compile(graph) for each in (device, "reference")]
    for lengths in ([1], [19, 4, 0], [7, 7]):
        kept = np.arange(max(lengths)) < np.array(lengths)[:, None]
        inputs = {"ids": rng.integers(0, 50, kept.shape), "mask": kept}
        assert_close(*(program.run(inputs) for program in programs), 1e-4)


@pytest.mark.parametrize("storage", ["bfloat16", "Q4_0"])
def test_a_tiny_llama_decodes_as_the_reference_does(storage, device):
    model = llama_config(96, 64, 96, 2, 4, 2, 16, tie_word_embeddings=True)
    rng = np.random.default_rng(0)

    def weight(shape):
        array = rng.normal(len(shape) == 1, 0.2, shape).astype("f")
        if storage in BLOCK_FORMATS and len(shape) == 2:
            return Weight(quantize(array, storage), storage)
        return Weight(array.astype(DType.bfloat16.numpy))

    graph, layout = model.step({name: weight(shape) for name, shape in model.shapes().items()}, 32)
    # Quantised matmuls round their activations to int8, as the CPU's do, on every accelerator but MLX.
    # That needs a loose tolerance, since an activation may round the other way on another device.
    rounds_activations = storage in BLOCK_FORMATS and device != "mlx"
    oracle = "cpu" if rounds_activations else "reference"
    ours, reference = (SingleSequence(sh.Session(each).compile(graph), layout) for each in (device, oracle))
    tokens = rng.integers(0, 96, 9).tolist()
    for _ in range(6):
        logits, expected = ours.next_logits(tokens)[0], reference.next_logits(tokens)[0]
        assert_close(logits, expected, 3e-2 if rounds_activations else 1e-4)
        tokens.append(int(expected.argmax()))


def test_a_node_serves_its_stage(device, tmp_path):
    graph, inputs = sh.Graph(), uniform(x=(5, 32))
    x = graph.input("x", ("batch", 32))
    for name, weights in uniform(1, a=(32, 32), b=(32, 32), c=(32, 32), d=(32, 32)).items():
        x = ops.tanh(ops.rms_norm(x) @ graph.param(name, weights.shape, value=weights))
    graph.set_outputs(x)
    (address,) = mesh_processes.free_addresses(1)
    with mesh_processes.processes() as start:
        options = [f"--peers={address}", f"--token={mesh_processes.TOKEN}", f"--device={device}"]
        start([*mesh_processes.SHOAL, "node", *options], {"SHOAL_CACHE_DIR": tmp_path})
        with mesh.connect(2, peers=address, token=mesh_processes.TOKEN, device="cpu", threads=1) as ranks:
            pipeline = ranks.compile(graph)
            assert [node.device for node in ranks.nodes] == ["cpu", sh.Session(device).device]
            assert [stage.rank for stage in pipeline.placement] == [0, 1]
            assert_close(pipeline.run(inputs), sh.Session("cpu").compile(graph).run(inputs))


@pytest.mark.real_model
def test_minilm_gives_onnx_runtimes_answer(device):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path, rng = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), np.random.default_rng(0)
    program, peer = sh.Session(device).compile(sh.load(path)), onnxruntime.InferenceSession(path)
    for lengths in ([16], [37, 11]):
        kept = np.arange(max(lengths)) < np.array(lengths)[:, None]
        inputs = {
            "input_ids": rng.integers(1000, 30000, kept.shape),
            "attention_mask": kept.astype(np.int64),
            "token_type_ids": rng.integers(0, 2, kept.shape),
        }
        difference = np.abs(program.run(inputs)[0] - peer.run(None, inputs)[0]).max()
        print(f"{device}, MiniLM: largest difference {difference:.1e}")
        assert difference <= 1e-4


@pytest.mark.real_model
def test_smollm2_gives_the_cpus_greedy_tokens(device):
    def reply(on):
        model = llm.load("HuggingFaceTB/SmolLM2-135M-Instruct", on, context=128)
        return list(
            model.generate_ids([1, 4093, 198, 1780, 314, 253, 5465, 47, 2], max_tokens=32, ignore_eos=True)
        )

    assert reply(device) == reply("cpu")
