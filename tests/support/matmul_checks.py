"""What the tests of `matmul` share. The oracle is PyTorch's product in float64."""

import contextlib

import pytest
import torch

from harness import DEVICE, assert_same_bits, normal, on_backend, poison_next
from rafters.bench.accuracy import matmul_tolerance, relative_error
from rafters.linalg import matmul

MODES = {
    "float32": (torch.float32, "fp32"),
    "tf32": (torch.float32, "tf32"),
    "float16": (torch.float16, "fp32"),
    "bfloat16": (torch.bfloat16, "fp32"),
}
SPLITTING = ("cuda.wgmma", "triton.mma")
KERNELS = (*SPLITTING, "cuda.fp16x3", "cuda.bf16x6", "cuda.double", "cuda.tiled", "triton.double")
LEAST_SPLIT_DEPTH = 256
OUTLIER_GROUPS = 32
"""A result with fewer rows and columns is all outliers, and shows nothing of the split product."""

each_kernel_and_mode = pytest.mark.parametrize(
    ("backend", "mode"),
    [
        *(on_backend(name, mode) for name in (*SPLITTING, "torch") for mode in MODES),
        *(on_backend(name, "float32") for name in KERNELS[2:]),
        on_backend("cuda.tiled", "bfloat16"),
    ],
)


def _scaled(a, b):
    """A few elements outweigh all others."""
    return a * (normal(len(a), 1) * 8).exp(), b * (normal(1, b.shape[1]) * 8).exp()


def _scaled_in_turns(a, b):
    """Lines take turns at seven scales, from 1e-12 to 1e12."""
    of_a, of_b = (1e4 ** (torch.arange(n, device=DEVICE) % 7 - 3) for n in (len(a), b.shape[1]))
    return a * of_a[:, None], b * of_b


def _cancelling(a, b):
    """The second half of each sum undoes all but a thousandth of the first."""
    half = len(b) // 2
    a[:, half : 2 * half], b[half : 2 * half] = a[:, :half], b[:half] * -0.999
    return a, b


DATA = {
    "normal": lambda a, b: (a, b),
    "uniform": lambda a, b: (a.uniform_(), b.uniform_()),
    "log-normal": lambda a, b: (a.exp(), b.exp()),
    "wide log-normal": lambda a, b: ((2.5 * a).exp(), (2.5 * b).exp()),
    "scaled": _scaled,
    "scaled in turns": _scaled_in_turns,
    "cancelling": _cancelling,
}


def operands(rows, columns, k, mode="float32", data="normal"):
    a, b = DATA[data](normal(rows, k), normal(k, columns))
    return a.to(MODES[mode][0]), b.to(MODES[mode][0])


def padded(a, b):
    """Lists of rows as float32 operands that every kernel takes. Zeros fill the depth."""
    a, b = (torch.as_tensor(x, dtype=torch.float32, device=DEVICE) for x in (a, b))
    more = max(LEAST_SPLIT_DEPTH - len(b), 0)
    return torch.nn.functional.pad(a, (0, more)), torch.nn.functional.pad(b, (0, 0, 0, more))


def assert_near(result, a, b, precision="fp32", *, is_ours=True):
    """Each element is within its bound. NaN and infinities are where the oracle has them."""
    exact, sizes = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    assert (result.shape, result.dtype) == (exact.shape, a.dtype)
    assert relative_error(result, exact) < torch.inf, "a NaN or an infinity is out of place"
    info, k = torch.finfo(a.dtype), a.shape[-1]
    if a.dtype != torch.float32:
        rounding = info.eps / (2 if a.is_cuda else 1)  # Triton's interpreter cuts to bfloat16
        bound = exact.abs() * rounding + sizes * (2**-15 if is_ours else info.eps)
    elif precision == "tf32":
        bound = sizes * 2**-10 * 1.05
    else:
        bound = sizes * 2**-24 * (max(8, k**0.5 / 4) if is_ours else k + 1)
    bound = bound + info.tiny * info.eps
    shares = torch.where(result.isfinite(), (result - exact).abs() / bound, 0)
    assert (shares <= 1).all(), f"an error is {shares.max():.3g} times its bound"


def check(a, b, backend, mode="float32"):
    precision, before = MODES[mode][1], (a.clone(), b.clone())
    poison_next(torch.empty_like(a.to("meta") @ b.to("meta"), device=a.device))
    result = matmul(a, b, precision=precision, backend=backend)
    assert result.is_contiguous()
    assert_same_bits(a, before[0])
    assert_same_bits(b, before[1])
    assert_near(result, a, b, precision, is_ours=backend not in ("auto", "torch"))
    return result


def check_against_cublas(a, b, backend):
    exact = a.double() @ b.double()
    bound = matmul_tolerance(relative_error(a @ b, exact), a.dtype, "fp32")
    error = relative_error(check(a, b, backend), exact)
    assert error <= bound, f"{error / bound:.3g} times the bound, for {a.shape} and {b.shape}"


@contextlib.contextmanager
def torch_rounding():
    """PyTorch's global switches, as `set_float32_matmul_precision("medium")` leaves them."""
    switches = {torch.backends.cuda.matmul: "tf32", torch.backends.mkldnn.matmul: "bf16"}
    former = {switch: switch.fp32_precision for switch in switches}
    try:
        for switch, value in switches.items():
            switch.fp32_precision = value
        yield
        assert all(switch.fp32_precision == value for switch, value in switches.items())
    finally:
        for switch, value in former.items():
            switch.fp32_precision = value
