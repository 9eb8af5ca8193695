"""What the tests of all packages share."""

import gc
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rafters.bench.accuracy import relative_error, tolerance
from rafters.core import device
from rafters.core.backend import choose
from rafters.core.device import GPUS, Feature, Gpu
from rafters.core.plan import Plan

ROOT = Path(__file__).parents[2]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPILER = "inductor" if DEVICE == "cuda" else "aot_eager"  # C++ for the CPU takes a minute
EXHAUSTIVE = bool(os.environ.get("RAFTERS_TEST_ALL"))
DTYPES = (torch.float32, torch.float16, torch.bfloat16)

H100, A100 = GPUS["H100"], GPUS["A100"]
SMALL_AMPERE = Gpu(0, (8, 6), sm_count=108, threads_per_sm=1536, shared_bytes_per_sm=102400)


_NEEDS = {
    "cuda.cluster": Feature.CLUSTERS,
    "cuda.wgmma": Feature.WGMMA,
    "cuda.fp16x3": Feature.WGMMA,
    "cuda.bf16x6": Feature.WGMMA,
    "cuda.double": Feature.FP64_MMA,
}


def few_or_all(few, everything):
    """The first under `make test`, the second under `make test-all`."""
    return everything if EXHAUSTIVE else few


def rarely(*values):
    """A test parameter that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def current_gpu():
    """As plans see it, which `--as-gpu` changes. None without one."""
    return device.gpu_of(torch.empty(0, device=DEVICE).device)


def has(feature):
    gpu = current_gpu()
    return gpu is not None and gpu.has(feature)


def on_backend(name, *more):
    """A test parameter that skips where the backend cannot run."""
    marks = [pytest.mark.gpu] if name.startswith("cuda") else []
    if (feature := _NEEDS.get(name)) and DEVICE == "cuda":
        marks.append(pytest.mark.skipif(not has(feature), reason=f"needs {feature.value}"))
    return pytest.param(name, *more, marks=marks)


def each(names):
    return pytest.mark.parametrize("backend", [on_backend(name) for name in names])


each_family = each(["cuda", "triton", "torch"])
each_tool = pytest.mark.parametrize("tool", ["memcheck", "racecheck", rarely("synccheck")])
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def peak_of(function):
    """What it returns, and the most bytes of GPU memory that it held at once."""
    gc.collect()  # garbage that is freed during the call would hide as many bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = function()
    return result, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def assert_accurate(result, oracle, torch_result, *, gradient=False):
    """The accuracy that every operator promises. `torch_result` is the "torch" backend's."""
    assert (result.shape, result.dtype) == (oracle.shape, torch_result.dtype)
    bound = tolerance(relative_error(torch_result, oracle), result.dtype, gradient=gradient)
    assert bound < 0.1, "the torch backend is wrong"
    error = relative_error(result, oracle)
    assert error <= bound, f"error {error:.3g} > {bound:.3g} at shape {tuple(result.shape)}"


def assert_same_bits(result, expected):
    """But for which NaN it is."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    result, expected = (x.double().nan_to_num(0.123).view(torch.int64) for x in (result, expected))
    assert (result != expected).sum().item() == 0


def poison_next(like, dtype=None):
    """Leaves NaN where the GPU's caching allocator will put the next tensor of this size."""
    torch.full(like.shape, torch.nan, dtype=dtype or like.dtype, device=like.device)


def launches_of(table, problem, backend="auto"):
    return choose(table, backend, problem).plan(problem).launches


def run_launches(problem, launches, *tensors):
    """For launches that no row of a table would plan."""
    return Plan(problem.device, problem.inputs, problem.results, launches).bind()(*tensors)


def unset_uniform_registers(code):
    """Those that are read before any instruction has written them."""
    written, unset = set(), set()
    for name, operands in re.findall(r"\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]+)([^;]*);", code):
        target = re.match(r"\s*(?:P\w+, )?UR(\d+)\b", operands)
        writes = target and re.match("U|R2UR|S2UR|VOTEU|REDUX", name)
        sources = operands[target.end() :] if writes else operands
        unset |= {int(number) for number in re.findall(r"(?<!gdesc\[)UR(\d+)", sources)} - written
        if writes:
            written |= {int(target[1]), int(target[1]) + (".64" in name or "WIDE" in name)}
    return unset


def child_environment(**changes):
    """For a process that runs this checkout. A variable set to None is removed."""
    paths = [*ROOT.glob("packages/*/src"), Path(__file__).parent, os.environ.get("PYTHONPATH")]
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join(str(p) for p in paths if p), **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def attempt(*command, cwd=None, **environment):
    """The finished process of a command that may fail."""
    return subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=child_environment(**environment),
        capture_output=True,
        text=True,
        timeout=900,
    )


def run(*command, **options):
    """The output of a command that must succeed."""
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def run_python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def to_compile(problems, gpu):
    """The first reaches every kernel. A machine without a GPU has few cores for older GPUs."""
    return problems if EXHAUSTIVE and (gpu == H100 or DEVICE == "cuda") else problems[:1]


def assert_all_compile(script, gpu, table, absent):
    """Given the GPU's name, the script prints each kernel of the table, but for those absent."""
    compiled = run_python(script, gpu, TRITON_INTERPRET=None).split()
    assert compiled == [row.name for row in table if row.name not in ("torch", *absent)]


def assert_compiles_once(script, cache_dir):
    """The script compiles one CUDA kernel, and none when it runs again."""
    logged = (
        "import logging, sys\n"
        "logging.basicConfig(stream=sys.stdout)\n"
        f"logging.getLogger('rafters').setLevel('INFO')\n{script}"
    )
    assert run_python("-c", logged, RAFTERS_CACHE_DIR=cache_dir).count("compiling") == 1
    assert run_python("-c", logged, RAFTERS_CACHE_DIR=cache_dir) == ""


# Freeing is slow under the sanitizer. If autograd's thread is still at it when Python exits, the
# process can abort, as in https://github.com/pytorch/pytorch/issues/190489.
_IN_ONE_THREAD = """
import runpy, sys, torch
with torch.autograd.set_multithreading_enabled(False):
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_sanitized(tool, script, *arguments):
    """The output of a Python script in which this tool of compute-sanitizer finds nothing."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    if tool == "memcheck":  # cuda.bindings asks the driver for functions that it may not have
        command += ["--report-api-errors", "no"]
    command += [sys.executable, "-c", _IN_ONE_THREAD, script, *arguments]
    # Without the caching allocator, each tensor's bounds are known to the tool.
    output = run(*command, PYTORCH_NO_CUDA_MEMORY_CACHING=1)
    assert " 0 errors" in output.replace("(", " ")
    return output
