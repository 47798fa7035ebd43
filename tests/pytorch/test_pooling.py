"""Which element of a window max pooling picks."""

import pytest
import torch
import torch.nn.functional as F
from eager import check


def indexed_pools(x):
    return (
        F.max_pool2d(x, 2, return_indices=True),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool3d(x, 2, 1, 1, return_indices=True),
        F.adaptive_max_pool2d(x, (3, 2), return_indices=True),
    )


@pytest.mark.usefixtures("reference_device")
def test_the_last_nan_wins_and_else_the_first_largest():
    values = torch.tensor([torch.nan, -torch.inf, -torch.inf, -torch.inf, 1, 1, 2])
    x = values[torch.randint(7, (2, 3, 7, 6))]
    x[0, 0] = -torch.inf
    check(indexed_pools, [x.requires_grad_()])
