"""Every kernel compiles for each GPU, and only when it must. Only the last test needs one."""

import sys
from dataclasses import replace
from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import (
    A100,
    DTYPES,
    H100,
    SMALL_AMPERE,
    assert_all_compile,
    assert_compiles_once,
    few_or_all,
    rarely,
    to_compile,
)
from rafters.bench.kernels import disassembly, resource_usage
from rafters.core.backend import choose, refusal
from rafters.selection.cuda import radix
from rafters.selection.dispatch import TABLE
from rafters.selection.problem import describe_indices, describe_topk

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def indices(gpu, shape, k, dtype=F32, sort=False):
    x = torch.empty(shape, dtype=dtype, device="meta")
    return replace(describe_indices(x, *[None] * 5, k, 1, sort, 1, False, False), gpu=gpu)


def values(gpu, shape, k, dtype=F32, largest=True, sort=True):
    x = torch.empty(shape, dtype=dtype, device="meta")
    return replace(describe_topk(x, k, 1, largest, sort), gpu=gpu)


def compile_all(gpu):
    """Prints the name of each kernel once it has compiled. Triton must not be interpreting."""
    problems = [
        indices(gpu, (64, 500), 20),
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
        (indices(A100, (100, 131_072), 2048), "cuda.stream"),
        (values(H100, (4_000_000, 4), 2, BF16), "cuda.network"),
    ],
)
def test_the_choice_of_auto_spills_no_register(problem, name):
    row = choose(TABLE, "auto", problem)
    assert row.name == name
    assert resource_usage(row.plan(problem).launches[0].cubin())["STACK"] == 0


def test_the_resident_kernel_loads_its_row_before_it_waits_for_the_sample():
    problem = values(H100, (16_384, 4096), 64)
    (launch,) = choose(TABLE, "cuda.resident", problem).plan(problem).launches
    assert disassembly(launch.cubin()).partition("REDUX")[0].count("LDG.E.128") == 8


@pytest.mark.parametrize(
    ("problem", "name"),
    [
        (indices(H100, (1024, 2**20), 2**15), "cuda.radix"),
        (values(H100, (1024, 2**17), 2**14), "cuda.radix"),
        (values(H100, (1, 2**26), 2**18, sort=False), "cuda.radix"),
        (values(H100, (1, 10**7), 1000), "cuda.radix"),
        (values(H100, (4096, 4096), 64, torch.int32), "triton.radix"),
        (values(H100, (1, 10**7), 64, torch.int64), "torch"),
    ],
)
def test_the_choice_of_auto_for_a_huge_k_a_long_row_or_integers(problem, name):
    assert choose(TABLE, "auto", problem).name == name


def size_of(x):
    return prod(x.shape) * x.dtype.itemsize


def up_to(power):
    return st.integers(0, power).flatmap(lambda p: st.integers(2**p // 2 + 1, 2**p))


@settings(max_examples=few_or_all(200, 1000))
@given(
    gpu=st.sampled_from([H100, replace(H100, sm_count=78), A100, SMALL_AMPERE]),
    shape=st.tuples(up_to(17), up_to(24), st.sampled_from([1, 1, 3, 16])),
    k=up_to(24),
    dtype=st.sampled_from(DTYPES),
    kind=st.sampled_from([indices, values]),
    sort=st.booleans(),
    backend=st.sampled_from(["cuda", "cuda.radix"]),
)
def test_any_k_gets_cuda_launches_that_fit(gpu, shape, k, dtype, kind, sort, backend):
    problem = kind(gpu, shape, k % shape[1] + 1, dtype, sort=sort)
    plan = choose(TABLE, backend, problem).plan(problem)
    for launch in plan.launches:
        chosen = dict(launch.program.settings)
        registers, static = chosen.get("REGISTERS", 64), 0
        if launch.kernel == "topk_radix":
            static = radix.static_shared_bytes(launch.threads)
            assert chosen["SORT"] != 3 or launch.threads >= 2 ** chosen["DIGIT_BITS"]
        if launch.kernel == "topk_resident":
            assert shape[1] / launch.cluster / launch.threads <= chosen["ITEMS"] <= 32
        per_sm = gpu.blocks_per_sm(launch.threads, registers, static + launch.shared_bytes)
        assert launch.threads <= 1024
        assert per_sm * gpu.sm_count >= (launch.blocks if launch.cooperative else 1)
        assert launch.cluster <= {132: 16, 78: 8, 108: 1}[gpu.sm_count]

    results = sum(map(size_of, plan.results))
    tensors = {x.name: x for launch in plan.launches for x in launch.tensors if x}
    scratch = sum(size_of(x) for name, x in tensors.items() if name not in problem.tensors)
    assert scratch <= size_of(problem.scores) + 2 * results


@pytest.mark.parametrize(
    "problem", [rarely(values(H100, (10**5, 500), 99)), values(H100, (1, 10**7), 10**6)]
)
def test_the_bound_on_radixs_static_shared_memory(problem):
    launch = radix.launches(problem)[-1]
    reserved = 1024
    used = resource_usage(launch.cubin())["SHARED"] - reserved
    assert used <= radix.static_shared_bytes(launch.threads)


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
