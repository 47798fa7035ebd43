import emulated_gpus
import pytest

from shoal.backends.gpu import memory


@pytest.fixture
def cupy(monkeypatch):
    """Blocks have no room to spare, so an access just past a tensor's end is seen."""
    monkeypatch.setattr(memory, "_grain", lambda nbytes: 1)
    with emulated_gpus.stand_in() as module:
        module.cuda.streams.counts.clear()
        yield module
