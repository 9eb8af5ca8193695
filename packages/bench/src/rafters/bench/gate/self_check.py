"""Judges a change to the benchmarks themselves, which the next change will be measured with.

The head's kernels run under the base's benchmarks and under the head's. The latter must work, and
give about the same time for each workload that is defined as before.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rafters.bench.gate import rule
from rafters.bench.gate.rule import Comparison, Key, Measure, Outcome, Rounds

Definition = Mapping[str, Any]
"""Of a workload, as `worker.describe` gives it."""

_FACTOR = 1.5  # far beyond noise: this looks for a broken timer, not for a slowdown
_WORK = ("device", "bytes", "flops", "eager", "eager_calls")


def edits(base: Mapping[str, Definition], head: Mapping[str, Definition]) -> dict[str, str]:
    """By name, how each workload was edited, or that it was removed."""
    found = {n: _edit(old, head[n]) if n in head else "removed" for n, old in base.items()}
    return {name: edit for name, edit in found.items() if edit}


def _edit(old: Definition, new: Definition) -> str:
    before, after = ({**d["parameters"], **{k: d.get(k) for k in _WORK}} for d in (old, new))
    changes = [
        f"{name} from {json.dumps(before.get(name))} to {json.dumps(after.get(name))}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    dropped = [name for name in old["implementations"] if name not in new["implementations"]]
    return "; ".join([*changes, *(f"{name} dropped" for name in dropped)])


def judge(keys: Sequence[Key], unedited: set[Key], measure: Measure) -> list[Comparison]:
    """For `measure`, the two sides are the two benchmarks."""

    def compare_all(chosen: Sequence[Key], rounds: int) -> dict[Key, Comparison]:
        taken = measure(chosen, rounds) if chosen else {}
        return {key: _compare(key, taken[key], key in unedited) for key in taken}

    found = compare_all(keys, 1)
    suspects = [key for key, c in found.items() if c.outcome is Outcome.MISTIMED]
    found |= compare_all(suspects, rule.DECIDING_ROUNDS)
    # Neither gives a time to a kernel that refuses the workload.
    return [c for c in found.values() if c.outcome is not Outcome.SKIPPED]


def _compare(key: Key, rounds: Rounds, is_unedited: bool) -> Comparison:
    if not (is_unedited and rounds.base):
        rounds = Rounds([rule.Reading(key.implementation, "refused")], rounds.head)
    found = replace(rule.compare(key, rounds, False, _FACTOR), of_benchmark=True)
    if found.outcome in (Outcome.SLOWER, Outcome.FASTER):
        return replace(found, outcome=Outcome.MISTIMED, remark="the same kernel gets another time")
    if found.outcome is Outcome.SKIPPED and found.head:
        return replace(found, outcome=Outcome.NEW, remark="")
    return found
