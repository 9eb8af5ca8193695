"""Who gets a time, and how times are taken."""

import gc
import time
import weakref
from dataclasses import replace

import pytest
import torch

from rafters.bench import baselines, judge, runner, suites, timer
from rafters.bench.environment import source_hash
from rafters.bench.fingerprint import fingerprint
from rafters.bench.suites.softmax.job import Job

(CPU,) = suites.select(["softmax"], "cpu", containing="128x256")


def measured(*implementations):
    run = runner.measure([replace(CPU, implementations=implementations)], samples=3)
    return run, run.series[0].cases[0]


def test_a_right_result_is_timed():
    run, case = measured("rafters", "torch", "copy")
    ours = case.of("rafters")
    assert (ours.status, ours.detail, len(ours.samples)) == ("ok", "torch", 3)
    assert 0 < ours.error < 1e-6
    assert ours.work == case.ceiling.work == 2 * 128 * 256 * 4
    assert case.speedup(ours) == pytest.approx(case.of("torch").seconds / ours.seconds)
    assert run.faults() == []


@pytest.mark.parametrize(
    ("call", "status"), [(torch.zeros_like, "wrong"), (lambda x: 1 / 0, "failed")]
)
def test_a_faulty_baseline_has_no_time(monkeypatch, call, status):
    monkeypatch.setitem(baselines.BASELINES, "quack", baselines.BASELINES["torch"])
    monkeypatch.setattr(judge, "why_missing", baselines.why_missing.__wrapped__)
    monkeypatch.setattr(Job, "_quack", lambda _: call)
    run, case = measured("rafters", "quack")
    assert (case.of("quack").status, case.of("quack").samples) == (status, [])
    assert case.best_baseline is None
    assert run.faults() == []


def test_a_missing_baseline_names_its_package(monkeypatch):
    monkeypatch.setitem(
        baselines.BASELINES, "other", baselines.Baseline("other-kernels", ("nowhere",))
    )
    missing = measured("other")[1].of("other")
    assert missing.status == "missing"
    assert "other-kernels" in missing.detail


def test_our_own_wrong_result_is_a_fault(monkeypatch):
    monkeypatch.setattr(Job, "_ours", lambda *_: torch.zeros_like)
    (fault,) = measured("rafters")[0].faults()
    assert fault.startswith("softmax/cpu/128x256-float32: rafters wrong")


def test_a_refusal_is_no_fault():
    run, case = measured("rafters:cuda.warp")
    assert case.measurements[0].status == "refused"
    assert run.faults() == []


def test_timers_take_turns():
    ticks = iter(range(16))

    class Counter:
        def sample(self):
            return next(ticks)

    taken = timer.interleave({"a": Counter(), "b": Counter()}, 8)
    assert [x // 2 for x in taken["a"]] == [x // 2 for x in taken["b"]] == [*range(8)]
    assert {x % 2 for x in taken["a"]} == {0, 1}


def test_a_very_slow_sample_takes_fewer_turns(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Loop(float):
        def sample(self):
            now[0] += self
            return self / 1000

    taken = timer.interleave({"fast": Loop(0.01), "slow": Loop(0.6)}, 15)
    assert [len(samples) for samples in taken.values()] == [15, 3]


def test_wall_time_is_per_call():
    wall = timer.WallTimer(lambda _: time.sleep(0.002), (torch.ones(1),))
    assert 0.002 <= min(wall.sample() for _ in range(5)) < 0.006


@pytest.mark.gpu
def test_inputs_and_results_rotate():
    addresses = []

    def call(x):
        y = x.neg()
        if torch.cuda.is_current_stream_capturing():
            addresses.append((x.data_ptr(), y.data_ptr()))
        return y

    copies = [(torch.randn(1 << 16, device="cuda"),) for _ in range(8)]
    assert timer.DeviceTimer(call, copies).sample() > 5e-7
    inputs, results = map(set, zip(*addresses, strict=True))
    assert len(inputs) == 8
    assert len(results) >= 8


@pytest.mark.gpu
def test_a_graph_keeps_alive_what_its_call_holds():
    factor = torch.ones(4, device="cuda")
    alive, device_timer = weakref.ref(factor), timer.DeviceTimer(factor.mul, [(factor + 1,)])
    del factor
    assert alive() is not None
    assert device_timer.sample() > 0


def test_long_calls_free_their_inputs_without_the_garbage_collector(monkeypatch):
    """The next workload may need all of that memory."""
    inputs = []

    def long_timer(call, rotation):
        inputs.append(weakref.ref(rotation[0][0]))
        return timer.DeviceTimer(call, rotation)

    monkeypatch.setattr(timer, "_device_seconds", lambda *_: 1.0)
    monkeypatch.setattr(runner, "_timer_of", long_timer)
    (series,) = suites.select(["topk"], "cpu", containing="causal")
    gc.disable()
    try:
        runner.measure_case(series, series.workloads[0], 1)
        assert [x() is None for x in inputs] == [True, True]
    finally:
        gc.enable()


def test_workload_names_are_unique():
    names = [s.name_of(w) for suite in suites.SUITES.values() for s in suite for w in s.workloads]
    assert len(names) == len(set(names))


def test_source_hash_covers_kernels_but_not_the_bench(tmp_path):
    def after_writing(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return source_hash([tmp_path])

    first = after_writing("softmax/warp.cu", "a")
    assert after_writing("bench/cli.py", "a") == first
    assert after_writing("softmax/warp.cu", "b") != first


def test_an_error_is_summarised_in_one_plain_line():
    assert baselines.summary(OSError("\n\x1b[91mno\x1b[0m room\nmore")) == "OSError: no room"


@pytest.mark.parametrize(
    ("file", "outdated"),
    [
        ("core/launch.py", list(suites.SUITES)),
        ("selection/cuda/warp.cu", ["topk"]),
        ("linalg/matmul/ops.py", ["matmul"]),
        ("linalg/__init__.py", ["hadamard", "matmul"]),
        ("softmax2/ops.py", []),
        ("bench/timer.py", []),
    ],
)
def test_a_suites_hash_covers_its_package_and_core(file, outdated):
    changed = [s for s in suites.SUITES if fingerprint({file: b"a"}, s) != fingerprint({}, s)]
    assert changed == outdated


def test_an_unchecked_case_needs_no_oracle(monkeypatch):
    monkeypatch.delattr(Job, "oracle")
    ours = runner.measure_case(CPU, CPU.workloads[0], 1, check=False).of("rafters")
    assert (ours.status, ours.detail, ours.error, len(ours.samples)) == ("ok", "torch", None, 1)
