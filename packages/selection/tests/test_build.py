"""Every kernel compiles for each GPU, and only when it must. Only the last test needs one."""

import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import (
    A100,
    DTYPES,
    H100,
    assert_all_compile,
    assert_compiles_once,
    few_or_all,
    rarely,
    to_compile,
)
from rafters.bench.kernels import resource_usage
from rafters.core.backend import choose, refusal
from rafters.selection.dispatch import TABLE
from rafters.selection.problem import describe_indices, describe_topk

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def indices(gpu, shape, k, dtype=F32, sort=False):
    x = torch.empty(shape, dtype=dtype, device="meta")
    return replace(describe_indices(x, None, None, None, k, 1, sort, 1, False), gpu=gpu)


def values(gpu, shape, k, dtype=F32, largest=True):
    x = torch.empty(shape, dtype=dtype, device="meta")
    return replace(describe_topk(x, k, 1, largest, True), gpu=gpu)


def compile_all(gpu):
    """Prints the name of each kernel once it has compiled. Triton must not be interpreting."""
    problems = [
        indices(gpu, (64, 500), 40),
        indices(gpu, (640, 197, 4), 40, F16, sort=True),
        values(gpu, (64, 256), 8, BF16, largest=False),
    ]
    problems = to_compile(problems, gpu)
    for row in TABLE[:-1]:
        served = [problem for problem in problems if not refusal(row, problem)]
        cubins = [x.cubin() for problem in served for x in row.plan(problem).launches]
        if served == problems and all(resource_usage(cubin)["REG"] for cubin in cubins):
            print(row.name)


@pytest.mark.parametrize(("gpu", "absent"), [("H100", []), rarely("A100", ["cuda.cluster"])])
def test_every_kernel_compiles(gpu, absent):
    assert_all_compile(__file__, gpu, TABLE, absent)


@pytest.mark.parametrize(
    ("problem", "name"),
    [
        (values(H100, (16_384, 256), 8), "cuda.warp"),
        rarely(indices(H100, (1, 131_072), 2048), "cuda.resident"),
        rarely(values(H100, (1, 151_936), 50, BF16), "cuda.resident"),
        rarely(values(H100, (1, 131_072), 2048), "cuda.cluster"),
        rarely(indices(H100, (64, 131_072), 2048), "cuda.cluster"),
        (indices(H100, (32_768, 65_536), 2048), "cuda.stream"),
        rarely(indices(H100, (32_768, 65_536), 2048, BF16), "cuda.stream"),
        (indices(A100, (1, 131_072), 2048), "cuda.stream"),
    ],
)
def test_the_choice_of_auto_spills_no_register(problem, name):
    row = choose(TABLE, "auto", problem)
    assert row.name == name
    assert resource_usage(row.plan(problem).launches[0].cubin())["STACK"] == 0


@pytest.mark.parametrize(
    ("problem", "name"),
    [
        (indices(H100, (1024, 2**17), 2**15), "cuda.resident"),
        (indices(H100, (1024, 2**20), 2**15), "triton.radix"),
        (values(H100, (1024, 2**17), 2**14), "torch"),
    ],
)
def test_the_choice_of_auto_for_a_huge_k(problem, name):
    assert choose(TABLE, "auto", problem).name == name


def up_to(power):
    return st.integers(0, power).flatmap(lambda p: st.integers(2**p // 2 + 1, 2**p))


@settings(max_examples=few_or_all(200, 1000))
@given(
    gpu=st.sampled_from([H100, replace(H100, sm_count=78), A100]),
    shape=st.tuples(up_to(17), up_to(24), st.sampled_from([1, 1, 3, 16])),
    k=up_to(12),
    dtype=st.sampled_from(DTYPES),
    sort=st.booleans(),
)
def test_any_k_to_4096_gets_a_cuda_launch_that_fits(gpu, shape, k, dtype, sort):
    problem = indices(gpu, shape, k, dtype, sort)
    launch = choose(TABLE, "cuda", problem).plan(problem).launches[0]
    chosen = dict(launch.program.settings)
    assert launch.threads <= 1024
    assert launch.threads * chosen.get("REGISTERS", 64) <= 65_536
    assert launch.shared_bytes < gpu.shared_bytes_per_block
    assert launch.cluster <= {132: 16, 78: 8, 108: 1}[gpu.sm_count]
    if launch.program.kernel == "topk_resident":
        assert shape[1] / launch.cluster / launch.threads <= chosen["ITEMS"] <= 32


FIRST_CALL = """
import torch
from rafters.selection import topk_indices
for rows, width, k in [(1024, 65_536, 2048), (1500, 50_001, 1024)]:
    topk_indices(torch.randn(rows, width, device="cuda"), k).sum().item()
"""


@pytest.mark.gpu
def test_neither_a_new_size_nor_a_second_process_compiles(tmp_path):
    assert_compiles_once(FIRST_CALL, tmp_path)


if __name__ == "__main__":
    compile_all({"H100": H100, "A100": A100}[sys.argv[1]])
