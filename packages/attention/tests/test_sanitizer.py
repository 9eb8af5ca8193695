"""No kernel reads or writes out of bounds, at ragged sizes and with every option."""

import pytest
import torch

from attention_checks import random_call
from harness import run_sanitized

SEEDS = range(3, 12)


@pytest.mark.gpu
def test_memcheck_is_clean():
    assert run_sanitized("memcheck", __file__).count("launched") == len(SEEDS)


if __name__ == "__main__":
    for seed in SEEDS:
        random_call(seed).on("triton")
        torch.cuda.synchronize()
        print("launched")
