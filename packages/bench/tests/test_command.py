"""The `rafters` command and its result files."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from typer.testing import CliRunner

from harness import DEVICE, run_python
from rafters.bench import baselines, info, results, runner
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
    assert " ".join(words_of_line(output, "a cuda kernel")[3:]) == (
        "compiles" if DEVICE == "cpu" else "compiles and runs"
    )


def test_info_shows_a_compiler_that_does_not_load(monkeypatch):
    """Even where the cache is warm."""
    assert rafters("info").exit_code == 0

    def broken(*_):
        raise ImportError("cuda.core requires cuda-bindings >= 99")

    monkeypatch.setattr("cuda.core.Program", broken)
    monkeypatch.setattr("rafters.core.launch._loaded", {})
    monkeypatch.setattr(info, "kernel_faults", info.kernel_faults.__wrapped__)
    done = rafters("info")
    assert done.exit_code == 1
    assert "cuda kernels fail: ImportError: cuda.core requires cuda-bindings >= 99" in done.stderr


@pytest.fixture
def without_baselines(monkeypatch):
    for name in ("natten", "sgl_kernel"):
        absent = replace(baselines.BASELINES[name], distribution="nowhere", modules=("nowhere",))
        monkeypatch.setitem(baselines.BASELINES, name, absent)
    baselines.why_missing.cache_clear()
    yield
    baselines.why_missing.cache_clear()


def test_natten_and_sgl_kernel_are_required(without_baselines):
    done = rafters("info", "--require-baselines")
    assert done.exit_code == 1
    assert "natten, sgl_kernel. Run `python scripts/install_baselines.py`" in done.stderr


def test_bench_warns_of_a_missing_baseline(without_baselines):
    small = "16x4096" if DEVICE == "cpu" else "small/1x131072"
    done = rafters("bench", "topk", "--quick", "--filter", small)
    assert done.exit_code == 0
    assert "warning: the baseline sgl_kernel is missing" in done.stderr
    assert "natten" not in done.stderr


def test_draws_name_their_seed_and_report_shows_their_figures(tmp_path):
    bench = rafters("bench", "softmax", "--quick", "--draw", 1, "--json", tmp_path / "run.json")
    (series,) = results.load(tmp_path / "run.json").series
    assert words_of_line(bench.stdout, "softmax ")[1:5] == [str(series.seed), "1", "of", "1"]
    assert rafters("report", tmp_path / "run.json").stdout in bench.stdout
    again = rafters("bench", "softmax", "--quick", "--draw", 1, "--seed", series.seed)
    assert series.cases[0].label in "".join(re.findall(r"(?m)^ {1,3}(\S+)", again.stdout))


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
        (["bench", "--json", FORMAT_1.with_name("n" * 300)], "File name too long"),
        (["bench", "--seed", "1"], "--seed goes with --draw"),
        (["bench", "--draw", "0"], "--draw"),
        (
            ["bench", "hadamard", "--draw", "1"],
            "cannot be drawn; use one of softmax, attention, topk, matmul",
        ),
        (["report", "nowhere.json"], "cannot read nowhere.json"),
    ],
)
def test_bad_arguments(arguments, message):
    done = rafters(*arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.fixture
def save_to(monkeypatch, tmp_path):
    """Runs `bench --json`, with a stored run in place of a measurement."""
    monkeypatch.setattr(runner, "measure", lambda *_: results.load(FORMAT_1))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return lambda *arguments: rafters("bench", *SMALL, "--json", *arguments)


@pytest.mark.parametrize("exists", [False, True])
def test_a_links_target_is_written(save_to, tmp_path, exists):
    link, target = tmp_path / "link.json", tmp_path / "runs/run.json"
    link.symlink_to("runs/run.json")
    if exists:
        target.parent.mkdir()
        target.touch(0o640)
    assert save_to(link).exit_code == 0
    assert link.is_symlink()
    assert results.load(target) == results.load(FORMAT_1)
    assert os.listdir(target.parent) == ["run.json"]
    assert not exists or target.stat().st_mode & 0o777 == 0o640


def test_a_tilde_is_the_home(save_to, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert save_to("~/run.json").exit_code == 0
    assert (tmp_path / "run.json").exists()


@pytest.mark.parametrize("target", ["link.json", "file/run.json"])
def test_a_link_that_leads_nowhere_is_refused_before_measuring(save_to, tmp_path, target):
    (tmp_path / "file").touch()
    (tmp_path / "link.json").symlink_to(target)
    done = save_to(tmp_path / "link.json")
    assert (done.exit_code, done.stdout) == (2, "")
    assert "cannot write to" in done.stderr


def test_a_read_only_file_is_refused_before_measuring(save_to, tmp_path, monkeypatch):
    (tmp_path / "run.json").write_text("mine")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to any file
    done = save_to(tmp_path / "run.json")
    assert (done.exit_code, done.stdout, (tmp_path / "run.json").read_text()) == (2, "", "mine")


def test_a_run_that_cannot_be_saved_is_shown_and_kept(save_to, tmp_path, monkeypatch):
    def measure(*_):
        (tmp_path / "run.json").mkdir()
        return results.load(FORMAT_1)

    monkeypatch.setattr(runner, "measure", measure)
    done = save_to(tmp_path / "run.json")
    assert done.exit_code == 2
    assert "2.00x" in done.stdout
    (spare,) = re.findall(r"cannot write to .*: Is a directory. The run is in (.*)", done.stderr)
    assert results.load(Path(spare)) == results.load(FORMAT_1)


def test_a_pipe_stays_a_pipe(save_to, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert save_to(pipe).exit_code == 0
        assert json.load(reader) == json.loads(FORMAT_1.read_text())
    assert pipe.is_fifo()


def test_a_plot_that_cannot_be_written_costs_nothing_else(save_to, tmp_path):
    (tmp_path / "softmax-models.svg").mkdir()
    done = save_to(tmp_path / "run.json", "--plot", tmp_path)
    assert done.exit_code == 2
    assert "softmax-models.svg: Is a directory" in done.stderr
    assert "2.00x" in done.stdout
    assert (tmp_path / "run.json").exists()


@pytest.mark.parametrize("is_sweep", [False, True])
@pytest.mark.parametrize("name", ["cost $5_$6", "_a $b$ \\$ [red]<c> :smile:"])
def test_names_stay_text(tmp_path, name, is_sweep):
    run = results.load(FORMAT_1)
    (series,), run.device = run.series, name
    series.title = series.cases[0].label = series.cases[0].of("torch").implementation = name
    series.name, series.x_label = "../a/b", name if is_sweep else None
    results.save(run, tmp_path / "run.json")
    done = rafters("report", tmp_path / "run.json", "--plot", tmp_path)
    assert done.stdout.startswith(f"{name}, ")
    texts = ElementTree.parse(tmp_path / "softmax-.._a_b.svg").iterfind(".//{*}text")
    assert sorted(t.text for t in texts if name in t.text) == [name, name, f"{name}: {name}"]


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
