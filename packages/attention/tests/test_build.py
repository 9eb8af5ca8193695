"""Every kernel compiles for each GPU, soundly and only when it must. None of this needs a GPU."""

import random
import sys
from dataclasses import replace

import pytest
import torch

from attention_checks import meta, problems_on
from harness import A100, H100, rarely, run_python, to_compile, unset_uniform_registers
from rafters.attention.triton import launch as fused_launch
from rafters.attention.unfused import registration as unfused
from rafters.attention.unfused.triton import launch as unfused_launch
from rafters.bench.kernels import disassembly

F32, BF16 = torch.float32, torch.bfloat16
SHARED_BYTES = {H100: 227 << 10, A100: 99 << 10}  # the second is sm_86's, the least from sm_80


def launches(gpu, q, window, *, k=None, v=None, extras=False, dilation=1, wrap=False):
    """Those of a forward and its backward."""
    batch, *grid, heads, _ = q.shape
    k, v = q if k is None else k, q if v is None else v
    rest = [None] * 4
    if extras:
        extra = meta(batch, 5, *q.shape[-2:], dtype=q.dtype)
        rpb = meta(heads, *[2 * window - 1] * len(grid), dtype=F32)
        rest = [rpb, meta(batch, *grid, dtype=torch.bool), extra, extra]
    forward, backward = problems_on(gpu, (q, k, v, *rest), window, dilation, wrap)
    return fused_launch.forward(forward) + fused_launch.backward(backward)


@pytest.mark.sweep(by=())
@pytest.mark.parametrize(
    ("rank", "longest", "window", "dilation", "dim", "dtype"),
    [
        (1, 5000, 7, 1, 64, BF16),
        (2, 40, 7, 1, 32, BF16),
        (2, 300, 7, 4, 32, BF16),
        (2, 40, 5, 1, 128, F32),
        (2, 90, 24, 1, 128, BF16),
        (3, 30, 3, 1, 72, BF16),
    ],
)
@pytest.mark.parametrize("extras", [False, True])
def test_fifty_grids_compile_at_most_four_variants(
    rank, longest, window, dilation, dim, dtype, extras
):
    rng, grids, variants = random.Random(0), set(), {}
    while len(grids) < 50:
        grids.add(tuple(rng.randint(window * dilation, longest) for _ in range(rank)))
    for grid in grids:
        q = meta(rng.randint(1, 20), *grid, 3, dim, dtype=dtype)
        for launch in launches(H100, q, window, extras=extras, dilation=dilation):
            variants.setdefault(launch.kernel, set()).add(launch.variant())
    assert len(variants) == (6 if extras else 3)
    assert max(map(len, variants.values())) <= 4


def unfused_launches(gpu, q, window):
    """Those of the two backwards, which between them run every kernel."""
    extra, table = (
        meta(*q.shape[:2], 5, q.shape[-1], dtype=q.dtype),
        [2 * window - 1] * (q.ndim - 3),
    )
    scores = meta(*q.shape[:-1], window ** len(table) + 5, dtype=q.dtype)
    rpb, options = meta(q.shape[1], *table, dtype=F32), (window, 1, False)
    for operator, tensors, rest, plan in (
        (unfused.QK_BACKWARD, (q, q, rpb, extra, scores), (True,), unfused_launch.qk_backward),
        (unfused.AV_BACKWARD, (scores, q, extra, q), (), unfused_launch.av_backward),
    ):
        _, problem = operator[len(table)].select(tensors, (*options, *rest), "torch")
        yield from plan(replace(problem, gpu=gpu))


def compile_all(gpu):
    """Prints each kernel's name once it has passed. Triton must not be interpreting."""
    channels_first = meta(1, 128, 26, 13, 1).movedim(1, -1)
    every_kernel = [
        *launches(gpu, meta(2, 56, 56, 2, 32), 7, extras=True),
        *unfused_launches(gpu, meta(2, 2, 56, 56, 32), 7),
    ]
    groups = [
        every_kernel,
        launches(gpu, meta(2, 500, 2, 128), 400),
        launches(gpu, meta(1, 30, 30, 30, 2, 128), 9),
        launches(gpu, meta(2, 20, 20, 2, 256), 7),
        launches(gpu, meta(2, 20, 20, 2, 128, dtype=F32), 5),
        launches(gpu, meta(1, 26, 13, 1, 128), 7, k=channels_first, v=meta(1, 26, 13, 1, 32)),
        launches(gpu, meta(2, 20, 20, 2, 64), 7, extras=True, wrap=True),
        launches(gpu, meta(2, 5, 40, 2, 64), 7, extras=True),
        unfused_launches(gpu, meta(2, 2, 100, 256, dtype=F32), 5),
    ]
    for group in to_compile(groups, gpu):
        for launch in group:
            assert launch.compiled().metadata.shared <= SHARED_BYTES[gpu]
            assert not unset_uniform_registers(disassembly(launch.cubin()))
            print(launch.kernel.__name__)


@pytest.mark.parametrize("gpu", ["H100", rarely("A100")])
def test_every_kernel_compiles(gpu):
    compiled = set(run_python(__file__, gpu, TRITON_INTERPRET=None).split())
    kernels = ("forward", "dq", "dkdv", "drpb", "dextra")
    steps = {f"unfused_{name}" for name in ("scores", "gather", "spread", "drpb", "dextra")}
    assert compiled == {"add_parts", *(f"attention_{name}" for name in kernels), *steps}


def test_an_unset_register_is_found():
    code = "/*0*/ ULDC.64 UR4, c[0x0][0x8] ;\n/*1*/ @P0 UIADD3 UR6, UP0, UR5, UR58, URZ ;"
    assert unset_uniform_registers(code) == {58}


@pytest.mark.parametrize(
    "odd",
    [
        {"k": meta(1, 128, 26, 13, 1).movedim(1, -1)},
        {"k": meta(1, 26, 13, 1, 129)[..., :128]},
        {"v": meta(1, 26, 13, 1, 32)},
    ],
    ids=["channels first", "misaligned rows", "narrow values"],
)
def test_mixed_layouts_stay_below_the_tiles_of_wgmma(odd):
    def own_tokens(**tensors):
        found = launches(H100, meta(1, 26, 13, 1, 128), 7, **tensors)
        return [torch.Size(launch.constants["OWN"]).numel() for launch in found]

    assert max(own_tokens(**odd)) < 64 <= min(own_tokens())


if __name__ == "__main__":
    compile_all({"H100": H100, "A100": A100}[sys.argv[1]])
