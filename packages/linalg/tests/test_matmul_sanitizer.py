"""compute-sanitizer finds nothing in any kernel, at ragged sizes and on each path."""

import sys

import pytest
import torch

from harness import each_tool, few_or_all, on_backend, run_sanitized
from matmul_checks import MODES, operands
from rafters.linalg import linear, matmul


def ragged(backend, mode):
    """Aligned, then transposed and misaligned, then with NaNs and outliers to repair."""
    precision = MODES[mode][1]
    matmul(*operands(136, 72, 1160, mode), precision=precision, backend=backend)
    a, b = operands(67, 35, 259, mode, "scaled")
    a[-1, -1] = torch.inf
    matmul(a.T.contiguous().T, b.repeat(2, 1, 1), precision=precision, backend=backend)


def large(backend, mode):
    """Clusters, more tiles than blocks, and for float32 a third sum in shared memory."""
    shape = (2904, 2904, 2056) if mode == "float32" else (4090, 2040, 328)
    matmul(*operands(*shape, mode), backend=backend)


def panels(backend, mode):
    """Narrow ones and wide ones. A split product needs them for its repair."""
    for shape in ((1000, 900, 260), (2040, 2001, 515)):
        a, b = operands(*shape, mode)
        a[::8, 0] = torch.inf
        matmul(a, b, backend=backend)


def splits(backend, mode):
    """Split, swapped and with a bias. Then short sums, in more tiles than blocks."""
    a, b = operands(35, 259, 7301, mode, "scaled")
    linear(a, b.T, b[0], backend=backend)
    for columns in (1100, 1101):
        matmul(*operands(2100, columns, 40 if "bf16" in backend else 100, mode), backend=backend)


def heavy(backend, mode):
    """bf16x6 takes over, with K whole and in splits."""
    for shape in ((700, 701, 600), (250, 201, 6001)):
        matmul(*operands(*shape, mode, "wide log-normal"), backend=backend)


def deep(backend, mode):
    matmul(*operands(9, 8, 33_000, mode), backend=backend)


_SMALL = [
    on_backend("cuda.wgmma", "ragged", "float32"),
    on_backend("cuda.wgmma", "ragged", "tf32 bfloat16"),
    on_backend("cuda.wgmma", "heavy", "float32"),
    on_backend("cuda.fp16x3", "ragged", "float32"),
    on_backend("cuda.fp16x3", "splits", "float32"),
    on_backend("cuda.fp16x3", "heavy", "float32"),
    on_backend("cuda.wgmma", "splits", "float32"),
    on_backend("cuda.bf16x6", "ragged", "float32"),
    on_backend("cuda.bf16x6", "splits", "float32"),
    on_backend("cuda.double", "ragged", "float32"),
    on_backend("cuda.tiled", "ragged", "float32"),
]
_MORE = [
    on_backend("cuda.wgmma", "large", "float32 bfloat16"),
    on_backend("cuda.wgmma", "deep", "float32 bfloat16"),
    on_backend("cuda.wgmma", "panels", "float32"),
    on_backend("cuda.double", "panels", "float32"),
    on_backend("triton.mma", "ragged", "float32 tf32 bfloat16"),
]


@pytest.mark.gpu
@each_tool
@pytest.mark.parametrize(
    ("backend", "calls", "modes"),
    few_or_all(_SMALL, _SMALL + _MORE),
)
def test_sanitizer_is_clean(tool, backend, calls, modes):
    assert "launched" in run_sanitized(tool, __file__, calls, backend, *modes.split())


if __name__ == "__main__":
    for mode in sys.argv[3:]:
        globals()[sys.argv[1]](sys.argv[2], mode)
    torch.cuda.synchronize()
    print("launched")
