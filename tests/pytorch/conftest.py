import pytest
import torch

import shoal as sh
from shoal.pytorch import compiled_partition


@pytest.fixture
def reference_device(monkeypatch):
    """Run the converted graphs on the reference device, which saves compiling kernels to test a converter."""
    monkeypatch.setattr(compiled_partition, "open_session", lambda: sh.Session("reference"))


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Clear TorchDynamo's cache, which is keyed by code objects that tests share, and fix the seed."""
    torch.compiler.reset()
    torch.manual_seed(0)
