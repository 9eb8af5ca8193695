"""Calls drawn at random, so that speed is also judged on shapes that nobody chose."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from rafters.bench.workload import Device, Series, Workload

MAX_DRAWS = 10_000
_LAUNCH_SECONDS = 2e-6


@dataclass(frozen=True)
class Distribution:
    template: Series
    draw: Callable[[random.Random, Device], Workload | None]
    """None if the sizes that it drew break a limit. For the CPU the limits are far lower."""

    def series(self, device: Device, count: int, seed: int) -> Series:
        """The first draws of a seed are the same whatever the count."""
        rng = random.Random(f"{self.template.suite} {seed}")
        workloads: list[Workload] = []
        while len(workloads) < count:
            if workload := self.draw(rng, device):
                workloads.append(replace(workload, label=f"{len(workloads) + 1}-{workload.label}"))
        return replace(
            self.template,
            title=f"{self.template.title}, seed {seed}",
            workloads=tuple(workloads),
            device=device,
            seed=seed,
        )


def launch_and_copy(workload: Workload, copy_rate: float) -> float:
    """A floor for an operator that is bound by memory."""
    return _LAUNCH_SECONDS + workload.bytes / copy_rate


def log_uniform(rng: random.Random, low: int, high: int) -> int:
    """Both ends can be drawn."""
    return max(low, min(int(math.exp(rng.uniform(math.log(low), math.log(high + 1)))), high))


def size(rng: random.Random, low: int, high: int) -> int:
    """Log-uniform. Half are rounded down to a multiple of 8, if that is still in range."""
    drawn = log_uniform(rng, low, high)
    rounded = drawn // 8 * 8
    return rounded if rng.random() < 0.5 and rounded >= low else drawn
