"""Max pooling must return the same index as PyTorch when a window holds ties or NaNs."""

import pytest
import torch
import torch.nn.functional as F
from eager_comparison import check_against_eager


def indexed_pools(x):
    return (
        F.max_pool2d(x, 2, return_indices=True),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool3d(x, 2, 1, 1, return_indices=True),
        F.adaptive_max_pool2d(x, (3, 2), return_indices=True),
    )


@pytest.mark.usefixtures("reference_device")
def test_the_index_is_that_of_the_last_nan_or_else_the_first_maximum():
    values = torch.tensor([torch.nan, -torch.inf, -torch.inf, -torch.inf, 1, 1, 2])
    x = values[torch.randint(7, (2, 3, 7, 6))]
    x[0, 0] = -torch.inf
    check_against_eager(indexed_pools, [x.requires_grad_()])
