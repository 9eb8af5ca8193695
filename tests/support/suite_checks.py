"""What the tests of several benchmark suites ask of a workload."""

from rafters.bench import runner
from rafters.bench.job import job_of
from rafters.bench.judge import Judge


def assert_timed_and_checked(series, workload, monkeypatch):
    """Everyone gets a time, and ours is found wrong once its first input is flipped."""
    case = runner.measure_case(series, workload, 1)
    assert {(m.status, len(m.samples)) for m in case.measurements} == {("ok", 1)}

    job = job_of(series, workload)
    judge, right = Judge(job), job.call("rafters")
    assert judge.examine("rafters")[0].status == "ok"
    monkeypatch.setattr(job, "call", lambda _: lambda first, *rest: right(first.flip(0), *rest))
    assert judge.examine("rafters")[0].status == "wrong"
