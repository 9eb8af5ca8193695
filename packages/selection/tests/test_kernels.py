"""Every kernel equals the definition, over shapes, layouts, windows and hard scores."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import DEVICE, DTYPES, each, few_or_all, peak_of
from rafters.selection import topk, topk_indices
from selection_checks import (
    ANY_WIDTH,
    any_bits,
    assert_same_rows,
    check_indices,
    check_topk,
    drawn_from,
    each_backend,
    each_kernel,
    hard_rows,
    width_for,
)

ON_GPU = DEVICE == "cuda"
LONG = 70_001 if ON_GPU else 601  # the interpreter needs only a few tiles


@pytest.mark.sweep(most=3 if ON_GPU else 1)
@each_kernel
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("largest", [True, False])
def test_topk_of_hard_rows(backend, dtype, largest):
    x = hard_rows(width_for(backend, LONG), dtype)
    for k in (1, 50, 300, 2048) if ON_GPU else (50,):
        check_topk(x, min(k, x.shape[1]), backend, largest=largest)


@pytest.mark.sweep(most=3 if ON_GPU else 1)
@each_kernel
@pytest.mark.parametrize("dtype", DTYPES)
def test_indices_of_hard_rows(backend, dtype):
    x = hard_rows(width_for(backend, LONG), dtype)
    for k in (1, 200, 1024, 2048, 4096) if ON_GPU else (200,):
        check_indices(x, k, backend)


SHAPES = [
    (1, 1),  # nothing to choose
    (31, 31),  # less than a warp, all of it
    (33, 32),
    (100, 33),  # more winners than lanes
    (192, 6),
    (256, 8),
    (384, 129),  # one more than is ranked in one bin
    (512, 511),
    (1024, 8),  # the longest row without a sample
    (1040, 8),
    (3000, 2048),  # too few losers for a sample
    (4500, 2048),  # a sample says that nearly all pass
    (8192, 64),
    (20_000, 3000),
    (151_936, 50),
    (131_072, 8192),
    (2**19, 100),  # all the registers of the largest cluster
    (2**21 + 5, 2048),  # the sample is so thin that too many pass
]


@each_kernel
@pytest.mark.parametrize(("width", "k"), few_or_all(SHAPES if ON_GPU else SHAPES[:8:2], SHAPES))
@pytest.mark.sized_for_hopper
def test_shapes(backend, width, k):
    if width != width_for(backend, width) or (width > 1040 and not ON_GPU):
        pytest.skip("too wide for this kernel, or for the interpreter")
    x = hard_rows(width, torch.float32)[:: 1 if ON_GPU else 14]
    check_topk(x, k, backend)
    check_topk(x, k, backend, sorted=False)
    check_indices(x, k, backend)


@pytest.mark.sweep(most=4)
@pytest.mark.gpu
@each(["cuda.resident", "cuda.cluster", "cuda.stream", "cuda.radix"])
@pytest.mark.parametrize("rows", [1, 5, 12, 30, 64, 130, 260, 700])  # each takes its own tile
def test_row_counts(backend, rows):
    x = hard_rows(width_for(backend, 131_072), torch.float32)
    for part in x.repeat(rows // len(x) + 1, 1).split(rows)[: len(x)]:
        check_indices(part, 2048, backend)
        check_topk(part, 50, backend)


@pytest.mark.sweep(by=())
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("width", [700, 1024, 2047, 4099, 6000, 8192, 12_345, 32_768])
@pytest.mark.sized_for_hopper
def test_many_rows_of_middle_width(dtype, width):
    x = torch.cat([hard_rows(width, dtype) for _ in range(14)])
    for backend in ("cuda.resident", "cuda.stream", "cuda.radix"):
        check_indices(x, width // 4, backend)
        check_topk(x, 30, backend, largest=dtype == torch.float32)


@pytest.mark.sweep(most=1)
@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_windows(backend, dtype):
    """Each start and end meets each alignment. What lies outside would win."""
    width, count = width_for(backend, LONG), 400 if ON_GPU else 12
    starts = torch.randint(-20, width // 2, (count,), dtype=torch.int32, device=DEVICE)
    ends = starts + (width * torch.rand(count, device=DEVICE) ** 4).long() - 3
    columns = torch.arange(width, device=DEVICE)
    outside = (columns < starts[:, None]) | (columns >= ends[:, None])
    scores = torch.randn(count, width, device=DEVICE).to(dtype).masked_fill(outside, torch.nan)
    scores[((columns - starts[:, None] < 9) | (ends[:, None] - columns < 9)) & ~outside] += 3
    for k in (20, 700):
        check_indices(scores, k, backend, starts=starts, ends=ends)
    check_indices(scores, 20, backend, starts=starts.long())
    check_indices(scores, 20, backend, ends=ends[3].int())


@each_backend
def test_extreme_bounds_are_clamped(backend):
    scores = torch.zeros(4, 40, device=DEVICE)
    starts = torch.tensor([-(2**63), 2**32, 2**63 - 1, -(2**32) + 5], device=DEVICE)
    ends = torch.tensor([2**63 - 1, 2**32 + 9, -(2**63), 2**32 + 1], device=DEVICE)
    found = topk_indices(scores, 2, starts=starts, ends=ends, sort_indices=True, backend=backend)
    assert found.tolist() == [[0, 1], [-1, -1], [-1, -1], [0, 1]]


@pytest.mark.sweep(most=1)
@each_kernel
@pytest.mark.parametrize("page_size", [1, 48])
def test_pages(backend, page_size):
    width = width_for(backend, 3000)
    scores = torch.randn(2, 3, width, device=DEVICE)
    ends = torch.tensor([width, 40, 200], device=DEVICE)
    table = torch.randperm(4 * width, dtype=torch.int32, device=DEVICE).view(2, 1, -1)
    for pages in (table, table[0, 0, ::2]):
        check_indices(scores, 64, backend, ends=ends, page_table=pages, page_size=page_size)


@each_backend
def test_relative_columns_and_a_table_for_each_sequence(backend):
    scores = torch.arange(300.0, device=DEVICE).repeat(4, 1)
    table = torch.tensor([[9, 7, 5], [2, 1, 0]], dtype=torch.int32, device=DEVICE)
    starts, ends = torch.tensor([[100, 0, 3, 3], [166, 300, 4, 9]], device=DEVICE)
    options = {"starts": starts, "ends": ends, "sort_indices": True, "backend": backend}
    found = topk_indices(scores, 2, relative=True, **options)
    assert found.tolist() == [[64, 65], [298, 299], [0, -1], [4, 5]]
    # The table covers 192 columns, and has no row 2.
    rows = torch.tensor([0, 1, 1, 2], device=DEVICE)
    options |= {"page_table": table, "page_size": 64, "table_rows": rows}
    found = topk_indices(scores, 2, relative=True, **options)
    assert found.tolist() == [[448, 449], [62, 63], [128, -1], [-1, -1]]
    found = topk_indices(scores, 2, **options)
    assert found.tolist() == [[356, 357], [62, 63], [131, -1], [-1, -1]]


@pytest.mark.sweep(most=1)
@each_kernel
@pytest.mark.parametrize("relative", [False, True])
def test_short_tables_in_any_layout(backend, relative):
    width, count = width_for(backend, LONG), 60 if ON_GPU else 4
    scores = torch.randn(count, width, device=DEVICE)
    starts, ends = torch.randint(width, (2, count), device=DEVICE)
    tables = torch.randperm(5 * (width // 32), dtype=torch.int32, device=DEVICE).view(-1, 5).T
    rows = torch.randint(-1, 6, (count,), dtype=torch.int32, device=DEVICE)
    options = {"starts": starts // 4, "ends": ends, "page_size": 16, "relative": relative}
    check_indices(scores, 64, backend, page_table=tables, table_rows=rows, **options)
    check_indices(scores, 64, backend, page_table=tables[2], **options)


@pytest.mark.sweep(by=(), most=2)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("largest", [True, False])
def test_integers(dtype, largest):
    width, limits = 20_001 if ON_GPU else 300, torch.iinfo(dtype)
    extremes = drawn_from([limits.min, limits.min + 1, limits.max - 1, limits.max], (width,), dtype)
    x = torch.stack([any_bits((width,), dtype), extremes, extremes * 0 + limits.min])
    expected = [sorted(range(width), key=row.__getitem__, reverse=largest) for row in x.tolist()]
    for backend in ("auto", "triton", "torch"):
        values, indices = topk(x, 90, largest=largest, backend=backend)
        assert indices.tolist() == [row[:90] for row in expected]
        assert_same_rows(values, x.gather(1, indices))


@pytest.mark.sweep(most=2 if ON_GPU else 1)
@each_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("groups", [2, 3, 4, 17])
def test_interleaved_rows(backend, dtype, groups):
    """Rows that share a block differ in their scores and windows, so they fill up apart."""
    width = width_for(backend, LONG if ON_GPU else 300)
    rows = hard_rows(width, dtype)
    rows = rows.repeat(8, 1) if ON_GPU else rows[::2]  # few rows would each get a block
    x = rows[: len(rows) // groups * groups].view(-1, groups, width).mT.contiguous()
    starts, ends = torch.randint(width, (2, len(x), groups), device=DEVICE)
    for k in (40, 2048) if ON_GPU else (40,):
        check_topk(x, min(k, width), backend, dim=1)
        check_indices(x, k, backend, dim=1, starts=starts // 2, ends=ends)


@each_kernel
@settings(max_examples=few_or_all(6, 25 if ON_GPU else 10))
@given(data=st.data())
def test_any_layout(backend, data):
    shape = data.draw(st.lists(st.integers(1, 3), max_size=2))
    dim = data.draw(st.integers(0, len(shape)))
    shape.insert(dim, data.draw(st.integers(1, width_for(backend, 6000 if ON_GPU else 300))))
    order = data.draw(st.permutations(range(len(shape))))
    steps = [data.draw(st.sampled_from([1, 1, 2])) for _ in shape]
    stored = torch.randn([3 + shape[axis] * steps[axis] for axis in order], device=DEVICE).half()
    x = stored.permute([order.index(axis) for axis in range(len(shape))])
    x = x[tuple(slice(3, None, step) for step in steps)]
    k, before = data.draw(st.integers(1, min(shape[dim], 300))), stored.clone()
    check_topk(x, k, backend, dim=dim)
    check_indices(x, k, backend, dim=dim)
    assert torch.equal(stored, before)


@each_backend
def test_broadcast_scores_and_scalars(backend):
    x = torch.randn(5, 1, device=DEVICE)
    assert topk(x.expand(5, 300), 3, backend=backend).indices.tolist() == [[0, 1, 2]] * 5
    check_indices(x.T.expand(4, 5), 2, backend)
    values, indices = topk(x[0, 0], 1, backend=backend)
    assert (values.tolist(), indices.tolist()) == (x[0, 0].item(), 0)
    assert topk_indices(x[0, 0], 2, backend=backend).tolist() == [0, -1]


@each_backend
def test_empty(backend):
    for shape, k in [((0, 9), 3), ((4, 9), 0), ((4, 0), 0)]:
        x = torch.empty(shape, device=DEVICE)
        assert [y.shape for y in topk(x, k, backend=backend)] == [(shape[0], k)] * 2
        assert topk_indices(x, k, backend=backend).shape == (shape[0], k)
    table = torch.empty(0, dtype=torch.int32, device=DEVICE)
    assert topk_indices(x, 2, page_table=table, backend=backend).tolist() == [[-1, -1]] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("k", [12_000, 20_000, 60_000])
def test_any_k(k):
    x = hard_rows(60_000, torch.float32)
    check_topk(x, k, "auto")
    check_indices(x, k, "auto")
    check_topk(x[:3], k, "triton")


@pytest.mark.gpu
@each(["cuda.cluster", "cuda.stream", "cuda.radix", "triton.radix"])
@pytest.mark.parametrize("groups", [1, 4])
def test_a_sample_that_misleads(backend, groups):
    """A few runs of 64 hold all high scores. In some rows the sample hits many and cuts too high;
    in others it hits none, and the rising floor fills the candidates again and again."""
    width = 32_768
    x = torch.linspace(0, 1, width, device=DEVICE).repeat(3000, 1).view(3000, -1, 64)
    x += (torch.rand(3000, width // 64, 1, device=DEVICE) < 0.02) * (1 + torch.rand_like(x))
    x = x.view(-1, groups, width).mT.contiguous()
    for k in (700, 2048):
        check_indices(x, k, backend, dim=1)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [20, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.sized_for_hopper
def test_a_sample_that_meets_only_ties(rows, dtype):
    """The last winner is in a short stretch, better or worse than the rest, that samples miss."""
    width, stretch = 8192, 120
    columns = torch.arange(width, device=DEVICE)
    first = torch.randint(width - stretch, (rows, 1), device=DEVICE)
    inside = (columns >= first) & (columns < first + stretch)
    x = ((1 + torch.rand(rows, width, device=DEVICE)) * inside).to(dtype)
    for backend in ("cuda.resident", "cuda.stream", "cuda.radix"):
        check_indices(x, stretch // 2, backend)
        check_indices(-x, width - stretch // 2, backend)


@pytest.mark.exhaustive
@pytest.mark.gpu
@pytest.mark.large
@each_kernel
def test_more_than_2_to_the_32_scores(backend):
    width = 512 if width_for(backend, 512) < 512 else width_for(backend, 2**17)
    x = torch.zeros(2**32 // width + 2, width, dtype=torch.float16, device=DEVICE)
    x[-2:].normal_()
    for view, dim in ((x, 1), (x.view(width, -1)[:, -2:], 0)):
        found = topk_indices(view, 8, dim=dim, sort_indices=True, backend=backend)
        last = view.movedim(dim, 1)[-2:]
        assert_same_rows(found[-2:], topk_indices(last, 8, backend="torch"))
        assert (found[:-2] == torch.arange(8, device=DEVICE)).all()


@pytest.mark.exhaustive
@pytest.mark.gpu
@pytest.mark.large
@each(ANY_WIDTH)
def test_the_widest_row(backend):
    """Only Triton counts columns past 2^31."""
    width = 2**31 + (9 if backend == "triton.radix" else -1)
    x = torch.zeros(width, dtype=torch.bfloat16, device=DEVICE)
    x[-1], x[2**30] = 2, 1
    assert topk(x, 4, backend=backend).indices.tolist() == [width - 1, 2**30, 0, 1]


@pytest.mark.gpu
@each_kernel
def test_only_radix_kernels_take_scratch_memory(backend):
    scores = torch.randn(64, width_for(backend, 2**16), 4, device=DEVICE)
    ends = torch.full((64, 1), 400, device=DEVICE)
    topk_indices(scores, 32, dim=1, ends=ends, backend=backend)
    found, peak = peak_of(lambda: topk_indices(scores, 32, dim=1, ends=ends, backend=backend))
    assert found.nbytes <= peak <= found.nbytes + scores.nbytes * backend.endswith("radix")
