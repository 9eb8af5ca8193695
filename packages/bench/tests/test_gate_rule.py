"""The gate's decisions, on made-up measurements."""

import random

import pytest

from rafters.bench.gate import scope
from rafters.bench.gate.acceptance import accept
from rafters.bench.gate.report import Report
from rafters.bench.gate.rule import Key, Reading, Rounds, judge

KEY = Key("softmax/models/shape", "rafters")
FORCED = Key("softmax/ladder/shape", "rafters:cuda.warp")


def measurement(value):
    """From a status, from microseconds, or from those of (device, loop, torch's loop)."""
    if isinstance(value, str):
        return Reading("rafters", value, "a | reason")
    device, *loops = (v * 1e-6 for v in (value if isinstance(value, tuple) else [value]))
    samples = [device, device / 10, device * 10]
    return Reading(
        "rafters", "ok", "cuda.warp", samples=samples, eager_samples=loops[:1], pace=loops[1:]
    )


def judged(*stages, key=KEY, factor=1.1):
    """Each stage is (base, head), each side a value or a list of them. All must be asked for."""
    stages, counts = list(stages), [2, 5]

    def measure(keys, rounds):
        assert (keys, rounds) == ([key], counts.pop(0))
        sides = (s if isinstance(s, list) else [s] * rounds for s in stages.pop(0))
        return {key: Rounds(*([measurement(value) for value in side] for side in sides))}

    comparisons = judge([key], measure, factor)
    assert not stages
    return comparisons


def report(comparisons, suites=("softmax",)):
    return Report("b" * 40, "c" * 40, list(suites), "on a GPU", comparisons, [])


@pytest.mark.parametrize(
    ("stages", "outcome", "code"),
    [
        ([(100, 102.9)], "same", 0),
        ([(100, 103.1), (100, 109.9)], "same", 0),
        ([(100, 103.1), (100, 110.1)], "slower", 1),
        ([(100, 200), (100, 100)], "same", 0),  # the screening has no say in the verdict
        ([(100, [150, 101])], "same", 0),  # each side counts with its best process
        ([(100, 120), ([130, 130, 100, 130, 130], 120)], "slower", 1),
        ([(1, 1.19)], "same", 0),  # under 0.2 us
        ([(1, 1.21), (1, 1.21)], "slower", 1),
        ([(100, 80)], "faster", 0),
        ([(100, "wrong")], "wrong", 1),
        ([(100, [100, "wrong"])], "wrong", 1),
        ([(100, 120), (100, [100, "failed"])], "failed", 1),
        ([(100, "refused")], "missing", 1),
        ([("refused", "wrong")], "wrong", 1),
        ([("wrong", "wrong")], "undecided", 2),
        ([(100, [])], "undecided", 2),
        ([([], 100)], "undecided", 2),
        ([(100, 120), ("failed", 120)], "undecided", 2),
        ([("wrong", 100)], "skipped", 2),  # nothing at all was compared
        ([("refused", "refused")], "skipped", 2),
    ],
)
def test_outcome(stages, outcome, code):
    comparisons = judged(*stages)
    assert [c.outcome for c in comparisons] == [outcome]
    assert report(comparisons).verdict == code


def test_a_mended_kernel_passes():
    assert report(judged(("wrong", 100)) + judged((100, 100))).verdict == 0


def test_a_tighter_factor():
    assert judged((100, 106), (100, 106), factor=1.05)[0].outcome == "slower"
    assert judged((100, 102), (100, 102), factor=1.01)[0].outcome == "slower"


def test_eager_time_is_a_case_of_its_own():
    comparisons = judged(((4, 10, 8), (4, 12, 8)), ((4, 10, 8), (9, 12, 8)))
    assert {c.name: c.outcome for c in comparisons} == {
        "softmax/models/shape": "same",
        "softmax/models/shape/eager": "slower",
    }


@pytest.mark.parametrize(
    ("base", "head", "seconds"),
    [
        ((4, 10, 8), (4, 15, 12), 10e-6),  # the host slowed down
        ((4, 15, 12), (4, 12, 8), 18e-6),  # the host sped up, which must not hide a slowdown
        ((50, 51, 12), (50, 51, 8), 51e-6),  # the loop waits for the GPU, whatever the host does
    ],
)
def test_a_loop_is_judged_at_the_pace_of_the_base(base, head, seconds):
    stages = [(base, head)] * (2 if seconds > base[1] * 1.1e-6 else 1)
    assert judged(*stages)[1].head == pytest.approx(seconds)


def test_a_forced_kernel_need_not_serve_every_shape():
    assert judged(("refused", "refused"), key=FORCED) == []
    assert report([]).verdict == 2
    assert report([], suites=[]).verdict == 0


@pytest.mark.parametrize(("slowdown", "failures"), [(1, range(5)), (1.2, range(198, 201))])
def test_noise_between_processes(slowdown, failures):
    """Of 200 gates over 30 cases, on a machine where every fifth time is up to 30% too long."""
    noise = random.Random(0)
    keys = [Key(str(i), "rafters") for i in range(30)]

    def side(microseconds, rounds):
        spikes = (noise.uniform(1, 1.3) if noise.random() < 0.2 else 1 for _ in range(rounds))
        return [measurement(microseconds * spike * noise.gauss(1, 0.01)) for spike in spikes]

    def measure(chosen, rounds):
        heads = {key: 100 * slowdown if key is keys[0] else 100 for key in chosen}
        return {key: Rounds(side(100, rounds), side(heads[key], rounds)) for key in chosen}

    assert sum(report(judge(keys, measure)).verdict == 1 for _ in range(200)) in failures


@pytest.mark.parametrize(
    ("message", "head", "outcome", "remark"),
    [
        ("Subject\n\nAccept-Slowdown: softmax/ladder/*/cuda.warp is exact", 120, "accepted", ""),
        ("* Squashed\r\n  accept-slowdown: `*/cuda.warp`: is exact\r\nMore", 120, "accepted", ""),
        ("Accept-Slowdown: softmax/* is exact", "refused", "accepted", ""),
        ("Accept-Slowdown: softmax/*\nis exact", 120, "slower", "a reason must follow"),
        ("Accept-Slowdown: softmax/models/* is exact", 120, "slower", "matches no slowdown"),
        ("Accept-Slowdown: * is exact", "wrong", "wrong", "matches no slowdown"),
        ("Accept-Slowdown: * is exact", "failed", "failed", "matches no slowdown"),
        ("Say what Accept-Slowdown: * does", 120, "slower", ""),
    ],
)
def test_acceptance(message, head, outcome, remark):
    stages = [(100, head)] * (2 if head == 120 else 1)
    comparisons, remarks = accept(judged(*stages, key=FORCED) + judged((4, 4)), {"d" * 40: message})
    assert comparisons[0].outcome == outcome
    assert [remark in line for line in remarks] == [True] * bool(remark)
    assert report(comparisons).verdict == (outcome != "accepted")
    assert ("by dddddddd: is exact)" in report(comparisons).to_markdown()) == (
        outcome == "accepted"
    )


def test_the_table_leads_with_what_failed():
    comparisons = judged((4, 4)) + judged((16, 20), (16, 20), key=FORCED) + judged((5, "wrong"))
    shown, folded = report(comparisons).to_markdown().split("<details>")
    assert shown.startswith("## Performance gate: regression\n")
    assert "softmax on a GPU: 1 wrong, 1 slower, 1 same." in shown
    assert [line for line in shown.splitlines() if line.startswith("| `")] == [
        "| `softmax/models/shape` | cuda.warp | **wrong** (a \\| reason) | 5.00 |  |  |",
        "| `softmax/ladder/shape/cuda.warp` | cuda.warp | **slower** | 16.0 | 20.0 | +25.0% |",
    ]
    assert "| same | 4.00 | 4.00 | +0.0% |" in folded


PACKAGES = {
    "softmax": "rafters.softmax",
    "matmul": "rafters.linalg.matmul",
    "hadamard": "rafters.linalg.hadamard",
}


@pytest.mark.parametrize(
    ("path", "suites"),
    [
        ("packages/softmax/src/rafters/softmax/cuda/tile.cuh", ["softmax"]),
        ("packages/linalg/src/rafters/linalg/matmul/ops.py", ["matmul"]),
        ("packages/linalg/src/rafters/linalg/__init__.py", ["matmul", "hadamard"]),
        ("packages/core/src/rafters/core/launch.py", list(PACKAGES)),
        ("packages/softmax2/src/rafters/softmax2/new.py", list(PACKAGES)),
        ("packages/bench/src/rafters/bench/timer.py", []),
        ("packages/softmax/tests/test_kernels.py", []),
        ("docs/softmax.md", []),
    ],
)
def test_affected_suites(path, suites):
    assert scope.affected(scope.measured_files([path]), PACKAGES) == suites
