"""Both random streams give the numbers that release ffd4b0e gave."""

import numpy as np
import onnx
import pytest

import shoal as sh
from shoal import train

FRACTION = 2**24


@pytest.mark.parametrize(
    ("key", "uniform", "normal"),
    [
        (-5, [[4879502, 10117594], [757512, 2932788]], [-0.8970879, 1.9515762]),
        ([7, 2**40], [[5255378, 13687377], [9594663, 7380277]], [1.8650341, 0.4412963]),
    ],
)
def test_the_draws_of_train_random(key, uniform, normal, device):
    def draw(key):
        random = train.Random(key)
        return random.uniform((2, 2)), random.normal((2, 1))

    drawn = sh.jit(draw, device=device)(np.array(key, np.int64))
    assert (drawn[0] * FRACTION).tolist() == uniform
    assert drawn[1].ravel() == pytest.approx(normal, 1e-4)


def test_the_keys_that_a_trainer_derives():
    graph = sh.Graph()
    graph.set_outputs(graph.param("w", (), value=0) + train.Random(graph).uniform(()) * FRACTION)
    trainer = train.Trainer(graph, train.SGD(0), seed=7, session=sh.Session("reference"))
    assert [trainer.step({})["loss"] for _ in range(3)] == [4451467, 4120345, 15583867]


def test_the_draws_of_an_onnx_model_and_of_its_stored_graph(tmp_path, device):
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
            drawn = program.run({})
            assert (drawn[0] * FRACTION).tolist() == uniform
            np.testing.assert_array_equal(drawn[1], np.float32(normal))
