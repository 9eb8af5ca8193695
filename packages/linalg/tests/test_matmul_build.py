"""Every kernel compiles for each GPU, and each plan fits it. Few of these need a GPU."""

import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness import (
    A100,
    H100,
    assert_all_compile,
    assert_compiles_once,
    few_or_all,
    launches_of,
    rarely,
    to_compile,
    unset_uniform_registers,
)
from matmul_checks import MODES
from rafters.bench.kernels import disassembly, resource_usage
from rafters.core.backend import choose, refusal
from rafters.core.triton_launch import TritonLaunch
from rafters.linalg.matmul.cuda.tiling import tile_for
from rafters.linalg.matmul.dispatch import TABLE
from rafters.linalg.matmul.problem import describe

HOPPER_ONLY = ["cuda.wgmma", "cuda.fp16x3", "cuda.bf16x6", "cuda.double"]


def problem_of(gpu, rows, columns, k, mode="float32", transposed="", batch=()):
    dtype, precision = MODES[mode]
    a, b = (
        torch.empty(*batch, *shape[::-1], dtype=dtype, device="meta").mT
        if name in transposed
        else torch.empty(*batch, *shape, dtype=dtype, device="meta")
        for name, shape in (("a", (rows, k)), ("b", (k, columns)))
    )
    return replace(describe(a, b, None, precision), gpu=gpu)


launches = partial(launches_of, TABLE)


def compile_all(gpu):
    """Prints the name of each kernel once it has passed. Triton must not be interpreting."""
    problems = [
        problem_of(gpu, 4096, 4096, 4096),
        problem_of(gpu, 4096, 4096, 4096, "bfloat16"),
        problem_of(gpu, 4096, 4096, 4096, "tf32"),
        problem_of(gpu, 67, 35, 131, "float16", "a"),
    ]
    problems = to_compile(problems, gpu)
    for row in TABLE[1:]:
        served = [problem for problem in problems if not refusal(row, problem)]
        for launch in (launch for problem in served for launch in launches(problem, row.name)):
            assert resource_usage(launch.cubin())["REG"]
            if isinstance(launch, TritonLaunch):
                assert launch.compiled().metadata.shared <= gpu.shared_bytes_per_block
                assert not unset_uniform_registers(disassembly(launch.cubin()))
        if served:
            print(row.name)


@pytest.mark.parametrize(
    ("gpu", "absent"),
    [
        ("H100", []),
        pytest.param("A100", HOPPER_ONLY, marks=[pytest.mark.gpu, pytest.mark.exhaustive]),
        rarely("SMALL_AMPERE", HOPPER_ONLY),
    ],
)
def test_every_kernel_compiles(gpu, absent):
    assert_all_compile(__file__, gpu, TABLE, absent)


@pytest.mark.parametrize(
    ("side", "mode"),
    [rarely(1024, "float32"), rarely(2048, "float32"), (4096, "float32"), (4096, "bfloat16")],
)
def test_usual_sizes_neither_spill_nor_wait_for_each_step(side, mode):
    """Where ptxas cannot prove that the steps may overlap, it waits after every one."""
    for launch in launches(problem_of(H100, side, side, side, mode), "cuda.wgmma"):
        assert resource_usage(launch.cubin())["STACK"] == 0
        code = disassembly(launch.cubin())
        assert "HGMMA" not in code or code.count("WARPGROUP.DEPBAR") < code.count("HGMMA")


@pytest.mark.parametrize("k", [8192, rarely(8191)])
def test_the_online_split_has_one_loop_and_does_not_spill(k):
    """Its warps leave the loop one by one, and must meet again at the same `wgmma`."""
    product = launches(problem_of(H100, 33_792, 128, k), "cuda.fp16x3")[1]
    code = disassembly(product.cubin())
    assert (code.count("HGMMA"), code.count("WARPGROUP.DEPBAR")) == (6, 2)
    assert resource_usage(product.cubin())["STACK"] == 0


@pytest.mark.parametrize(
    ("gpu", "shape", "mode", "name", "under_the_switch"),
    [
        (H100, (32, 32, 32), "float32", "cuda.double", "cuda.double"),
        (H100, (1024, 1024, 1024), "float32", "cuda.wgmma", "cuda.wgmma"),
        (H100, (8192, 8192, 128), "float32", "cuda.wgmma", "cuda.wgmma"),
        (H100, (8192, 8192, 64), "float32", "cuda.bf16x6", "cuda.bf16x6"),
        (H100, (27_706, 8712, 8), "float32", "torch", "cuda.bf16x6"),
        (H100, (109_454, 104, 2240), "float32", "cuda.fp16x3", "cuda.fp16x3"),
        (H100, (16, 4096, 4096), "float32", "cuda.fp16x3", "cuda.fp16x3"),
        (H100, (89_200, 2, 4840), "float32", "torch", "cuda.fp16x3"),
        (H100, (360, 888, 32), "float32", "torch", "cuda.double"),
        (H100, (256, 256, 200_000), "float32", "cuda.bf16x6", "cuda.bf16x6"),
        (H100, (4096, 4096, 4096), "bfloat16", "torch", "torch"),
        (H100, (2048, 50_257, 768), "bfloat16", "cuda.wgmma", "cuda.wgmma"),
        (A100, (4096, 4096, 4096), "float32", "torch", "triton.mma"),
        (A100, (4096, 4096, 16), "float32", "torch", "cuda.tiled"),
        (A100, (256, 256, 256), "bfloat16", "torch", "torch"),
    ],
)
def test_the_choice_of_auto(gpu, shape, mode, name, under_the_switch):
    problem = problem_of(gpu, *shape, mode)
    assert choose(TABLE, "auto", problem).name == name
    assert choose(TABLE, "auto", replace(problem, torch_rounds=True)).name == under_the_switch


@pytest.mark.parametrize("mode", ["tf32", "bfloat16"])
@pytest.mark.parametrize(("side", "tile"), [(1024, (64, 128)), (5000, (128, 256))])
def test_close_calls_go_to_the_faster_tile(mode, side, tile):
    """The estimate of 128 x 128 is near, but on an H100 it takes 1.2 to 1.4 times as long."""
    assert tile_for(problem_of(H100, side, side, side, mode))[:2] == tile


SIZES = st.sampled_from([1, 8, 63, 128, 129, 1000, 2048, 4096, 16_385, 70_000])


@settings(max_examples=few_or_all(200, 500))
@given(
    gpu=st.sampled_from([H100, replace(H100, sm_count=78), replace(H100, sm_count=15)]),
    shape=st.tuples(SIZES, SIZES, SIZES),
    mode=st.sampled_from(list(MODES)),
    transposed=st.sampled_from(["", "a", "b", "ab"]),
    batch=st.sampled_from([(), (3,)]),
)
def test_any_product_gets_launches_that_fit(gpu, shape, mode, transposed, batch):
    for launch in launches(problem_of(gpu, *shape, mode, transposed, batch), "cuda"):
        assert launch.threads % 32 == 0
        assert 0 < launch.threads <= 1024
        assert launch.shared_bytes <= gpu.shared_bytes_per_block
        assert launch.blocks % launch.cluster == 0
        chosen = dict(launch.program.settings)
        assert "STAGES" not in chosen or launch.blocks <= gpu.sm_count
        if "RAW_STAGES" in chosen:
            assert chosen["RAW_STAGES"] > chosen["STAGES"] >= 2
        elif "STAGES" in chosen:
            assert chosen["STAGES"] >= 4
            assert chosen["TILE_N"] // launch.cluster % 8 == 0  # the rows of a swizzle
            assert mode == "float32" or chosen["TILE_N"] // launch.cluster >= 64


FIRST_CALL = """
import torch
from rafters.linalg import matmul
for rows, columns, depth in [(4096, 4096, 1024), (8192, 2048, 4008)]:
    a, b = torch.randn(rows, depth, device="cuda"), torch.randn(depth, columns, device="cuda")
    matmul(a.half(), b.half(), backend="cuda").sum().item()
"""


@pytest.mark.gpu
def test_neither_a_new_size_nor_a_second_process_compiles(tmp_path):
    assert_compiles_once(FIRST_CALL, tmp_path)


if __name__ == "__main__":
    compile_all(getattr(harness, sys.argv[1]))
