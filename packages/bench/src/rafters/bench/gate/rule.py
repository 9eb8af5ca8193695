"""Decides which cases got slower.

Times differ more between processes than within one, and noise only adds time. So each side counts
with its best process, and the rounds that made a case a suspect have no say in its verdict.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from operator import truediv
from statistics import median
from typing import NamedTuple

from rafters.bench.results import Measurement
from rafters.bench.workload import OURS, backend_of

SCREENING_ROUNDS = 2
SCREENING_FACTOR = 1.03
DECIDING_ROUNDS = 5
FACTOR = 1.10
FLOOR_SECONDS = 0.2e-6
_HOST_BOUND = 1.2  # a loop that takes this many times its device time


class Key(NamedTuple):
    workload: str
    implementation: str


@dataclass
class Reading(Measurement):
    pace: list[float] = field(default_factory=list)
    """For each eager sample, one of a loop of plain torch calls."""


class Rounds(NamedTuple):
    """One reading from each process that got as far as this case."""

    base: list[Reading]
    head: list[Reading]


class Outcome(StrEnum):
    WRONG = "wrong"
    FAILED = "failed"
    MISSING = "missing"
    SLOWER = "slower"
    MISTIMED = "mistimed"
    UNDECIDED = "undecided"
    ACCEPTED = "accepted"
    FASTER = "faster"
    SKIPPED = "skipped"
    NEW = "new"
    SAME = "same"


REGRESSIONS = (Outcome.WRONG, Outcome.FAILED, Outcome.MISSING, Outcome.SLOWER, Outcome.MISTIMED)


@dataclass(frozen=True)
class Comparison:
    key: Key
    eager: bool
    outcome: Outcome
    base: float | None = None
    head: float | None = None
    kernel: str = ""
    remark: str = ""
    of_benchmark: bool = False
    """It compares the two commits' benchmarks, both on the head's kernels."""

    @property
    def name(self) -> str:
        """The workload's, then the kernel's if one was forced, then what kind of case it is."""
        workload, implementation = self.key
        forced = [backend_of(implementation)] * (implementation != OURS)
        kinds = ["eager"] * self.eager + ["benchmark"] * self.of_benchmark
        return "/".join([workload, *forced, *kinds])


Measure = Callable[[Sequence[Key], int], dict[Key, Rounds]]


def judge(keys: Sequence[Key], measure: Measure, factor: float = FACTOR) -> list[Comparison]:
    """`measure` takes that many new rounds of those cases."""
    screened = _compare_all(measure(keys, SCREENING_ROUNDS), factor)
    suspects = [c for c in screened if _exceeds(c.head, c.base, min(factor, SCREENING_FACTOR))]
    if not suspects:
        return screened
    again = measure(list(dict.fromkeys(c.key for c in suspects)), DECIDING_ROUNDS)
    return [_decide(c, again[c.key], factor) if c in suspects else c for c in screened]


def _compare_all(taken: dict[Key, Rounds], factor: float) -> list[Comparison]:
    comparisons = []
    for key, rounds in taken.items():
        is_refused = all({m.status for m in side} == {"refused"} for side in rounds)
        if is_refused and key.implementation != OURS:
            continue  # a forced kernel serves only some shapes
        comparisons.append(compare(key, rounds, False, factor))
        if comparisons[-1].head and all(_eager_times(rounds)):
            comparisons.append(compare(key, rounds, True, factor))
    return comparisons


def _decide(suspect: Comparison, rounds: Rounds, factor: float) -> Comparison:
    verdict = compare(suspect.key, rounds, suspect.eager, factor)
    is_open = verdict.outcome is Outcome.SKIPPED
    return replace(verdict, outcome=Outcome.UNDECIDED) if is_open else verdict


def compare(key: Key, rounds: Rounds, eager: bool, factor: float) -> Comparison:
    base, head = _eager_times(rounds) if eager else _device_times(rounds)
    kernels = dict.fromkeys(m.detail for m in rounds.base + rounds.head if m.status == "ok")
    kernel = " to ".join(kernels)

    def result(outcome: Outcome, remark: str = "") -> Comparison:
        return Comparison(key, eager, outcome, base, head, kernel, remark)

    if fault := next((m for m in rounds.head if m.is_fault), None):
        head = None  # even if other rounds were right
        if base is None and any(m.is_fault for m in rounds.base):
            return result(Outcome.UNDECIDED, f"{fault.status} on both sides: {fault.detail}")
        return result(Outcome(fault.status), fault.detail)
    if not rounds.base or not rounds.head:
        return result(Outcome.UNDECIDED, "not reached, after too many crashes")
    if base is None:
        return result(Outcome.SKIPPED, f"base {rounds.base[0].status}: {rounds.base[0].detail}")
    if head is None:
        return result(Outcome.MISSING, rounds.head[0].detail)
    if _exceeds(head, base, factor):
        return result(Outcome.SLOWER)
    return result(Outcome.FASTER if _exceeds(base, head, factor) else Outcome.SAME)


def _device_times(rounds: Rounds) -> list[float | None]:
    """Each side's smallest median."""
    return [min(filter(None, (r.seconds for r in side)), default=None) for side in rounds]


def _eager_times(rounds: Rounds) -> list[float | None]:
    """A shared host changes speed by half from moment to moment, and so does a loop that it bounds.

    So each sample is divided by the torch loop timed right after it. The ratios are turned back
    into seconds at one pace for both sides.
    """
    base, head = ([r for r in side if r.eager_samples] for side in rounds)
    waits_for_gpu = any(min(r.eager_samples) < _HOST_BOUND * (r.seconds or 0) for r in base)
    if not base or waits_for_gpu or not all(r.pace for r in base + head):
        return [min((min(r.eager_samples) for r in side), default=None) for side in (base, head)]
    pace = median(sample for r in base for sample in r.pace)
    return [
        min((pace * median(map(truediv, r.eager_samples, r.pace)) for r in side), default=None)
        for side in (base, head)
    ]


def _exceeds(seconds: float | None, other: float | None, factor: float) -> bool:
    if seconds is None or other is None:
        return False
    return seconds > other * factor and seconds - other >= FLOOR_SECONDS
