"""Merged batch axes must address exactly the elements that PyTorch does."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from rafters.core.layout import TensorSpec, merge_batch_axes


def rows_along(dim, *tensors):
    return merge_batch_axes(*(TensorSpec.of("x", x).along(dim) for x in tensors))


def offsets(x):
    indices = itertools.product(*map(range, x.shape))
    return [sum(i * s for i, s in zip(index, x.strides, strict=True)) for index in indices]


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), min_size=1, max_size=4), st.data()
)
def test_rows_address_the_tensor(axes, data):
    shape, strides = zip(*axes, strict=True)
    dim = data.draw(st.integers(0, len(shape) - 1))
    x = torch.arange(200).as_strided(shape, strides)
    result = torch.arange(x.numel()).view(shape)
    for spec, tensor in zip(rows_along(dim, x, result), (x, result), strict=True):
        assert offsets(spec) == tensor.movedim(dim, -1).flatten().tolist()


def test_neighbouring_axes_merge():
    x = torch.empty(2, 3, 4, 5, 6)
    assert rows_along(4, x)[0].batch_sizes == (120,)
    assert rows_along(2, x)[0].batch_sizes == (30, 6)
