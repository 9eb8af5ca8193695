"""Timers. Each `sample()` gives the seconds per call of one short run."""

import functools
import itertools
import math
import random
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

import torch

from rafters.core.integers import ceil_div, clamp, round_up

Inputs = tuple[torch.Tensor, ...]
Result = torch.Tensor | tuple[torch.Tensor, ...]
Call = Callable[..., Result]
Key = TypeVar("Key")

MAX_COPIES = 64
_L2_MULTIPLE = 4
_SAMPLE_SECONDS = 2e-3
_MAX_CALLS = 256
_LONG_SECONDS = 5e-2  # beside such a call, the host's delay in submitting it does not show
_ENOUGH_SAMPLES, _ENOUGH_SECONDS = 3, 1.0


class Timer(Protocol):
    def sample(self) -> float: ...


def tensors_of(result: Result) -> tuple[torch.Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def inputs_for(call: Call, inputs: Inputs) -> Inputs:
    """Copies, if it would spoil them for the others."""
    return tuple(x.clone() for x in inputs) if hasattr(call, "overwrites_inputs") else inputs


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capturable_stream(device: str) -> AbstractContextManager[object]:
    """A backward runs on its forward's stream, and a graph cannot capture the default one."""
    return torch.cuda.stream(_side_stream()) if device == "cuda" else nullcontext()


def copies_to_outrun_cache(bytes_per_call: int, device: torch.device) -> int:
    """How many sets of inputs and outputs it takes for no call to find its data in L2."""
    if device.type != "cuda":
        return 1
    l2_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    return ceil_div(_L2_MULTIPLE * l2_bytes, bytes_per_call)


def interleave(timers: Mapping[Key, Timer], samples: int) -> dict[Key, list[float]]:
    """Samples in turns, so that a drift in clocks or load falls on all alike.

    Each turn has a new order: at the power limit, a timer's clocks depend on the one before it.
    Very slow ones drop out early.
    """
    taken: dict[Key, list[float]] = {key: [] for key in timers}
    spent, order = dict.fromkeys(timers, 0.0), random.Random(0)
    for turn in range(samples):
        for key, timer in order.sample([*timers.items()], len(timers)):
            if turn < _ENOUGH_SAMPLES or spent[key] < _ENOUGH_SECONDS:
                start = time.perf_counter()
                taken[key].append(timer.sample())
                spent[key] += time.perf_counter() - start
    return taken


def _rotate(call: Call, copies: Sequence[Inputs], count: int) -> torch.Tensor:
    """Holds each result for a turn, so that their addresses rotate too. Returns a last one."""
    results: deque[Result] = deque(maxlen=len(copies))
    for inputs in itertools.islice(itertools.cycle(copies), count):
        results.append(call(*inputs))
    return tensors_of(results[-1])[0]


def _device_seconds(run: Callable[[], object], is_long: bool) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if not is_long:
        run()  # keeps the GPU busy while the host submits the run that counts
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


class DeviceTimer:
    """GPU time: events around a replayed graph of calls, or around plain calls if they are long or
    wait for the GPU."""

    def __init__(self, call: Call, copies: Sequence[Inputs]) -> None:
        self._count, self._is_long = len(copies), False
        self._run: Callable[[], object] = functools.partial(_rotate, call, copies, self._count)
        self._run()
        estimate = self.sample()
        self._is_long = estimate > _LONG_SECONDS
        if not self._is_long and not hasattr(call, "synchronizes"):
            calls = clamp(math.ceil(_SAMPLE_SECONDS / estimate), 1, _MAX_CALLS)
            self._count = round_up(calls, len(copies))
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=_side_stream()):
                last = _rotate(call, copies, self._count)
            last.zero_()
            graph.replay()
            if not (last.view(torch.int8) if last.itemsize == 1 else last).any():  # for float8
                raise RuntimeError("its kernels do not run on the current stream")
            self._run = graph.replay
            self._held = call, copies  # the graph has only the addresses of their tensors

    def sample(self) -> float:
        return _device_seconds(self._run, self._is_long) / self._count


class Rested:
    """A timer that idles before each sample."""

    def __init__(self, timer: Timer, seconds: float) -> None:
        self._timer, self._seconds = timer, seconds

    def sample(self) -> float:
        time.sleep(self._seconds)
        return self._timer.sample()


class Sustained:
    """A timer that runs for a while before each sample, and as long for it. So the clocks are those
    of its own power draw, and not of the previous timer's."""

    def __init__(self, timer: Timer, seconds: float) -> None:
        self._timer, self._seconds = timer, seconds

    def sample(self) -> float:
        self._mean()
        return self._mean()

    def _mean(self) -> float:
        end, taken = time.perf_counter() + self._seconds, [self._timer.sample()]
        while time.perf_counter() < end:
            taken.append(self._timer.sample())
        return sum(taken) / len(taken)


class WallTimer:
    """Wall time of a Python loop, which includes the host's cost of each call."""

    def __init__(self, call: Call, inputs: Inputs, calls: int | None = None) -> None:
        self._call, self._inputs, self._count = call, inputs, 3
        self.sample()
        fitting = clamp(math.ceil(5 * _SAMPLE_SECONDS / self.sample()), 1, 4 * _MAX_CALLS)
        self._count = calls or fitting

    def sample(self) -> float:
        return wall_seconds(self._call, [self._inputs] * self._count)


def wall_seconds(call: Call, sequence: Sequence[Inputs]) -> float:
    """Per call, of a loop over these inputs."""
    drain = torch.cuda.synchronize if sequence[0][0].is_cuda else torch.cpu.synchronize
    drain(sequence[0][0].device)
    start = time.perf_counter()
    for inputs in sequence:
        call(*inputs)
    drain(sequence[0][0].device)
    return (time.perf_counter() - start) / len(sequence)
