"""The steps of docs/development.md take a new operator to the gate and to asv."""

import json

import pytest

from checkout import BENCH, GATE, append, commit, new_repository, substitute
from harness import DEVICE, attempt, run_python

pytestmark = pytest.mark.exhaustive

OPERATOR = "packages/double/src/rafters/double/__init__.py"
FILES = {
    OPERATOR: "def double(x, backend):\n    return x + x\n",
    f"{BENCH}/suites/double/__init__.py": 'PACKAGE = "rafters.double"\n',
    f"{BENCH}/suites/double/series.py": f"""
from rafters.bench.workload import OURS, Series, Workload

_SMALL = Workload("small", {{"size": 64}}, bytes=512, flops=64)
SERIES = (Series("double", "sizes", "", (OURS, "torch", "rival"), (_SMALL,), device="{DEVICE}"),)
""",
    f"{BENCH}/suites/double/job.py": """
import torch
from rafters.bench.workload import backend_of, is_ours
from rafters.double import double

class Job:
    is_gradient = False

    def __init__(self, generator, size):
        self.inputs = (torch.randn(size, generator=generator, device=generator.device),)

    def oracle(self):
        return 2 * self.inputs[0].double()

    def kernel(self, backend):
        return "torch"

    def call(self, name):
        return (lambda x: double(x, backend_of(name))) if is_ours(name) else lambda x: 2 * x
""",
    f"{BENCH}/baselines.py": 'BASELINES["rival"] = Baseline("rival-kernels", ("nowhere",))\n',
    f"{BENCH}/suites/__init__.py": """
from rafters.bench.suites.double import series as double
SUITES["double"] = double.SERIES
""",
    "asv_benches/double.py": """
from .tracking import Tracked

class Sizes(Tracked, suite="double", series="sizes"):
    def setup_cache(self):
        return self.measure()
""",
}


@pytest.fixture
def repository(tmp_path):
    folder = new_repository(tmp_path / "repository")
    for name, text in FILES.items():
        append(folder / name, text)
    commit(folder)
    return folder


def test_the_gate_measures_it_alone(repository):
    substitute(repository / OPERATOR, "x + x", "x * x")
    commit(repository)
    command = (*GATE, "HEAD~", "HEAD")
    done = attempt(*command, *["--cpu"] * (DEVICE == "cpu"), cwd=repository)
    assert done.returncode == 1, done.stderr
    assert "| `double/sizes/small` | torch | **wrong**" in done.stdout
    assert "softmax" not in done.stdout


def test_asv_tracks_it_from_its_first_commit(repository, tmp_path):
    pytest.importorskip("asv")
    run_python("-m", "asv", "machine", "--yes", cwd=repository, HOME=tmp_path)
    run_python("-m", "asv", "run", "ALL", "--bench", "double", cwd=repository, HOME=tmp_path)
    files = repository.glob(".asv/results/*/*-sources-*.json")
    rows = [json.loads(f.read_text())["results"]["double.Sizes.track_small"][0] for f in files]
    assert sorted([value > 0 for value in row] for row in rows) == [
        [False, False, False],
        [True, True, False],
    ]
