"""`rows_along` must address exactly the elements that PyTorch does."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from rafters.core.layout import rows_along


def offsets(rows, view):
    indices = itertools.product(*map(range, rows.batch_sizes[::-1]), range(rows.width))
    strides = (*view.batch_strides[::-1], view.column_stride)
    return [sum(i * s for i, s in zip(index, strides, strict=True)) for index in indices]


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), min_size=1, max_size=4), st.data()
)
def test_rows_address_the_tensor(axes, data):
    shape, strides = zip(*axes, strict=True)
    dim = data.draw(st.integers(0, len(shape) - 1))
    x = torch.arange(200).as_strided(shape, strides)
    result = torch.arange(x.numel()).view(shape)
    rows = rows_along(dim, [x], result.dtype)
    for view, tensor in zip(rows.views, (x, result), strict=True):
        assert offsets(rows, view) == tensor.movedim(dim, -1).flatten().tolist()


def test_neighbouring_axes_merge():
    x = torch.empty(2, 3, 4, 5, 6)
    assert rows_along(4, [x], x.dtype).batch_sizes == (120,)
    assert rows_along(2, [x], x.dtype).batch_sizes == (30, 6)


def test_alignment():
    def aligned(x):
        source, result = rows_along(1, [x], x.dtype).views
        return source.aligns_with(result, 4)

    x = torch.empty(3, 20)
    assert aligned(x[:, 4:12])
    assert aligned(torch.empty(3, 7))  # the rows are misaligned, but as the result's are
    assert not aligned(x[:, 1:9])
    assert not aligned(x[:, :7])
    assert not aligned(x[:, :16:2])
