import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from testing_utils import assert_close

import shoal as sh


@pytest.fixture
def onnx_file(tmp_path):
    """Returns a function that writes a model given in ONNX's text syntax, and returns the file's path.

    The function's extra keyword arguments become initializers.
    """

    def write(text, opset=18, path=None, **initializers):
        opsets = f'["": {opset}, "local": 1, "com.microsoft": 1]'
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> {text}")
        for name, array in initializers.items():
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        path = path or tmp_path / "model.onnx"
        path.write_bytes(model.SerializeToString())
        return path

    return write


@pytest.fixture
def matches_onnxruntime(device):
    """Returns a function that checks a model against ONNX Runtime on each dict of inputs.

    The function returns the imported graph.
    """

    def check(path, *runs):
        graph, session = sh.load(path), onnxruntime.InferenceSession(path)
        program = sh.Session(device).compile(graph)
        for inputs in runs:
            assert_close(program.run(inputs), session.run(None, inputs))
        return graph

    return check


@pytest.fixture
def damaged_copies(tmp_path):
    """Returns a generator of files that hold `data` truncated or with a few bytes changed.

    The damage comes from a fixed seed.
    """

    def generate(data, count, alphabet=bytes(range(256))):
        rng, path = np.random.default_rng(0), tmp_path / "damaged"
        for trial in range(count):
            copy = bytearray(data[: rng.integers(len(data))] if trial % 8 == 0 else data)
            for _ in range(rng.integers(1, 3) if trial % 8 else 0):
                offset = rng.integers(len(copy))
                flipped = copy[offset] ^ 1 << rng.integers(8)
                copy[offset] = flipped if trial % 2 else alphabet[rng.integers(len(alphabet))]
            path.unlink(missing_ok=True)
            path.write_bytes(copy)
            yield path

    return generate
