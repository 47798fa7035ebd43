"""`train.Random` and ONNX's random ops must produce the same numbers for a seed as in release ffd4b0e."""

import numpy as np
import onnx
import pytest

import shoal as sh
from shoal import train

MANTISSA_SCALE = 2**24


@pytest.mark.parametrize(
    ("key", "uniform", "normal"),
    [
        (-5, [[4879502, 10117594], [757512, 2932788]], [-0.8970879, 1.9515762]),
        ([7, 2**40], [[5255378, 13687377], [9594663, 7380277]], [1.8650341, 0.4412963]),
    ],
)
def test_train_random_gives_the_released_numbers(key, uniform, normal, device):
    def sample(key):
        random = train.Random(key)
        return random.uniform((2, 2)), random.normal((2, 1))

    samples = sh.jit(sample, device=device)(np.array(key, np.int64))
    assert (samples[0] * MANTISSA_SCALE).tolist() == uniform
    assert samples[1].ravel() == pytest.approx(normal, 1e-4)


def test_a_trainer_derives_the_released_random_keys():
    graph = sh.Graph()
    graph.set_outputs(graph.param("w", (), value=0) + train.Random(graph).uniform(()) * MANTISSA_SCALE)
    trainer = train.Trainer(graph, train.SGD(0), seed=7, session=sh.Session("reference"))
    assert [trainer.step({})["loss"] for _ in range(3)] == [4451467, 4120345, 15583867]


def test_an_onnx_model_and_its_saved_graph_give_the_released_numbers(tmp_path, device):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g () => (u, n) { u = RandomUniform<shape=[3], seed=5.0>() n = RandomNormal<shape=[3]>() }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    sh.save(sh.load(tmp_path / "model.onnx"), tmp_path / "model.shoal")
    runs = [
        ([2219704, 12988990, 13056517], [-0.90865844, 0.10455288, -0.4581559]),
        ([14887518, 14810517, 4590824], [1.5252088, 0.5164798, -0.5577854]),
    ]
    for name in ("model.onnx", "model.shoal"):
        program = sh.Session(device).compile(sh.load(tmp_path / name))
        for uniform, normal in runs:
            samples = program.run({})
            assert (samples[0] * MANTISSA_SCALE).tolist() == uniform
            np.testing.assert_array_equal(samples[1], np.float32(normal))
