"""`cuda.box`'s plans, against a model of its copies. No test needs a GPU."""

import itertools
from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import A100, H100, SMALL_AMPERE, few_or_all
from rafters.core.tuning import tuning
from rafters.softmax.cuda.box_layout import layout_of
from rafters.softmax.cuda.box_plan import Shape, plan_of
from rafters.softmax.cuda.launch import REGISTERS, merge_bytes


def up_to(power):
    return st.integers(0, power).flatmap(lambda p: st.integers(2**p // 2 + 1, 2**p))


@st.composite
def strides_for(draw, sizes):
    """Of a permuted tensor, which may be sliced, broadcast, or have no contiguous axis."""
    strides, step = [0] * len(sizes), draw(st.sampled_from([1, 1, 1, 2]))
    for axis in draw(st.permutations(range(len(sizes)))):
        strides[axis] = step * draw(st.sampled_from([1] * 9 + [0]))
        step *= sizes[axis] + draw(st.sampled_from([0, 0, 3]))
    return tuple(strides)


@settings(max_examples=few_or_all(100, 1000))
@given(
    st.data(),
    st.tuples(*[st.integers(1, 6) | st.just(16)] * 3),
    st.sampled_from([2, 4]),
    st.integers(0, 3),
)
def test_aligned_packs_put_each_element_where_it_is_read(data, extents, itemsize, phase):
    strides = data.draw(strides_for(extents))
    extents = extents if min(strides) <= 1 else (*extents[:2], 1)
    across = data.draw(st.sampled_from([None, 0, 1]))
    layout, origin = layout_of(strides, extents, itemsize, across), phase * itemsize
    (run, runs, stacks), shared = layout.levels, {}
    for i, j in itertools.product(range(runs.size), range(stacks.size)):
        source = origin + i * runs.stride + j * stacks.stride
        target = origin + i * runs.pitch + j * stacks.pitch
        assert source % 16 == target % 16
        for first in range(-(target % 16), run.size * itemsize, 16):
            assert target + first not in shared
            assert target + first + 16 <= layout.shared_bytes
            shared |= {target + first + byte: source + first + byte for byte in range(16)}
    for index in itertools.product(*map(range, extents)):
        in_shared, in_global = (
            sum(i * step for i, step in zip(index, steps, strict=True))
            for steps in (layout.shared_strides, strides)
        )
        assert shared[origin + in_shared] == origin + in_global * itemsize


@settings(max_examples=few_or_all(200, 3000))
@given(
    st.data(),
    st.sampled_from([H100, A100, SMALL_AMPERE]),
    st.tuples(up_to(24), up_to(14), up_to(10)),
    st.sampled_from([2, 4]),
    st.integers(1, 2),
    st.booleans(),
)
def test_a_plan_covers_the_rows_and_fits(data, gpu, sizes, itemsize, inputs, is_last):
    width, *batch = sizes
    order = (2, 1, 0) if is_last else (2, 0, 1)
    output = torch.empty_permuted(sizes, order, device="meta").stride()
    strides = (*(data.draw(strides_for(sizes)) for _ in range(inputs)), output)
    plan = plan_of(Shape(width, tuple(batch), strides, itemsize, 2), gpu, tuning(gpu, "softmax"))

    rows, each = prod(plan.sides), plan.boxes * plan.chunk
    assert (plan.splits - 1) * each < width <= plan.splits * each
    assert all(len(x.levels) == 3 for x in plan.layouts)
    assert rows <= rows * plan.reducing.parts <= plan.threads
    assert 0 < prod(plan.writing) <= plan.threads
    assert rows % plan.writing.side == rows % plan.reducing.side == 0
    shared_bytes = merge_bytes(rows, plan.threads) + sum(x.shared_bytes for x in plan.layouts)
    resident = gpu.sm_count * gpu.blocks_per_sm(plan.threads, REGISTERS, shared_bytes)
    if plan.clustered:
        assert plan.splits <= gpu.largest_cluster
        assert plan.at_once == plan.groups
    assert resident >= (plan.at_once * plan.splits if plan.splits > 1 and not plan.clustered else 1)


@pytest.mark.parametrize(
    ("shape", "across"),
    [
        (Shape(380_856, (96, 1), ((96, 1, 0), (1, 380_856, 0)), 2, 2), 0),
        (Shape(128, (504, 215), ((1, 128, 64_512), (504, 1, 64_512)), 2, 2), 1),
    ],
)
def test_a_transposing_read_spreads_over_eight_banks(shape, across):
    (layout,) = plan_of(shape, H100, tuning(H100, "softmax")).layouts
    assert len({lane * layout.shared_strides[across] // 4 % 32 for lane in range(32)}) >= 8
