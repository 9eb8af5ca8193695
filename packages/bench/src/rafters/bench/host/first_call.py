"""Times each operator's first call, in a new process that has started CUDA and has empty caches."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from rafters.bench import runner
from rafters.bench.baselines import summary, why_missing
from rafters.bench.host.calls import SMALL_CALLS, USUAL
from rafters.bench.results import Case, Measurement, Run, SeriesResult
from rafters.bench.workload import FIRST_CALL, OURS
from rafters.core import precompile

JIT, AOT = f"{OURS}:JIT", f"{OURS}:AOT"
_CACHES = (
    "RAFTERS_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "CUDA_CACHE_PATH",  # the driver's, which NVRTC also uses
)


def measure(containing: str = "") -> Run:
    cases = []
    for operator, small in SMALL_CALLS.items():
        if containing in operator:
            names = (JIT, AOT, "torch", "torch.compile", *small.rivals)
            shapes = {"shapes": [list(shape) for shape in small.shapes(USUAL)]}
            taken = [_measurement(operator, name) for name in names]
            cases.append(Case(operator, shapes, 0, 0, None, False, taken))
    return runner.run_of(
        [SeriesResult(FIRST_CALL, "forward", "First call", "GB/s", None, cases)], ()
    )


def _measurement(operator: str, name: str) -> Measurement:
    if name in SMALL_CALLS[operator].rivals and (reason := why_missing(name)):
        return Measurement(name, "missing", reason)
    with tempfile.TemporaryDirectory() as caches:
        try:
            if name == AOT:
                _in_new_process(_precompile, caches, operator)
            seconds = _in_new_process(_first_call, caches, operator, name)
        except Exception as error:  # one implementation's failure must not cost the whole run
            return Measurement(name, "failed", summary(error))
    return Measurement(name, "ok", samples=[round(seconds, 6)])


def _in_new_process(function: Callable[..., Any], caches: str, *arguments: str) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # imports are not timed, and take seconds
    with ProcessPoolExecutor(1, context, _use_caches, (caches,)) as process:
        return process.submit(function, *arguments).result()


def _use_caches(folder: str) -> None:
    os.environ.update(dict.fromkeys(_CACHES, folder), RAFTERS_NO_COMPILE="0")


def _precompile(operator: str) -> None:
    with precompile():
        SMALL_CALLS[operator].ours("auto")(*SMALL_CALLS[operator].inputs(USUAL, "meta"))


def _first_call(operator: str, name: str) -> float:
    small = SMALL_CALLS[operator]
    inputs, call = small.inputs(USUAL, "cuda"), small.ours("auto")
    if name == AOT:
        os.environ["RAFTERS_NO_COMPILE"] = "1"
    elif name in small.rivals:
        call, _ = small.rivals[name], why_missing(name)  # which imports it
    elif name != JIT:
        inputs = tuple(map(small.counterpart_layout or torch.detach, inputs))
        call = small.counterpart(inputs[0])
        call = call if name == "torch" else torch.compile(call)
    torch.cuda.synchronize()
    start = time.perf_counter()
    call(*inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start
