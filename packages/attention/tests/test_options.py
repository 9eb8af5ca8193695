"""Any head dims with any mix of the options, drawn by Hypothesis, on each kernel."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from attention_checks import ON_GPU, Call, hide_keys, laid_out
from harness import DTYPES, each, few_or_all, normal

pytestmark = pytest.mark.usefixtures("poisoned")

# By rank: the longest axis, and the widest window.
ROOMY = {1: (600, 300), 2: (40, 24), 3: (12, 8)}
NARROW = {1: (600, 30), 2: (40, 5), 3: (12, 3)}
TINY = {1: (40, 9), 2: (8, 4), 3: (4, 3)}


def head_dims(backend, dtype):
    """Hypothesis starts with the first, so that is no power of two."""
    step = 8 // dtype.itemsize if backend.startswith("cuda") else 1
    widest = 128 if backend.startswith("cuda") else 300
    return st.sampled_from([20, 72, 48, 96, 32]) | st.integers(2, widest // step).map(step.__mul__)


@st.composite
def axes(draw, longest, widest):
    """The length, and then the value of each window argument."""
    size, dilation = draw(st.integers(2, widest)), draw(st.integers(1, 2))
    stride, border = draw(st.integers(1, size)), draw(st.sampled_from(["plain", "causal", "wrap"]))
    length = draw(st.integers(longest // 2, longest))
    if border == "wrap":
        length = -(-max(length, size * dilation) // (stride * dilation)) * stride * dilation
    return length, size, stride, dilation, border == "causal", border == "wrap"


@st.composite
def calls(draw, backend, rank):
    """Each option is there unless it is drawn away, so the first example has them all."""
    is_interpreted = backend == "triton.halo" and not ON_GPU
    sizes = TINY if is_interpreted else NARROW if backend == "cuda.strip" else ROOMY
    grid, *window = zip(*(draw(axes(*sizes[rank])) for _ in range(rank)), strict=True)
    assume(torch.Size(grid).numel() <= 3000)
    dtype = draw(st.sampled_from(DTYPES[backend == "cuda.wgmma" :][::-1]))
    dim, value_dim = (draw(head_dims(backend, dtype)) for _ in range(2))
    batch, key_heads, group = (1 if is_interpreted else draw(st.integers(1, 2)) for _ in range(3))
    heads = key_heads * group

    def tokens(*shape):
        layout = draw(st.sampled_from(["contiguous", "heads first", "packed"]))
        return laid_out(normal(batch, *shape, dtype=dtype), layout)

    arguments = dict(
        zip(("kernel_size", "stride", "dilation", "is_causal", "wrap"), window, strict=True),
        query=tokens(*grid, heads, dim),
        key=tokens(*grid, key_heads, dim),
        value=tokens(*grid, key_heads, value_dim),
    )
    if not draw(st.booleans()):
        arguments["rpb"] = normal(heads, *(2 * size - 1 for size in window[0]))
    if not draw(st.booleans()):
        hide_keys(arguments, 0.7)
    if not draw(st.booleans()):
        count = draw(st.integers(1, 16))
        arguments["additional_keys"] = tokens(count, key_heads, dim)
        arguments["additional_values"] = tokens(count, key_heads, value_dim)
    return Call(arguments, [tokens(*grid, heads, value_dim), normal(batch, *grid, heads)])


@pytest.mark.parametrize("rank", [1, 2, 3])
@each(["cuda.strip", "cuda.wgmma", "triton.halo"])
@settings(max_examples=few_or_all(4 if ON_GPU else 1, 12))
@given(data=st.data())
def test_any_mix(backend, rank, data):
    call = data.draw(calls(backend, rank))
    try:
        call.check(backend)
    except ValueError as error:
        assume("halo of this window is too large" not in str(error))
        raise
