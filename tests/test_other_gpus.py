"""Plans for GPUs that we do not have keep to their limits, and compile. None of this needs one."""

import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from drawn_calls import DRAWS, F32, meta, with_backward
from harness import few_or_all, rarely, run_python
from rafters.attention import na2d
from rafters.bench.kernels import calls_of, resource_usage
from rafters.core.device import GPUS
from rafters.core.launch import CudaLaunch
from rafters.core.triton_launch import TritonLaunch
from rafters.linalg import matmul
from rafters.softmax import softmax

LIMITS = {  # a block's shared memory, and a cluster's blocks
    "A100": (163 * 1024, 1),
    "A10": (99 * 1024, 1),
    "L40S": (99 * 1024, 1),
    "H100 PCIe": (227 * 1024, 8),
    "H20": (227 * 1024, 8),
    "H100 MIG 1g": (227 * 1024, 8),
    "B200": (227 * 1024, 16),
    "B300": (227 * 1024, 16),
    "RTX 5090": (99 * 1024, 8),
}


def launches_on(gpu, *functions):
    found = []
    for function in functions:
        try:
            calls = calls_of(function, GPUS[gpu])
        except ValueError as error:
            if "cannot serve this input" not in str(error):
                raise
        else:
            found += [x for call in calls for x in call.launches()]
    return [x for x in found if isinstance(x, CudaLaunch | TritonLaunch)]


def drawn(count):
    rng = random.Random(0)
    backends = ("auto", "auto", "cuda", "triton")
    return [
        partial(draw, rng, "auto" if name == "unfused" else backends[i % 4])
        for name, draw in DRAWS.items()
        for i in range(1 if name == "unfused" else count)
    ]


@pytest.mark.parametrize("gpu", LIMITS)
def test_plans_keep_to_the_limits(gpu):
    planned = [
        x for x in launches_on(gpu, *drawn(few_or_all(24, 400))) if isinstance(x, CudaLaunch)
    ]
    shared_bytes, cluster = LIMITS[gpu]
    assert len({x.kernel for x in planned}) >= 8
    assert max(x.shared_bytes for x in planned) <= shared_bytes
    assert max(x.cluster for x in planned) == cluster
    assert max(x.threads for x in planned) <= 1024
    assert all(x.blocks > 0 and x.blocks % x.cluster == 0 for x in planned)


@pytest.mark.parametrize("gpu", LIMITS)
def test_small_windows_get_the_strip_kernels(gpu):
    x = meta(128, 56, 56, 2, 32)
    calls = calls_of(lambda: with_backward(na2d(x, x, x, 7)), GPUS[gpu])
    assert [call.kernel for call in calls] == ["cuda.strip"] * 2


@pytest.mark.parametrize("gpu", ["RTX 5090", rarely("B200"), rarely("H100 PCIe")])
def test_softmax_over_a_vocabulary_spills_nothing(gpu):
    planned = launches_on(gpu, lambda: [softmax(meta(4096, width)) for width in (32_000, 50_257)])
    assert [resource_usage(x.cubin())["STACK"] for x in planned] == [0, 0]


def attention_with_every_option(dim, dtype=torch.bfloat16, window=7):
    x, extra = meta(2, 40, 40, 2, dim, dtype=dtype), meta(2, 5, 2, dim, dtype=dtype)
    options = {"key_mask": meta(2, 40, 40, dtype=torch.bool), "rpb": None}
    return na2d(x, x, x, window, additional_keys=extra, additional_values=extra, **options)


def double_product():
    matmul(meta(99, 200, dtype=F32), meta(200, 99, dtype=F32), backend="triton.double")


SPREADS = {
    "wide heads": [partial(attention_with_every_option, 256)],
    "float64 dot": [double_product],
    "drawn": [
        *drawn(8),
        double_product,
        *(
            lambda x=x: with_backward(attention_with_every_option(*x))
            for x in [(160,), (128,), (256, F32), (64, torch.bfloat16, 32), (128, F32, 32)]
        ),
    ],
}


@pytest.mark.parametrize(
    ("gpu", "spread"),
    [("A10", "wide heads"), ("B200", "float64 dot"), *(rarely(gpu, "drawn") for gpu in LIMITS)],
)
def test_kernels_compile_and_fit(gpu, spread):
    """In a process of its own, where Triton does not interpret."""
    assert (
        int(run_python(__file__, gpu, spread, TRITON_INTERPRET=None))
        >= len(SPREADS[spread]) // 2 + 1
    )


def check_fit(gpu, launch):
    usage = resource_usage(launch.cubin())
    if isinstance(launch, CudaLaunch):
        name, threads, dynamic = launch.program, launch.threads, launch.shared_bytes
    else:
        metadata = launch.compiled().metadata
        name, threads, dynamic = launch.variant(), 32 * metadata.num_warps, metadata.shared
    reserved = 1024 * (GPUS[gpu].capability >= (9, 0))  # which the tool counts from sm_90
    assert dynamic + max(usage["SHARED"] - reserved, 0) <= LIMITS[gpu][0], (dynamic, usage, name)
    assert usage["REG"] * threads <= 65536, (threads, usage, name)


if __name__ == "__main__":
    launches = launches_on(sys.argv[1], *SPREADS[sys.argv[2]])
    with ThreadPoolExecutor(min(os.cpu_count(), 4)) as pool:
        print(len([*pool.map(partial(check_fit, sys.argv[1]), launches)]))
