"""Views of layouts address the same elements as the same views of NumPy arrays."""

import itertools
import random

import numpy as np

from shoal.kernels.lang.layout import Layout


def addresses(layout):
    sub_axes = layout.sub_axes
    offsets = [
        sum(i * sub.stride for i, sub in zip(indices, sub_axes))
        for indices in itertools.product(*(range(r.size) for r in sub_axes))
    ]
    return np.reshape(offsets, layout.shape) + layout.offset


def test_views_of_layouts_address_what_numpy_does():
    pick, reshaped = random.Random(0), 0
    for _ in range(300):
        shape = [pick.choice([1, 2, 3, 4, 6]) for _ in range(4)]
        layout, array = Layout.dense(shape), np.arange(np.prod(shape)).reshape(shape)
        for _ in range(4):
            order = pick.sample(range(array.ndim), array.ndim)
            layout, array = layout.transpose(order), array.transpose(order)
            flipped = layout.slice(
                (len(array) - 1, *[0] * (array.ndim - 1)), array.shape, [-1] + [1] * (array.ndim - 1)
            )
            layout, array = (flipped, array[::-1]) if flipped else (layout, array)
            first = pick.choice([size for size in range(1, 13) if array.size % size == 0])
            if found := layout.reshape((first, array.size // first)):
                layout, array, reshaped = found, array.reshape(first, -1), reshaped + 1
            np.testing.assert_array_equal(addresses(layout), array)
    assert reshaped > 500
