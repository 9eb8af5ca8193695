"""Each kernel against float64, over widths, dtypes, layouts and scales."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import DEVICE, DTYPES, few_or_all, on_backend, poison_next, run_launches
from rafters.softmax.cuda import grid
from rafters.softmax.ops import SOFTMAX
from softmax_checks import BACKWARD, FORWARD, check_backward, check_forward, served

pytestmark = pytest.mark.usefixtures("poisoned")

WIDTHS = [
    1,  # no reduction at all
    7,  # less than a pack
    10,  # a smaller pack divides it
    32,  # several rows to a warp
    197,  # ragged: each row has another head and tail
    256,
    4099,  # several warps, the last nearly empty
    8192,
    50_257,  # GPT-2's vocabulary
]
if DEVICE == "cuda":
    WIDTHS += [131_072, (1 << 19) - 3, 3_000_001]  # fill a cluster; many blocks; many chunks

KERNELS = [
    *(on_backend(p.values[0], check_forward) for p in FORWARD),
    *(on_backend(p.values[0], check_backward) for p in BACKWARD),
]
each_kernel = pytest.mark.parametrize(("backend", "check"), KERNELS)


def normal(*shape, dtype=torch.float32):
    return (3 * torch.randn(shape, device=DEVICE)).to(dtype)


def wide(backend):
    """A ragged width at which the kernel's threads, warps and blocks all have to cooperate."""
    return served(backend, [123, 251, 5003, 20_011 if DEVICE == "cuda" else 9001])[-1]


@pytest.mark.sweep(by=("backend", "check"), most=2 if DEVICE == "cuda" else 1)
@each_kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("log", [False, True], ids=["softmax", "log_softmax"])
def test_widths(backend, check, dtype, log):
    for width in served(backend, WIDTHS):
        check(
            backend,
            normal(9 if width < 5000 or DEVICE == "cuda" else 2, width, dtype=dtype),
            log=log,
        )


@pytest.mark.gpu
@each_kernel
def test_more_rows_than_the_gpu_holds_at_once(backend, check):
    check(backend, normal(70_001, 33))
    check(backend, normal(1201, wide(backend), dtype=torch.bfloat16))


@pytest.mark.sweep(by=())
@pytest.mark.gpu
@pytest.mark.parametrize("check", [check_forward, check_backward])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("powers", [range(2, 9), range(9, 15), range(15, 25)], ids=str)
def test_auto_on_both_sides_of_each_tile_size(check, dtype, powers):
    for width in (2**power + step for power in powers for step in (-1, 0, 8)):
        check("auto", normal(17 if width < 2**21 else 2, width, dtype=dtype))


LAYOUTS = {
    "offset": lambda w, t: normal(3 * w + 1, dtype=t)[1:].view(3, w),
    "column slice": lambda w, t: normal(3, w + 6, dtype=t)[:, 1 : w - 2],
    "aligned slice": lambda w, t: normal(3, w // 8 * 8 + 16, dtype=t)[:, 8:-8],
    "every other column": lambda w, t: normal(3, 2 * w, dtype=t)[:, ::2],
    "transposed": lambda w, t: normal(w, 3, dtype=t).T,
    "broadcast rows": lambda w, t: normal(1, w, dtype=t).expand(3, w),
    "three batch axes": lambda w, t: normal(2, 2, 2, w, dtype=t).permute(2, 1, 0, 3),
}


@pytest.mark.sweep(by=("backend", "check"), most=3)
@each_kernel
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, check, layout):
    check(backend, LAYOUTS[layout](wide(backend), torch.bfloat16))
    check(backend, LAYOUTS[layout](wide(backend), torch.float32), log=True)


@each_kernel
def test_any_axis(backend, check):
    x = normal(3, 37, 5) if DEVICE == "cuda" else normal(2, 7, 3)
    for dim in (0, 1, -3):
        check(backend, x, dim)
    check(backend, normal(wide(backend), 3, dtype=torch.float16), 0)


@pytest.mark.sweep(by=())
@pytest.mark.gpu
@pytest.mark.parametrize("check", [check_forward, check_backward])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [21, 500, 9001])  # the last takes two reads
def test_columns_in_packs_of_rows(check, dtype, width):
    for inner in (4, 6, 7, 300):
        check("cuda.columns", normal(3, width, inner, dtype=dtype), 1, scale=-0.5)
    check("cuda.columns", normal(3, width, 44, dtype=dtype)[..., 2:-2], 1, log=True)
    check("cuda.columns", normal(3, width, 40, dtype=dtype), 1, dtype=torch.float16)


def permuted(shape, order, dtype):
    """It begins one element past a 16-byte boundary, between two NaNs."""
    memory = normal(2 + math.prod(shape), dtype=dtype)
    memory[0] = memory[-1] = torch.nan
    stored = memory[1:-1].view([shape[axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(len(shape))])


@pytest.mark.sweep(by=("backend", "shape"), most=2)
@pytest.mark.gpu
@pytest.mark.parametrize("check", [check_forward, check_backward])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("backend", "shape"),
    [
        ("cuda.tile", (1001, 7, 1)),
        ("cuda.tile", (301, 10, 3)),
        ("cuda.tile", (5, 61, 77)),
        ("cuda.box", (9001, 150, 3)),  # several whole rows to a block
        ("cuda.box", (3, 2001, 301)),  # a cluster, where there are any
        ("cuda.box", (37, 60_001, 7)),  # a cooperative launch, in several rounds
        ("cuda.box", (1, 700_001, 40)),  # two reads, and two steps of merging
        ("cuda.box", (70, 300_000, 1)),
    ],
    ids=str,
)
def test_every_order_of_three_axes(backend, shape, check, dtype):
    for order in ((0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 1, 0)):
        check(backend, permuted(shape, order, dtype), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "cuda.box"])
def test_box_with_broadcast_gradients_and_four_axes(backend):
    check_backward(backend, normal(1, 1, 1).expand(3, 5000, 70), 1, log=True)
    check_backward(backend, normal(3, 1, 70).expand(3, 5000, 70), 1, log=True)
    check_backward(backend, normal(5000, 1).expand(3, 5000, 70), 1)
    for dim in (1, 3):
        check_forward(backend, permuted((40, 1300, 3, 50), (3, 2, 1, 0), torch.float16), dim)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_grid_blocks_that_stop_waiting_get_the_same_bits(dtype):
    x = normal(40, 1_000_003, dtype=dtype)
    _, problem = SOFTMAX.select((x,), (1, 1.0, dtype), "cuda.grid")
    expected = check_forward("cuda.grid", x)
    poison_next(x)
    assert torch.equal(run_launches(problem, grid.launches(problem, max_polls=0), x), expected)


@pytest.mark.sweep(by=("backend", "check"), most=3)
@each_kernel
@pytest.mark.parametrize("scale", [0.125, -1.7, 0.0, 1e-30, -1e25])
def test_scales(backend, check, scale):
    check(backend, normal(3, wide(backend)), scale=scale)
    check(backend, normal(3, 64, dtype=torch.bfloat16), scale=scale, log=True)


@each_kernel
def test_result_dtypes(backend, check):
    for source, target in list(itertools.permutations(DTYPES, 2))[:: few_or_all(3, 1)]:
        check(backend, normal(3, wide(backend), dtype=source), dtype=target)


@each_kernel
def test_scalars_and_empty_tensors(backend, check):
    for shape in [(), (0,), (0, 5), (5, 0), (2, 0, 3)]:
        check(backend, normal(*shape))


@each_kernel
def test_repeats_bit_for_bit(backend, check):
    def result():
        torch.manual_seed(0)
        return check(backend, normal(300 if DEVICE == "cuda" else 2, wide(backend)))

    assert torch.equal(result(), result())


@st.composite
def strided_tensors(draw):
    longest = draw(st.sampled_from([9, 300, 40_000 if DEVICE == "cuda" else 1000]))
    sizes = [draw(st.integers(1, longest)), *draw(st.lists(st.integers(1, 5), max_size=3))]
    steps = [draw(st.sampled_from([1, 1, 2])) for _ in sizes]
    starts = [draw(st.sampled_from([0, 0, 1, 4])) for _ in sizes]
    extents = [a + n * s for a, n, s in zip(starts, sizes, steps, strict=True)]
    base = normal(*reversed(extents), dtype=draw(st.sampled_from(DTYPES)))
    x = base[tuple(slice(a, None, s) for a, s in zip(starts[::-1], steps[::-1], strict=True))]
    order = draw(st.permutations(range(x.ndim)))
    return x.permute(order), order.index(x.ndim - 1)


@pytest.mark.parametrize("backend", [on_backend("cuda"), on_backend("triton")])
@pytest.mark.parametrize("check", [check_forward, check_backward])
@settings(max_examples=few_or_all(10, 25))
@given(tensor_and_dim=strided_tensors(), log=st.booleans())
def test_random_shapes_and_strides(backend, check, tensor_and_dim, log):
    check(backend, *tensor_and_dim, log=log)
