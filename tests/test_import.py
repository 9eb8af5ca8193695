"""Importing compiles nothing, creates no CUDA context and changes no global setting."""

from harness import run_python

SCRIPT = """
import logging, os, sys, warnings
import torch

def settings():
    return (
        dict(os.environ), list(warnings.filters), list(logging.root.handlers),
        torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(), torch.get_rng_state().tolist(),
    )

before = settings()
import rafters.core, rafters.softmax, rafters.attention.compat, rafters.selection.compat
import rafters.linalg
rafters.core.backends("softmax")
print(settings() == before, torch.cuda.is_initialized())
print([name for name in ("cuda.core", "triton", "rafters.bench") if name in sys.modules])
"""


def test_import_has_no_side_effects(tmp_path):
    output = run_python("-c", SCRIPT, RAFTERS_CACHE_DIR=tmp_path / "cache")
    assert output.splitlines() == ["True False", "[]"]
    assert not (tmp_path / "cache").exists()


def test_eager_calls_do_not_import_the_tracers_algebra():
    """It takes half a second, which `torch._check` would add to a first call."""
    code = """
import sys, torch
from rafters.attention import na1d
from rafters.linalg import hadamard_rotate, matmul
from rafters.selection import topk, topk_indices
from rafters.softmax import softmax

x = torch.randn(3, 12, 12)
matmul(x, x), softmax(x, scale=0.5), topk(x, 2), topk_indices(x, 2), hadamard_rotate(x)
na1d(x[None], x[None], x[None], 3)
print("sympy" in sys.modules)
"""
    assert run_python("-c", code) == "False\n"
