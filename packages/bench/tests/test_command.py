"""The `rafters` command and its result files."""

import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from harness import DEVICE, run_python
from rafters.bench import baselines, results
from rafters.bench.cli import app
from rafters.bench.suites.softmax.job import Job
from rafters.core import backends

FORMAT_1 = Path(__file__).with_name("format_1.json")
SMALL = ["--quick", "--filter", "128x1024-"]


def rafters(*arguments):
    return CliRunner().invoke(app, [str(word) for word in arguments], catch_exceptions=False)


def words_of_line(output, start):
    return next(line for line in output.splitlines() if line.strip().startswith(start)).split()


def test_info():
    output = rafters("info").output
    assert all(name in output for name in (*backends("softmax"), "quack", torch.__version__))
    assert ("needs tensors on an NVIDIA GPU" in output) == (DEVICE == "cpu")


@pytest.mark.parametrize(("module", "code"), [("json", 0), ("nowhere", 1)])
def test_baselines_can_be_required(monkeypatch, module, code):
    name = f"from {module}"  # the answers are cached by name
    table = {name: baselines.Baseline("other-kernels", (module,))}
    monkeypatch.setattr("rafters.bench.info.BASELINES", table)
    monkeypatch.setattr(baselines, "BASELINES", table)
    done = rafters("info", "--require-baselines")
    assert done.exit_code == code
    assert (f"these baselines are missing: {name}" in done.stderr) == bool(code)
    assert rafters("info").exit_code == 0


def test_report_shows_what_bench_showed(tmp_path):
    saved = tmp_path / "new/run.json"
    bench = rafters("bench", "softmax", *SMALL, "--json", saved, "--plot", tmp_path)
    assert bench.exit_code == 0
    assert ("No NVIDIA GPU" in bench.output) == (DEVICE == "cpu")
    report = rafters("report", saved, "--plot", tmp_path)
    assert report.stdout in bench.stdout
    (plot,) = tmp_path.glob("*.svg")
    assert "GB/s" in plot.read_text()


def test_a_wrong_kernel_fails_the_run_but_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(Job, "_ours", lambda *_: torch.zeros_like)
    done = rafters("bench", *SMALL, "--json", tmp_path / "run.json")
    assert done.exit_code == 1
    assert results.load(tmp_path / "run.json").faults()[0] in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "sofmax"], "suite 'sofmax' is unknown; use one of softmax"),
        (["bench", "--filter", "nothing"], "matches none of these workloads:\n  softmax/"),
        (["bench", "--json", FORMAT_1.parent], "is a folder"),
        (["bench", "--json", FORMAT_1 / "run.json"], "cannot write to the folder"),
        (["bench", "--plot", FORMAT_1], "cannot write to the folder"),
        (["report", "nowhere.json"], "cannot read nowhere.json"),
    ],
)
def test_bad_arguments(arguments, message):
    done = rafters(*arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_format_1_opens_whole(tmp_path):
    """Users keep these files. format_1.json must never be edited."""
    results.save(results.load(FORMAT_1), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(FORMAT_1.read_text())


def test_figures_of_the_table(tmp_path):
    output = rafters("report", FORMAT_1, "--plot", tmp_path).output
    ours = ["4.00", "2,000", "80%", "2.00x", "1e-07", "0.0"]
    assert words_of_line(output, "example*")[3:] == ours
    assert words_of_line(output, "torch  ")[1:6] == ["8.00", "1,000", "40%", "1.00x", "2e-07"]
    assert words_of_line(output, "quack") == ["quack", "wrong", "1e+00"]
    assert words_of_line(output, "example ") == ["example", "9.00", "12.0"]
    assert "liger is missing: not installed" in output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "has format 2, and this rafters reads up to 1"),
        ('"format": 1', '"other": 1', "is not a result file"),
        ('"format": 1', '"format', "is not JSON"),
        ('"device"', '"gpu"', "run lacks device"),
        ("[8e-6]", '["8e-6"]', "measurements[1].samples[0] cannot be '8e-6'"),
        ("[8e-6]", "[0]", "the samples of torch must be positive"),
        ('"wrong"', '"fine"', "status cannot be 'fine'"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, old, new, message):
    (tmp_path / "run.json").write_text(FORMAT_1.read_text().replace(old, new))
    done = rafters("report", tmp_path / "run.json")
    assert done.exit_code == 2
    assert "run.json" in done.stderr
    assert message in done.stderr


def test_report_does_not_import_torch():
    script = (
        "import sys; from rafters.bench.cli import app\n"
        f"app(['report', {str(FORMAT_1)!r}], standalone_mode=False); print('torch' in sys.modules)"
    )
    assert run_python("-c", script).endswith("False\n")
