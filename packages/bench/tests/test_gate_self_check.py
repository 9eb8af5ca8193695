"""How the gate judges a change to the benchmarks, on made-up measurements."""

import pytest

from rafters.bench.gate import scope, self_check
from rafters.bench.gate.acceptance import accept
from rafters.bench.gate.report import Report
from rafters.bench.gate.rule import Key, Reading, Rounds

KEY = Key("softmax/models/shape", "rafters")


def judged(*stages, is_unedited=True):
    """Each stage is what the two benchmarks give: a status, or seconds. All must be asked for."""
    stages = list(stages)

    def reading(value):
        if isinstance(value, str):
            return Reading("rafters", value)
        return Reading("rafters", "ok", samples=[value])

    def measure(keys, rounds):
        assert keys == [KEY]
        return {KEY: Rounds(*([reading(value)] * rounds for value in stages.pop(0)))}

    comparisons = self_check.judge([KEY], {KEY} if is_unedited else set(), measure)
    assert not stages
    return comparisons


def verdict(comparisons):
    return Report("b", "c", ["softmax"], "", comparisons, []).verdict


@pytest.mark.parametrize(
    ("stages", "is_unedited", "outcome", "code"),
    [
        ([(1, 1.4)], True, "same", 0),
        ([(1, 2), (1, 1)], True, "same", 0),
        ([(1, 2), (1, 2)], True, "mistimed", 1),
        ([(1, 0.5), (1, 0.5)], True, "mistimed", 1),
        ([(1, "failed")], True, "failed", 1),
        ([(1, "wrong")], True, "wrong", 1),
        ([(1, "refused")], True, "missing", 1),
        ([(1, 0.01)], False, "new", 0),
        ([("failed", 1)], False, "new", 0),
        ([("failed", "failed")], False, "failed", 1),
    ],
)
def test_outcome(stages, is_unedited, outcome, code):
    comparisons = judged(*stages, is_unedited=is_unedited)
    assert [(c.name, c.outcome) for c in comparisons] == [(f"{KEY.workload}/benchmark", outcome)]
    assert verdict(comparisons) == code


def test_a_refused_workload_is_left_out():
    assert judged(("refused", "refused")) == []


def test_a_deliberate_change_of_method_can_be_accepted():
    message = "Accept-Slowdown: */benchmark the data is cold now"
    assert verdict(accept(judged((1, 2), (1, 2)), {"d" * 40: message})[0]) == 0


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"quick": True, "implementations": ["rafters", "torch", "quack"]}, {}),
        ({"parameters": {"k": 4}}, {"a": "k from 8 to 4"}),
        ({"eager": False}, {"a": "eager from true to false"}),
        ({"implementations": ["rafters"]}, {"a": "torch dropped"}),
    ],
)
def test_edits(changes, expected):
    old = {"parameters": {"k": 8}, "eager": True, "implementations": ["rafters", "torch"]}
    found = self_check.edits({"a": old, "b": old}, {"a": old | changes, "c": old})
    assert found == expected | {"b": "removed"}


@pytest.mark.parametrize(
    ("path", "suites"),
    [
        ("bench/src/rafters/bench/timer.py", ["softmax", "topk"]),
        ("bench/src/rafters/bench/suites/topk/job.py", ["topk"]),
        ("softmax/src/rafters/softmax/ops.py", []),
    ],
)
def test_checked_suites(path, suites):
    files = scope.benchmark_files([f"packages/{path}"])
    assert scope.benchmarked(files, ["softmax", "topk"]) == suites
