"""Test helpers that compare `torch.compile(backend="shoal")` with PyTorch's eager mode."""

import copy
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def compiled(function, **options):
    return torch.compile(function, backend="shoal", **{"fullgraph": True, **options})


def run_with_gradients(function, inputs, module=None, seed=1):
    """Run forward and backward on copies of `inputs`. Return outputs, gradients, inputs and buffers.

    The inputs and the module's buffers are included so that in-place changes to them are compared too.
    """
    inputs = tree_map_only(torch.Tensor, _clone, inputs)
    torch.manual_seed(seed)
    outputs = [x for x in tree_leaves(function(*inputs)) if isinstance(x, torch.Tensor)]
    tensors = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    parameters, buffers = ([*module.parameters()], [*module.buffers()]) if module else ([], [])
    gradients = []
    if results := [x for x in outputs if x.requires_grad]:
        cotangents = [torch.randn(x.shape).to(x.dtype) for x in results]
        leaves = [x for x in tensors + parameters if x.requires_grad]
        gradients = torch.autograd.grad(results, leaves, cotangents, materialize_grads=True)
    return [*outputs, *gradients, *tensors, *buffers]


def _clone(x):
    return copy.deepcopy(x.detach()).requires_grad_(x.requires_grad)


def assert_agree(actual, expected, tolerance=1e-4):
    """Assert that tensors match. A float's tolerance is relative to its tensor's largest element, or to 1."""
    assert len(actual) == len(expected)
    for i, (ours, theirs) in enumerate(zip(actual, expected)):
        inexact = theirs.is_floating_point() or theirs.is_complex()
        scale = max(theirs[theirs.isfinite()].abs().flatten().tolist(), default=0) if inexact else 0
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=0,
            atol=tolerance * max(scale, 1) * inexact,
            equal_nan=True,
            msg=f"{i}: {{}}".format,
        )


def check_against_eager(function, *calls, tolerance=1e-4, **options):
    """Compile a function or a module and compare it with eager mode on each call. No op may fall back."""
    is_module = isinstance(function, torch.nn.Module)
    duplicate = copy.deepcopy(function)
    ours = compiled(duplicate, **options)
    for inputs in calls:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Shoal lacks")
            actual = run_with_gradients(ours, inputs, duplicate if is_module else None)
        assert_agree(actual, run_with_gradients(function, inputs, function if is_module else None), tolerance)
