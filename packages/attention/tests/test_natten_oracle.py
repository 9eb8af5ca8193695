"""Real NATTEN sees the same keys as we do. On the CPU it runs on FlexAttention, forward only."""

import importlib.util
import random

import pytest
import torch

from attention_checks import FUNCTIONS
from harness import few_or_all, run_python

pytestmark = [
    pytest.mark.skipif(
        not importlib.util.find_spec("natten"), reason="needs scripts/install_baselines.py"
    ),
    pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is"),
]


@pytest.fixture
def natten():
    module = importlib.import_module("natten")
    assert "rafters" not in module.__file__, "this is our stand-in"
    torch.compiler.reset()
    with torch.compiler.set_stance("force_eager"):  # or each new shape is traced
        yield module


def random_window(rng, rank):
    grid = [rng.randint(5, {1: 60, 2: 14, 3: 8}[rank]) for _ in range(rank)]
    dilation = [rng.choice([1, rng.randint(1, n // 2)]) for n in grid]
    # NATTEN takes no window of one key, and runs one of all keys as dense attention.
    size = [rng.randint(2, min(n // d, n - 1)) for n, d in zip(grid, dilation, strict=True)]
    return grid, {
        "kernel_size": tuple(size),
        "stride": tuple(rng.choice([1, rng.randint(1, k)]) for k in size),
        "dilation": tuple(dilation),
        "is_causal": tuple(rng.random() < 0.4 for _ in size),
    }


def test_a_module_that_natten_pickled_loads(natten, tmp_path):
    layer, x = natten.NeighborhoodAttention2D(16, 2, 3, stride=2), torch.randn(1, 6, 7, 16)
    with torch.no_grad():
        torch.save((layer, x, layer(x)), tmp_path / "saved.pt")
    code = (
        "import sys, torch, rafters.attention.compat as compat; compat.install_as_natten()\n"
        "layer, x, expected = torch.load(sys.argv[1], weights_only=False)\n"
        "torch.testing.assert_close(layer(x), expected); print(type(layer).__module__)"
    )
    assert run_python("-c", code, tmp_path / "saved.pt").startswith("rafters.")


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_windows(natten, rank):
    rng = random.Random(rank)
    for _ in range(few_or_all(24 // rank, 200)):
        grid, window = random_window(rng, rank)
        q, k, v = torch.randn(3, 1, *grid, 2, 8)
        theirs = getattr(natten, f"na{rank}d")(
            q, k, v, **window, backend="flex-fna", return_lse=True
        )
        ours = FUNCTIONS[rank](q, k, v, **window, return_lse=True)
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0, msg=f"{grid}, {window}")
