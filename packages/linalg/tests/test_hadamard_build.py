"""Every kernel compiles for each GPU, and each schedule is sound. Few of these need a GPU."""

import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hadamard_checks import FP8
from harness import (
    A100,
    DTYPES,
    H100,
    SMALL_AMPERE,
    assert_all_compile,
    assert_compiles_once,
    assert_same_bits,
    few_or_all,
    launches_of,
    rarely,
    to_compile,
)
from rafters.bench.kernels import resource_usage
from rafters.core.arguments import i32
from rafters.core.backend import choose, refusal
from rafters.core.device import GPUS, gpu_of
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.linalg.hadamard import cuda
from rafters.linalg.hadamard.dispatch import TABLE
from rafters.linalg.hadamard.problem import describe
from rafters.linalg.hadamard.transform import Call, Quantizer, rotation

F32, F16, BF16 = DTYPES


def problem_of(gpu, rows, width, dtype=BF16, group_size=None, signs=False, block_size=None):
    x = torch.empty(rows, width, dtype=dtype, device="meta")
    quantizer = Quantizer(group_size, FP8, False) if group_size else None
    tensors = {"x": x, "signs": x[0] if signs else None}
    call = Call(tensors, rotation(width, block_size, None, False), quantizer)
    return replace(describe(call), gpu=gpu)


launches = partial(launches_of, TABLE)


def compile_all(gpu):
    """Prints the name of each kernel once it has compiled. Triton must not be interpreting."""
    problems = [
        problem_of(gpu, 9, 16_384, BF16, 128, signs=True),
        problem_of(gpu, 9, 1536, F16, 96),
        problem_of(gpu, 9, 80, F32),
    ]
    problems = [*to_compile(problems, gpu), problem_of(gpu, 9, 84 * 32)]
    for row in TABLE[:-1]:
        served = [problem for problem in problems if not refusal(row, problem)]
        cubins = [launch.cubin() for problem in served for launch in launches(problem, row.name)]
        if served and all(resource_usage(cubin)["REG"] for cubin in cubins):
            print(row.name)


@pytest.mark.parametrize(
    ("gpu", "absent"), [("H100", []), rarely("A100", ["cuda.wgmma", "cuda.cluster"])]
)
def test_every_kernel_compiles(gpu, absent):
    assert_all_compile(__file__, gpu, TABLE, absent)


@pytest.mark.parametrize(
    ("gpu", "rows", "width", "name"),
    [
        (H100, 1, 8192, "cuda.tile"),
        (H100, 1, 32_768, "cuda.cluster"),
        (H100, 256, 32_768, "cuda.tile"),
        (H100, 8192, 32_768, "cuda.cluster"),
        (GPUS["H200"], 8192, 32_768, "cuda.tile"),
        (H100, 4096, 2**16, "cuda.cluster"),
        (H100, 512, 2**19, "cuda.passes"),
        (H100, 512, 11_008, "cuda.wgmma"),
        (A100, 512, 11_008, "cuda.tile"),
        (A100, 1, 32_768, "cuda.tile"),
        (SMALL_AMPERE, 1, 32_768, "cuda.passes"),
    ],
)
def test_the_choice_of_auto(gpu, rows, width, name):
    assert choose(TABLE, "auto", problem_of(gpu, rows, width)).name == name


TUNED = [*(2**p for p in range(7, 16)), 1536, 3584, 5120, 7168, 14_336, 18_432, 28_672]


def worst_conflict(settings):
    """The most accesses to one bank, over the first warp of each round."""
    worst, bits = 1, settings["BITS"]
    for number, registers in enumerate(settings["ROUNDS"]):
        run = min(~registers & registers + 1, 4)
        places = [bit for bit in range(20) if not registers >> bit & 1]
        if settings["TENSOR_BASE"] and number == 0:
            places = [bits, bits + 1, *places]
        banks = Counter()
        for lane in range(32 // run):
            index = sum((lane >> i & 1) << place for i, place in enumerate(places))
            flips = [(index & mask).bit_count() % 2 for mask in settings["SWIZZLE"]]
            banks[(index ^ sum(flip << 2 + i for i, flip in enumerate(flips))) % 32] += 1
        worst = max(worst, *banks.values())
    return worst


@pytest.mark.parametrize("width", few_or_all(TUNED[::3], TUNED))
def test_usual_widths_take_one_launch_without_spills_or_conflicts(width):
    (launch,) = launches(problem_of(H100, 10_000, width))
    assert resource_usage(launch.cubin())["STACK"] == 0
    settings = dict(launch.program.settings)
    assert len(settings["ROUNDS"]) == 1 or worst_conflict(settings) == 1


@settings(max_examples=few_or_all(200, 600))
@given(
    gpu=st.sampled_from([H100, replace(H100, sm_count=78), A100, SMALL_AMPERE]),
    rows=st.sampled_from([1, 20, 50, 10_000]),
    order=st.sampled_from([1, 1, 1, 12, 28, 36, 76, 148, 924]),
    bits=st.integers(0, 24),
    blocks=st.sampled_from([1, 7]),
    dtype=st.sampled_from(DTYPES),
    signs=st.booleans(),
    group=st.sampled_from([0, 0, 1, 32, 128, 2**30]),
)
def test_any_width_gets_cuda_launches_that_fit_and_cover_each_bit(
    gpu, rows, order, bits, blocks, dtype, signs, group
):
    width = blocks * order << bits
    group_size = group and (width if width % group else group)
    problem = problem_of(gpu, rows, width, dtype, group_size, signs, order << bits)
    transformed = []
    for launch in launches(problem, "cuda"):
        assert launch.threads % 32 == 0
        assert launch.shared_bytes < gpu.shared_bytes_per_block
        assert launch.cluster <= gpu.largest_cluster
        chosen = dict(launch.program.settings)
        if launch.kernel == "hadamard_wgmma":
            transformed += range(chosen["BITS"])
        elif rounds := chosen.get("ROUNDS"):
            assert launch.threads * chosen["BLOCKS_PER_SM"] <= gpu.threads_per_sm
            assert max(rounds) < 2 ** chosen["BITS"]
            assert max(rounds[:-1], default=0) * launch.cluster < 2 ** chosen["BITS"]
            lanes = [bit for bit in range(30) if not rounds[0] >> bit & 1][: chosen["LANE_STAGES"]]
            held = rounds[:-1] if chosen["OUTPUTS"] else rounds
            covered = {*lanes, *(bit for bit in range(30) if any(r >> bit & 1 for r in held))}
            transformed += [bit + chosen["GAP"] for bit in covered if bit >= chosen["SKIPPED"]]
    assert sorted(transformed) == list(range(bits))


FIRST_CALL = """
import torch
from rafters.linalg import hadamard_rotate
for rows, width in [(1024, 1536), (7001, 4608)]:
    hadamard_rotate(torch.randn(rows, width, device="cuda").half(), block_size=1536).sum().item()
"""


@pytest.mark.gpu
def test_neither_a_new_size_nor_a_second_process_compiles(tmp_path):
    assert_compiles_once(FIRST_CALL, tmp_path)


SM80_ROUNDING = """
#include "{folder}/codes.cuh"
struct Tensors {{ const float* x; unsigned char* codes; }};
struct Arguments {{ int unused; }};
extern "C" __global__ void convert(Tensors tensors, Arguments) {{
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  tensors.codes[i] = e4m3_bits(tensors.x[i]);
}}
"""


@pytest.mark.gpu
def test_the_float8_rounding_of_older_gpus(tmp_path):
    source = tmp_path / "convert.cu"
    source.write_text(SM80_ROUNDING.format(folder=Path(cuda.__file__).parent))
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32, device="cuda") << 16
    x = torch.cat([bits - 1, bits, bits + 1]).view(F32).clamp(-448, 448)
    codes, gpu = torch.empty_like(x, dtype=FP8), gpu_of(x.device)
    pointers = {"x": TensorSpec.of("x", x), "codes": TensorSpec.of("codes", codes)}
    grid = {"blocks": len(x) // 256, "threads": 256, "pdl": False}
    CudaLaunch(gpu, source, "convert", {}, pointers, i32(unused=0), **grid).bind()((x, codes))
    assert_same_bits(codes, x.to(FP8))


if __name__ == "__main__":
    compile_all({"H100": H100, "A100": A100}[sys.argv[1]])
