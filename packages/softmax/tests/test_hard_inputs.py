"""Inputs on which other softmax kernels have failed."""

import math

import pytest
import torch

from harness import DEVICE, DTYPES, assert_accurate, on_backend
from rafters.softmax import log_softmax, softmax
from softmax_checks import FORWARD, check_forward, oracle, served

pytestmark = pytest.mark.usefixtures("poisoned")
each_backend = pytest.mark.parametrize("backend", FORWARD)

INF, NAN, FLT_MAX = math.inf, math.nan, torch.finfo(torch.float32).max


def spread(values, width, dtype=torch.float32, padding=-INF):
    """A row with the first value at its start, the rest at its end, and padding between."""
    row = [values[0], *[padding] * (width - len(values)), *values[1:]]
    return torch.tensor([row], dtype=dtype, device=DEVICE)


@each_backend
@pytest.mark.parametrize(
    ("values", "scale", "expected"),
    [
        ([-INF, 0.0], 1.0, [0.0, 1.0]),  # whole slices hold only -inf
        ([-1e5, -1e5], 1.0, [0.5, 0.5]),  # below any finite starting maximum
        ([-FLT_MAX, -FLT_MAX], 1.0, [0.5, 0.5]),
        ([0.9, 0.3], 1e14, [1.0, 0.0]),  # scaling first would lose the difference
        ([3e38, 0.0], 1.0, [1.0, 0.0]),
        ([3e38, -3e38], 1e300, [1.0, 0.0]),  # the product overflows even float64
        ([3e38, 0.0], -10.0, [0.0, 1.0]),
    ],
)
def test_exact_results(backend, values, scale, expected):
    for width in served(backend, [2, 255, 4099, 65_537]):
        x = spread(values, width, padding=-math.copysign(INF, scale))
        y = softmax(x, scale=scale, backend=backend)
        torch.testing.assert_close(y, spread(expected, width, padding=0.0), rtol=2e-7, atol=0)


@each_backend
def test_a_difference_that_overflows_before_it_is_scaled(backend):
    for log in (False, True):
        check_forward(backend, spread([3e38, -3e38], 100), scale=1e-38, log=log)
    check_forward(backend, spread([3e38, -3e38], 100), scale=0.25, log=True)


@pytest.mark.sweep(most=2)
@each_backend
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("log", [False, True])
def test_nan_and_infinity_stay_in_their_rows(backend, dtype, log):
    for width in served(backend, [7, 197, 4099]):
        x = torch.randn(7, width, device=DEVICE).to(dtype)
        x[0, -1], x[1, 0], x[2], x[3, 1::2], x[5] = NAN, INF, -INF, -INF, NAN
        y = check_forward(backend, x, log=log)
        assert y.isnan().all(-1).tolist() == [True, True, True, False, False, True, False]


@each_backend
def test_zero_times_infinity_is_nan(backend):
    x = torch.tensor([[1.0, -INF], [1.0, 2.0]], device=DEVICE)
    y = check_forward(backend, x, scale=0.0)
    assert y[0].isnan().all()
    assert y[1].tolist() == [0.5, 0.5]


@each_backend
def test_vocabulary_widths(backend):
    for width in served(backend, [255, 50_257, 151_936]):
        check_forward(backend, torch.randn(2, width, device=DEVICE).bfloat16())


@each_backend
def test_result_dtype_does_not_narrow_the_input(backend):
    x = torch.tensor([70_000.0, 70_001.0], device=DEVICE)
    y = softmax(x, dtype=torch.float16, backend=backend)
    assert y.tolist() == pytest.approx([1 / (1 + math.e), 1 / (1 + 1 / math.e)], rel=1e-3)


@pytest.mark.sweep(most=1)
@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("backend", [on_backend("cuda"), on_backend("triton")])
@pytest.mark.parametrize(("shape", "dim"), [((2**31 + 5,), 0), ((1025, 2**21), 0)])
def test_columns_more_than_2_to_the_31_apart(backend, shape, dim):
    x = torch.full(shape, -INF, dtype=torch.bfloat16, device="cuda")
    x[0] = x[-1] = 1
    y = softmax(x.requires_grad_(), dim, backend=backend)
    assert (y[0] == 0.5).all()
    assert (y[-1] == 0.5).all()
    assert y[1:-1].max() == 0
    grad = torch.zeros_like(y)
    grad[-1] = 1
    (dx,) = torch.autograd.grad(y, x, grad)
    assert (dx[0] == -0.25).all()
    assert (dx[-1] == 0.25).all()


@pytest.mark.sweep(most=1)
@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(
    ("backend", "shape"),
    [
        ("auto", (1, 2**28)),
        ("auto", (8, 2**20)),
        ("cuda.grid", (8, 2**20)),
        ("cuda.grid", (3, 2**22)),  # one team fills the GPU
        ("cuda.box", (3, 2**22)),
        ("cuda.online", (8, 2**20)),
        ("triton", (8, 2**20)),
    ],
)
def test_four_streams_at_once(backend, shape):
    inputs = [torch.randn(shape, device="cuda") for _ in range(4)]
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    results = {}
    for _ in range(10):
        for stream, x in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                results[x] = log_softmax(x, backend=backend)
    torch.cuda.synchronize()
    for x, y in results.items():
        assert_accurate(y, oracle(x, log=True), torch.log_softmax(x, -1))
