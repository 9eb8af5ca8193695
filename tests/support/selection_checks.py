"""What the selection tests share. Every comparison is exact, and row by row."""

import torch

from harness import DEVICE, current_gpu, each
from rafters.bench.suites.topk.scores import DISTRIBUTIONS, fill
from rafters.core import backends
from rafters.selection import topk, topk_indices

WARP_WIDTH = 512
RESIDENT_WIDTH = 2**15 * (current_gpu().largest_cluster if DEVICE == "cuda" else 1)
KERNELS = [name for name in backends("topk") if name != "torch"]
_WIDEST = {
    "cuda.network": WARP_WIDTH - 3,
    "cuda.warp": WARP_WIDTH - 3,
    "cuda.resident": RESIDENT_WIDTH,
}
ANY_WIDTH = [name for name in KERNELS if name not in _WIDEST]


each_kernel, each_backend = each(KERNELS), each([*KERNELS, "torch"])


def width_for(backend, width):
    """The width, cut down to what the backend takes."""
    return min(width, _WIDEST.get(backend, width))


def k_for(backend, k, dtype=torch.float32):
    """Likewise."""
    return min(k, 128 // dtype.itemsize) if backend == "cuda.network" else k


def bits(x):
    """Tells -0 from +0, but not one NaN from another."""
    return x.double().masked_fill(x.isnan(), torch.nan).view(torch.int64)


def any_bits(shape, dtype):
    """Every pattern is as likely: NaN of both signs, subnormal numbers, all exponents."""
    count = torch.Size(shape).numel() * dtype.itemsize
    return torch.randint(256, (count,), dtype=torch.uint8, device=DEVICE).view(dtype).view(shape)


def drawn_from(values, shape, dtype):
    values = torch.tensor(values, dtype=dtype, device=DEVICE)
    return values[torch.randint(len(values), shape, device=DEVICE)]


def hard_rows(width, dtype):
    """A row of each kind that has broken a top-k kernel, and of each one's mirror image."""
    rows = [fill(torch.empty(1, width, device=DEVICE), name).to(dtype) for name in DISTRIBUTIONS]
    inf, nan, tiny = torch.inf, torch.nan, torch.finfo(dtype).tiny / 4
    for values in (
        [0.0, -0.0],
        [nan],
        [nan, inf],
        [nan, -nan, inf, -inf],
        [tiny, -tiny, 0.0, -0.0],
    ):
        rows.append(drawn_from(values, (1, width), dtype))
    rows += [drawn_from([nan] * 99 + [inf], (1, width), dtype), any_bits((1, width), dtype)]
    rows += [rows[0].round(), rows[0].sort().values, rows[0] * 1e4 ** rows[1]]
    limits = torch.finfo(dtype)
    rows += [rows[0] * (limits.max / 4), rows[0] * limits.tiny, rows[5].clamp(min=-1e4)]
    rows = torch.cat(rows)
    return torch.cat([rows, -rows])


def poison_next(shape, dtype):
    """Leaves an impossible index where the caching allocator will put the next such tensor."""
    torch.full(shape, -7, dtype=dtype, device=DEVICE)


def assert_same_rows(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    wrong = (result != expected).nonzero()
    assert not len(wrong), f"{len(wrong)} wrong of {result.numel()}, first at {wrong[0].tolist()}"


def check_topk(x, k, backend, **options):
    k = k_for(backend, k, x.dtype)
    expected = topk(x, k, backend="torch", **options)
    poison_next(expected.indices.shape, torch.int64)
    values, indices = topk(x, k, backend=backend, **options)
    assert_same_rows(indices, expected.indices)
    assert_same_rows(bits(values), bits(expected.values))
    assert values.is_contiguous()
    assert indices.is_contiguous()


def check_indices(scores, k, backend, **options):
    """With and without sorting. Either way, -1 fills just the last slots."""
    k = k_for(backend, k, scores.dtype)
    expected = topk_indices(scores, k, sort_indices=True, backend="torch", **options)
    poison_next(expected.shape, torch.int32)
    found = topk_indices(scores, k, backend=backend, **options)
    assert_same_rows(found == -1, expected == -1)
    assert_same_rows(found.sort().values, expected.sort().values)
    found.fill_(-7)
    del found
    assert_same_rows(
        topk_indices(scores, k, sort_indices=True, backend=backend, **options), expected
    )
