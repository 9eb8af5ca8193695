"""The suites of the sampler and the router check what they time."""

import re
from dataclasses import replace

import pytest

from harness import DEVICE
from rafters.bench import suites
from suite_checks import assert_timed_and_checked

KINDS = {  # without the number of rows
    series.name + "-" + re.sub(r"^\d+x\d+-|-\d+$", "", workload.label): (series, workload)
    for series in suites.select(["sampling", "routing"], "cuda")
    for workload in series.workloads
    if series.name != "host" and "flat" not in workload.label  # flipping flat rows changes nothing
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_timed_and_checked(kind, monkeypatch):
    series, workload = KINDS[kind]
    shape = [12, min(workload.parameters["shape"][1], 2000)]
    workload = replace(workload, parameters={**workload.parameters, "shape": shape})
    series = replace(series, implementations=("rafters", "torch"), device=DEVICE)
    assert_timed_and_checked(series, workload, monkeypatch)
