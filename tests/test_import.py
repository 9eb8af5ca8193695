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
