"""Every kernel, on every kind of shape and layout."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import (
    DEVICE,
    H100,
    assert_same_bits,
    each,
    each_family,
    few_or_all,
    normal,
    peak_of,
    run_launches,
)
from matmul_checks import (
    KERNELS,
    MODES,
    assert_near,
    check,
    each_kernel_and_mode,
    operands,
)
from rafters.bench.accuracy import relative_error
from rafters.core.tuning import tuning
from rafters.linalg import matmul
from rafters.linalg.matmul.cuda import double, split_tiling, tiling, wgmma
from rafters.linalg.matmul.problem import describe

ON_GPU = DEVICE == "cuda"
each_mode = pytest.mark.parametrize("mode", MODES)


@each_kernel_and_mode
def test_sizes(backend, mode):
    shapes = [(1, 1, 256), (67, 35, 259), (8, 72, 1064)]
    if ON_GPU:
        shapes += [(1, 4000, 520), (777, 1, 300), (1500, 2568, 520), (300, 203, 9001)]
    for shape in shapes:
        check(*operands(*shape, mode), backend, mode)


@pytest.mark.sweep
@each_family
@each_mode
@pytest.mark.parametrize("k", [1, 7, 255])
def test_short_sums(backend, mode, k):
    check(*operands(40, 24, k, mode), backend, mode)


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "misaligned": lambda x: torch.nn.functional.pad(x, (1, 7))[..., 1:-7],
    "padded": lambda x: torch.nn.functional.pad(x, (8, 8), value=torch.nan)[..., 8:-8],
    "stepped": lambda x: torch.stack([x, x * torch.nan], -1)[..., 0],
    "one row": lambda x: x[..., :1, :].expand_as(x),
    "one column": lambda x: x[..., :1].expand_as(x),
    "overlapping": lambda x: x.as_strided(x.shape, (8, 1)),
}


@pytest.mark.sweep
@each_kernel_and_mode
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, mode, layout):
    a, b = operands(*((200, 136, 296) if ON_GPU else (32, 16, 264)), mode)
    check(LAYOUTS[layout](a), LAYOUTS[layout](b), backend, mode)
    if layout == "transposed":
        check(LAYOUTS[layout](a), b, backend, mode)
        check(a, LAYOUTS[layout](b), backend, mode)


@pytest.mark.sweep
@each_kernel_and_mode
@pytest.mark.parametrize("layout", ["transposed", "misaligned", "padded", "stepped"])
def test_out_takes_any_strides_and_nothing_around_it(backend, mode, layout):
    (a, b), precision = (
        operands(*((150, 72, 264) if ON_GPU else (10, 32, 264)), mode),
        MODES[mode][1],
    )
    a = torch.stack([a, -a])
    out = LAYOUTS[layout](a.new_full((*a.shape[:2], b.shape[1]), torch.nan))
    memory = a.new_empty(0).set_(out.untyped_storage()).fill_(torch.nan)
    assert matmul(a, b, precision=precision, out=out, backend=backend) is out
    assert_near(out, a, b, precision, is_ours=backend != "torch")
    assert memory.isfinite().sum() == out.numel()


@pytest.mark.sweep(most=1)
@each_kernel_and_mode
def test_batches_and_vectors(backend, mode):
    for a_shape, b_shape in [
        ((3, 33, 264), (3, 264, 8)),
        ((2, 1, 9, 264), (3, 264, 32)),
        ((2, 3, 7, 264), (264, 8)),
        ((5, 264), (2, 264, 35)),
        ((264,), (2, 264, 32)),
        ((2, 17, 264), (264,)),
        ((264,), (264,)),
    ]:
        a, b = (normal(*shape, dtype=MODES[mode][0]) for shape in (a_shape, b_shape))
        result = check(a, b, backend, mode)
        out = torch.full_like(result, torch.nan)
        matmul(a, b, precision=MODES[mode][1], out=out, backend=backend)
        assert_same_bits(out, result)


@pytest.mark.sweep(most=1)
@each_kernel_and_mode
def test_heads_are_read_in_place(backend, mode):
    q, k = normal(2, 36, 2, 3, 256, dtype=MODES[mode][0]).permute(2, 0, 3, 1, 4)
    check(q, k.mT, backend, mode)


@st.composite
def views(draw, shape):
    """A tensor of this shape, whose axes lie in any order, with gaps or broadcast."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 0, 2])) for _ in shape]
    x = normal(*(max(shape[i] * steps[i], 1) for i in order))
    x = x.permute([order.index(i) for i in range(len(shape))])
    return x[tuple(slice(None, None, max(step, 1)) for step in steps)].expand(shape)


@st.composite
def products(draw):
    batch = draw(st.lists(st.integers(1, 3), max_size=3))
    rows, columns, k = (draw(st.sampled_from([1, 2, 4])) for _ in range(3))

    def operand(*plane):
        own = [draw(st.sampled_from([1, size])) for size in batch]
        own = own[draw(st.integers(0, len(own))) :]
        return draw(views([k] if draw(st.integers(0, 5)) == 0 else [*own, *plane]))

    return operand(rows, k), operand(k, columns)


@settings(max_examples=few_or_all(100, 300))
@given(products())
def test_any_strides_are_described(pair):
    """What a kernel sees, as views, gives the product."""
    a, b = pair
    out = torch.full_like(a @ b, torch.nan, memory_format=torch.contiguous_format)
    problem = describe(a, b, out, "fp32")
    seen_a, seen_b, seen_out = (
        tensor.as_strided((*problem.out.shape[:-2], *x.shape[-2:]), x.strides)
        for tensor, x in ((a, problem.a), (b, problem.b), (out, problem.out))
    )
    seen_out.copy_(seen_a @ seen_b.mT)
    torch.testing.assert_close(out, a @ b)


@each(["auto", *KERNELS, "torch"])
@pytest.mark.parametrize("mode", ["float32", "tf32"])
def test_empty_tensors(backend, mode):
    for a_shape, b_shape in [((0, 4), (4, 3)), ((2, 0), (0, 3)), ((0, 2, 4), (4, 3)), ((0,), (0,))]:
        a, b = normal(*a_shape), normal(*b_shape)
        out = torch.full_like(check(a, b, backend, mode), torch.nan)
        assert not matmul(a, b, out=out, backend=backend).any()


@pytest.mark.sweep
@each(["cuda.wgmma"])
@pytest.mark.parametrize("mode", ["tf32", "bfloat16"])
@pytest.mark.parametrize("shape", [(1790, 2600, 520), (2100, 1001, 1100)], ids=str)
def test_every_tile(backend, mode, shape, monkeypatch):
    """Ragged, and with more tiles than blocks."""
    (a, b), precision = operands(*shape, mode), MODES[mode][1]
    problem = describe(a, b, None, precision)
    for tile in tiling.tiles_for(problem):
        monkeypatch.setattr(tiling, "tile_for", lambda _, tile=tile: tile)
        assert_near(run_launches(problem, wgmma.launches(problem), a, b), a, b, precision)


@each(["cuda.wgmma"])
@pytest.mark.parametrize("tile", split_tiling.TILES, ids=str)
def test_every_float32_tile(backend, tile, monkeypatch):
    """Aligned and not, with more tiles than blocks, and with some promoted after every k-step."""
    for shape, cluster, splits in [
        ((1790, 2600, 520), tile[0] // 64, 1),
        ((700, 1001, 1700), 1, 3),
        ((2100, 1001, 200), 1, 1),
    ]:
        schedule = split_tiling.Schedule(*tile, cluster, splits)
        monkeypatch.setattr(split_tiling, "schedule_for", lambda _, schedule=schedule: schedule)
        a, b = operands(*shape)
        a[::300, 5] = 15
        problem = describe(a, b, None, "fp32")
        assert_near(run_launches(problem, wgmma.launches(problem), a, b), a, b)


@each(["cuda.wgmma"])
@pytest.mark.parametrize("data", ["normal", "scaled", "wide log-normal"])
@pytest.mark.parametrize("shape", [(768, 768, 8192), (300, 203, 20_001)], ids=str)
def test_a_long_sum_in_splits(backend, data, shape):
    a, b = operands(*shape, data=data)
    a, b[-1, 3] = a.T.contiguous().T, torch.inf
    assert split_tiling.schedule_for(describe(a, b, None, "fp32")).splits > 1
    assert relative_error(check(a, b, backend), a.double() @ b.double()) < 3e-7


@pytest.mark.sweep
@each(["cuda.double"])
@pytest.mark.parametrize("layout", ["padded", "transposed", "misaligned", "stepped"])
@pytest.mark.parametrize(
    "panel",
    [None, *(double.Panel(*row) for row in tuning(H100, "matmul").fp64_panels)],
    ids=lambda panel: str(panel and panel[:2]),
)
def test_every_panel(backend, layout, panel, monkeypatch):
    monkeypatch.setattr(double, "panel_for", lambda _: panel)
    for rows, columns, k in [(300, 200, 264), (129, 67, 33), (3, 5, 16), (260, 136, 2)]:
        a, b = normal(2, 1, rows, k), normal(3, k, columns)
        a, b, out = (LAYOUTS[layout](x) for x in (a, b, (a @ b) * torch.nan))
        problem = describe(a, b, out, "fp32")
        run_launches(problem, double.launches(problem), a, b, out)
        assert_near(out, a, b)


@each(["cuda.wgmma", "triton.mma", "cuda.tiled"])
@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["tf32", "float16", "bfloat16"])
def test_a_very_long_sum_does_not_sag(backend, mode):
    a, b = operands(20, 24, 2**20 + 8, mode, "uniform")
    check(a / 16, b, backend, mode)


@pytest.mark.exhaustive
@each_kernel_and_mode
@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_elements(backend, mode):
    dtype, precision = MODES[mode]
    a, b = torch.empty(2**22 + 72, 512, dtype=dtype, device=DEVICE).normal_(), normal(512, 512)
    result = matmul(a, b := b.to(dtype), precision=precision, backend=backend)
    for rows in (slice(200), slice(-200, None)):
        assert_near(result[rows], a[rows], b, precision, is_ours=backend != "torch")


@each_kernel_and_mode
@pytest.mark.gpu
def test_results_repeat(backend, mode):
    a, b = operands(1500, 1400, 1100, mode)
    first, *others = (matmul(a, b, precision=MODES[mode][1], backend=backend) for _ in range(8))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.sweep
@each_kernel_and_mode
@pytest.mark.gpu
@pytest.mark.parametrize("b_shape", [(1001, 520), (3, 1001, 520)])
def test_scratch_is_at_most_the_operands(backend, mode, b_shape):
    """A broadcast operand is not copied for each matrix."""
    if backend == "torch":
        pytest.skip("its memory is PyTorch's")
    allowance = (32 << 20) * (backend in ("cuda.bf16x6", "cuda.fp16x3"))  # for splits of K
    a, b = (normal(*shape, dtype=MODES[mode][0]) for shape in ((4, 1, 900, 1001), b_shape))
    result, peak = peak_of(lambda: matmul(a, b, precision=MODES[mode][1], backend=backend))
    assert peak - result.nbytes <= 1.03 * max(a.nbytes + b.nbytes, allowance)
