"""The workflows' scripts, and the rules about runners that no linter knows."""

import json
import shlex
import sys

import pytest
import yaml

from checkout import append, git, snapshot
from harness import ROOT, attempt

WORKFLOWS = {
    file.stem: yaml.safe_load(file.read_text()) for file in ROOT.glob(".github/workflows/*.yml")
}


def script(name, *arguments, **options):
    return attempt(sys.executable, ROOT / ".ci" / name, *arguments, **options)


def test_gpu_runners_get_no_secret_and_no_right_to_write():
    jobs = [(flow, job) for flow in WORKFLOWS.values() for job in flow["jobs"].values()]
    own = [(flow, job) for flow, job in jobs if "self-hosted" in job["runs-on"]]
    assert own
    for flow, job in own:
        assert job.get("permissions", flow["permissions"]) == {"contents": "read"}
        assert "secrets" not in json.dumps([job, flow.get("env")])
        assert job["steps"][0]["with"]["persist-credentials"] is False


def test_the_verdict_always_runs_and_covers_every_gpu_job():
    jobs = dict(WORKFLOWS["gpu"]["jobs"])
    verdict = jobs.pop("verdict")
    assert (verdict["if"], verdict["needs"]) == ("always()", list(jobs))
    assert "self-hosted" not in verdict["runs-on"]
    assert WORKFLOWS["gpu"]["defaults"]["run"]["shell"] == "bash", "else `| tee` hides a failure"


@pytest.mark.parametrize("result", ["success", "failure", "cancelled", "skipped"])
def test_only_success_passes_the_verdict(result):
    needs = {"tests": {"result": "success", "outputs": {}}, "gate": {"result": result}}
    done = script("verdict.py", NEEDS=json.dumps(needs))
    expected = (0, "") if result == "success" else (1, f"gate: {result}\n")
    assert (done.returncode, done.stderr) == expected


def test_no_job_is_no_success():
    assert script("verdict.py", NEEDS="{}").returncode == 1


@pytest.mark.exhaustive
def test_gpu_tests_cannot_pass_by_skipping():
    command = (sys.executable, "-m", "pytest", "--require-gpu", "tests/test_import.py")
    done = attempt(*command, cwd=ROOT, CUDA_VISIBLE_DEVICES="")
    assert done.returncode != 0
    assert "no usable NVIDIA GPU" in done.stderr


@pytest.fixture
def clone(tmp_path):
    """Makes a new clone of one shared origin."""
    git(tmp_path, "init", "--initial-branch=main", "origin")
    append(tmp_path / "origin/.gitignore", "/.asv/\n")
    git(tmp_path / "origin", "add", ".")
    git(tmp_path / "origin", "commit", "-m", "Start")

    def new(name):
        git(tmp_path, "clone", "origin", name)
        return tmp_path / name

    return new


def store(checkout, files):
    for name, text in {"benchmarks.json": "{}", **files}.items():
        (checkout / ".asv/results" / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / ".asv/results" / name).write_text(text)
    return script("results_branch.py", "store", cwd=checkout)


def restored(checkout):
    assert script("results_branch.py", "restore", cwd=checkout).returncode == 0
    folder = checkout / ".asv/results"
    return {str(file.relative_to(folder)): text for file, text in snapshot(folder).items()}


def test_results_of_two_machines_add_up(clone, tmp_path):
    first, second = clone("first"), clone("second")
    assert restored(first) == {}
    assert store(first, {"H100/a.json": "1"}).returncode == 0
    assert store(second, {"H200/a.json": "2"}).returncode == 0
    assert store(second, {}).returncode == 0
    expected = {"benchmarks.json": b"{}", "H100/a.json": b"1", "H200/a.json": b"2"}
    assert restored(clone("third")) == expected
    assert git(tmp_path / "origin", "rev-list", "--count", "asv-results") == "2"
    assert git(second, "status", "--short", "--branch") == "## main...origin/main"


def test_a_refused_push_is_tried_again(clone, tmp_path):
    hook = tmp_path / "origin/.git/hooks/pre-receive"
    append(hook, '#!/bin/sh\nrm "$0"\nexit 1\n')
    hook.chmod(0o755)
    assert store(clone("first"), {"H100/a.json": "1"}).returncode == 0
    assert not hook.exists()
    assert "H100/a.json" in restored(clone("second"))


@pytest.mark.parametrize(
    ("name", "message"), [("H100/a.json", "is damaged"), (".github/run.yml", "not an asv result")]
)
def test_only_sound_results_are_stored(clone, name, message):
    assert store(clone("first"), {"H100/a.json": "1"}).returncode == 0
    done = store(clone("second"), {name: "{"})
    assert done.returncode == 1
    assert name in done.stderr
    assert message in done.stderr
    assert restored(clone("third")) == {"benchmarks.json": b"{}", "H100/a.json": b"1"}


def test_a_gpu_runner_installs_the_baselines_before_it_compares_with_them():
    for flow, job in (("gpu", "tests"), ("history", "measure")):
        commands = [step.get("run", "") for step in WORKFLOWS[flow]["jobs"][job]["steps"]]
        assert commands[2] == ".venv/bin/python scripts/install_baselines.py"


@pytest.mark.exhaustive
def test_the_installs_check_compiles_each_operator():
    steps = (step for job in WORKFLOWS["environments"]["jobs"].values() for step in job["steps"])
    (command,) = (step["run"] for step in steps if "rafters kernel" in step.get("run", ""))
    done = attempt(sys.executable, "-m", "rafters", *shlex.split(command)[1:])
    assert (done.returncode, done.stdout.count(": cuda.")) == (0, 5), done.stderr
