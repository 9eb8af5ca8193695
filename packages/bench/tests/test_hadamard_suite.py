"""The Hadamard suite's checks and baselines."""

import sys
from dataclasses import replace
from types import ModuleType

import pytest
import scipy.linalg
import torch

from rafters.bench import baselines, runner, suites, timer
from rafters.bench.job import job_of
from rafters.bench.suites.hadamard import rivals
from rafters.linalg import hadamard_matrix, hadamard_rotate


def small(name, implementations=("rafters",), **changes):
    """A series on the CPU, with its first workload cut down."""
    series = next(series for series in suites.SUITES["hadamard"] if series.name == name)
    first = series.workloads[0]
    workloads = (replace(first, parameters={**first.parameters, "shape": [5, 384], **changes}),)
    return replace(series, workloads=workloads, device="cpu", implementations=implementations)


def measurements(series):
    return runner.measure_case(series, series.workloads[0], 1).measurements


def test_the_dense_matrix_is_scipys():
    matrix = rivals.dense(torch.empty(1, 1024))(torch.eye(1024)) * 32
    assert matrix.tolist() == scipy.linalg.hadamard(1024).tolist()


@pytest.mark.parametrize(
    ("changes", "dense"),
    [({}, "ok"), ({"shape": [3, 88]}, "ok"), ({"signs": True, "block_size": 128}, "refused")],
)
def test_rotations_are_checked(changes, dense):
    series = small("models", ("rafters", "dense"), **changes)
    assert [m.status for m in measurements(series)] == ["ok", dense]


def test_the_dense_product_takes_no_turns_with_the_others(monkeypatch):
    groups, interleave = [], timer.interleave

    def spy(timers, samples):
        groups.extend([list(timers)] if timers else [])
        return interleave(timers, samples)

    monkeypatch.setattr(timer, "interleave", spy)
    names = ("rafters", "dense", "copy")
    assert tuple(m.implementation for m in measurements(small("models", names))) == names
    assert groups == [["rafters", "copy"], ["dense"]]


@pytest.mark.gpu
def test_float8_results_are_timed():
    (measurement,) = measurements(replace(small("quantize"), device="cuda"))
    assert (measurement.status, len(measurement.samples)) == ("ok", 1)


@pytest.fixture
def old_sgl_kernel(monkeypatch):
    """Only the last of SGLang's homes exists."""
    library = ModuleType("sgl_kernel")
    library.hadamard_transform = None
    monkeypatch.setitem(sys.modules, "sgl_kernel", library)
    for name in baselines.BASELINES["sglang"].modules[:-1]:
        monkeypatch.setitem(sys.modules, name, None)
    baselines.why_missing.cache_clear()
    yield library
    baselines.why_missing.cache_clear()


@pytest.mark.parametrize(("factor", "status"), [(1, "ok"), (1.1, "wrong")])
def test_a_rival_is_held_to_its_own_base(old_sgl_kernel, factor, status):
    base = hadamard_matrix(12).roll(1, 0)
    old_sgl_kernel.hadamard_transform_12n = lambda x, _: factor * hadamard_rotate(x, base=base)
    (measurement,) = measurements(small("models", ("sglang",)))
    assert measurement.status == status
    assert status == "wrong" or measurement.detail == "sgl_kernel"


@pytest.mark.parametrize("code", ["int8", "float8_e4m3fn"])
def test_the_check_of_a_quantisation(code):
    series = small("quantize", code=code)
    job = job_of(series, series.workloads[0])
    codes, scales = job.call("rafters")(*job.inputs)
    oracle = (job.oracle(),)
    assert job.fault((codes, scales), oracle, True) is None
    assert "scales" in job.fault((codes, scales * 1.1), oracle, True)
    codes.view(torch.int8).view(-1)[codes.float().abs().argmin()] += 3
    assert job.fault((codes, scales), oracle, True) == "1 codes are wrong"
