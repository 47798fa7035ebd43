"""The fixture that runs a test on the CuPy stand-in."""

import emulated_gpus
import pytest

from shoal.backends.gpu import memory


@pytest.fixture
def cupy(monkeypatch):
    """The CuPy stand-in. GPU buffers are not rounded up, so an access just past a tensor's end is caught."""
    monkeypatch.setattr(memory, "_granularity", lambda nbytes: 1)
    with emulated_gpus.stand_in() as module:
        module.cuda.streams.counts.clear()
        yield module
