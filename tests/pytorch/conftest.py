import pytest
import torch

import shoal as sh
from shoal.pytorch import compiled_partition


@pytest.fixture
def reference_device(monkeypatch):
    """Converters are the same on every device, and this one compiles nothing."""
    monkeypatch.setattr(compiled_partition, "open_session", lambda: sh.Session("reference"))


@pytest.fixture(autouse=True)
def fresh_compiler():
    """PyTorch keeps what it compiled by the function's code, which tests share."""
    torch.compiler.reset()
    torch.manual_seed(0)
