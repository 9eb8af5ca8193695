"""The suites reach every operator's backward and attention's options, and check them."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness import DEVICE
from rafters.bench import runner, suites, tables
from rafters.bench.job import job_of
from rafters.bench.judge import Judge
from suite_checks import assert_timed_and_checked

SMALL = {
    "softmax/variants_backward": {"shape": [3, 70]},
    "hadamard/backward": {"shape": [3, 256]},
    "matmul/backward": {"shape": [9, 8, 16]},
    "routing/backward": {"shape": [9, 8]},
    "topk/backward": {"shape": [4, 100]},
}


def find(name, label=None, **changes):
    """A series on this machine's device, with one workload."""
    suite, series_name = name.split("/")
    series = next(s for s in suites.SUITES[suite] if s.name == series_name)
    workload = next(w for w in series.workloads if label in (None, w.label))
    workload = replace(workload, parameters={**workload.parameters, **changes})
    return replace(series, workloads=(workload,), device=DEVICE), workload


def test_every_suite_with_gradients_has_a_backward():
    for suite in suites.SUITES.keys() - {"sampling"}:
        series = suites.select([suite], "cuda")
        assert any(w.parameters.get("backward") for s in series for w in s.workloads), suite


@pytest.mark.parametrize("name", SMALL)
def test_a_backward_is_timed_and_checked(name, monkeypatch):
    assert_timed_and_checked(*find(name, **SMALL[name]), monkeypatch)


@pytest.mark.parametrize(
    ("name", "label", "argument"),
    [
        ("options_backward", "hdit-masked", "key_mask"),
        ("options_backward", "hdit-additional", "additional_values"),
        ("options", "1d-33-causal", "is_causal"),
        ("layers_backward", "segman", "rpb"),
    ],
)
def test_an_option_reaches_the_operator(name, label, argument):
    grid = [40] if label.startswith("1d") else [12, 13]
    series, workload = find(f"attention/{name}", label, shape=[2, *grid, 3, 64])
    job, seen = job_of(series, workload), {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "rafters":
                seen.update(zip((a.name for a in func._schema.arguments), args, strict=True))
            return func(*args, **(kwargs or {}))

    with Recorder():
        job.call("rafters:torch")(*job.inputs)
    assert torch.as_tensor(seen[argument]).any()
    assert Judge(job).examine("rafters")[0].status == "ok"


@pytest.mark.parametrize("name", ["attention/layers", "attention/layers_backward"])
def test_a_refused_layer_shows_as_refused(name):
    series, _ = find(name, "naf-wide", shape=[1, 9, 9, 1, 1024], dilation=[1, 1])
    run = runner.measure([series], 1)
    assert tables.overview(run.series[0]).rows[0][2] == "refused"
    assert "1024" in "".join(tables.remarks(run.series[0]))
    assert not any(m.is_fault for m in run.series[0].cases[0].measurements)
