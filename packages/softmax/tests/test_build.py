"""Every kernel compiles for each GPU, and only when it must. Only the last test needs one."""

import sys
from dataclasses import replace

import pytest
import torch

from harness import (
    A100,
    H100,
    assert_all_compile,
    assert_compiles_once,
    few_or_all,
    rarely,
    to_compile,
)
from rafters.bench.kernels import resource_usage
from rafters.core.backend import choose, refusal
from rafters.softmax import dispatch
from rafters.softmax.problem import describe

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def problem(gpu, shape, dtype, *, backward=False, dim=1, scale=1.0, result=None, log=False):
    x = torch.empty(shape, dtype=dtype, device="meta")
    inputs = (x, x) if backward else (x,)
    return replace(describe(inputs, dim, scale, result or dtype, log=log), gpu=gpu)


def compile_all(gpu):
    """Prints the name of each kernel once it has compiled. Triton must not be interpreting."""
    for table, backward in ((dispatch.FORWARD, False), (dispatch.BACKWARD, True)):
        problems = [
            problem(gpu, (64, 128), F32, backward=backward),
            problem(gpu, (64, 127), BF16, backward=backward, scale=-2.0, log=True),
            problem(gpu, (4, 99, 5), F16, backward=backward, scale=1e30, result=F32),
        ]
        problems = to_compile(problems, gpu)
        for row in table[:-1]:
            served = [p for p in problems if not refusal(row, p)]
            sizes = [resource_usage(row.plan(p).launches[-1].cubin())["REG"] for p in served]
            if len(sizes) == len(problems) and min(sizes) > 0:
                print(row.name)


@pytest.mark.parametrize(("gpu", "absent"), [("H100", []), rarely("A100", ["cuda.cluster"])])
def test_every_kernel_compiles(gpu, absent):
    assert_all_compile(__file__, gpu, dispatch.FORWARD + dispatch.BACKWARD, absent)


def test_an_input_is_vectorized_where_it_aligns_with_the_output():
    def aligned(x):
        return describe((x,), 1, 1.0, x.dtype, log=False).vectorized(4)[0]

    x = torch.empty(3, 20)
    assert aligned(x[:, 4:12])
    assert aligned(torch.empty(3, 7))  # the rows are misaligned, but as the result's are
    assert not aligned(x[:, 1:9])
    assert not aligned(x[:, :7])
    assert not aligned(x[:, :16:2])


@pytest.mark.parametrize("width", [2, 3, 4])
def test_transposed_rows_of_a_few_halves_go_to_the_tile_kernel(width):
    x = torch.empty(width, 10**6, dtype=F16, device="meta").T
    chosen = replace(describe((x,), 1, 1.0, F16, log=False), gpu=H100)
    assert choose(dispatch.FORWARD, "auto", chosen).name == "cuda.tile"


@pytest.mark.parametrize(("width", "name"), [(9, "cuda.tile"), (49, "cuda.warp")])
def test_a_16_bit_backward_is_staged_only_for_the_shortest_rows(width, name):
    chosen = problem(H100, (10**6, width), F16, backward=True)
    assert choose(dispatch.BACKWARD, "auto", chosen).name == name


CHOICES = [
    (H100, (4096, 64), "cuda.warp"),
    (H100, (4096, 4096), "cuda.block"),
    (H100, (4096, 50_257), "cuda.cluster"),
    (H100, (1, 151_936), "cuda.cluster"),
    (H100, (128, 2**20), "cuda.grid"),
    (H100, (1, 2**28), "cuda.online"),
    (H100, (16, 21, 4096), "cuda.columns"),
    (H100, (10**6, 7), "cuda.tile"),
    (H100, (10**5, 8, 2), "cuda.tile"),
    (H100, (1, 100_000, 64), "cuda.box"),
    (A100, (4096, 16_384), "cuda.block"),
    (A100, (4096, 131_072), "cuda.grid"),
]


@pytest.mark.parametrize(("gpu", "shape", "name"), CHOICES)
def test_the_choice_of_auto_spills_no_register(gpu, shape, name):
    for dtype in few_or_all([F32], [F32, BF16]):
        for table, backward in ((dispatch.FORWARD, False), (dispatch.BACKWARD, True)):
            chosen = problem(gpu, shape, dtype, backward=backward)
            row = choose(table, "auto", chosen)
            assert backward or dtype != F32 or row.name == name
            assert resource_usage(row.plan(chosen).launches[-1].cubin())["STACK"] == 0


FIRST_CALL = """
import torch
from rafters.softmax import softmax
for rows, width in [(1024, 1024), (1500, 1024), (1024, 1000)]:
    softmax(torch.randn(rows, width, device="cuda")).sum().item()
"""


@pytest.mark.gpu
def test_neither_a_new_size_nor_a_second_process_compiles(tmp_path):
    assert_compiles_once(FIRST_CALL, tmp_path)


if __name__ == "__main__":
    compile_all({"H100": H100, "A100": A100}[sys.argv[1]])
