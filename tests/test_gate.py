"""`rafters gate` on real commits. The slowdowns are huge, because the tests share the machine."""

import os
import re
import signal
import subprocess
import time

import pytest

from checkout import BENCH, GATE, SOFTMAX, append, commit, git, new_repository, snapshot, substitute
from harness import attempt, child_environment
from rafters.bench.gate.process import Worker, WorkerError
from rafters.bench.suites import SUITES

ONE_CASE = ("--cpu", "--filter", "128x256")


@pytest.fixture
def repository(tmp_path):
    return new_repository(tmp_path / "repository")


def gate(repository, *arguments, **environment):
    return attempt(*GATE, *arguments, cwd=repository, **environment)


def before_softmax(repository, statement):
    append(
        repository / SOFTMAX / "__init__.py",
        f"import os, time\ndef softmax(x, *args, _plain=softmax, **options):\n    {statement}\n"
        "    return _plain(x, *args, **options)\n",
    )


def row(done, name):
    return next(line for line in done.stdout.splitlines() if line.startswith(f"| `{name}`"))


def test_a_slowdown_fails_though_the_head_shrinks_the_workload(repository):
    before_softmax(repository, "print('noise'); time.sleep(x.numel() * 2e-6)")
    substitute(repository / BENCH / "suites/softmax/series.py", "(8, 10, 12)", "(0,)")
    commit(repository)
    append(repository / SOFTMAX / "ops.py", "uncommitted and broken")
    append(repository / ".asv/results/stored.json", "{}")
    files = snapshot(repository)

    done = gate(repository / "packages/core", "HEAD~", "HEAD", *ONE_CASE)
    assert done.returncode == 1, done.stderr
    assert "**slower**" in row(done, "softmax/cpu/128x256-float32")
    assert "uncommitted changes were not measured" in done.stdout
    assert snapshot(repository) == files


def test_a_change_to_core_is_judged_on_every_suite(repository):
    append(repository / "packages/core/src/rafters/core/operator.py", "del Operator.call\n")
    commit(repository)
    done = gate(repository, "HEAD~", "HEAD", "--cpu")
    assert done.returncode == 1, done.stderr
    assert set(re.findall(r"`(\w+)/.*\*\*failed\*\*.*'call'", done.stdout)) == set(SUITES)


def test_an_accepted_slowdown_passes_and_shows(repository):
    before_softmax(repository, "time.sleep(0.05)")
    commit(repository)
    head = commit(repository, "Accept it\n\nAccept-Slowdown: softmax/cpu/* it rests now")
    done = gate(repository, "HEAD~2", "HEAD", *ONE_CASE)
    assert done.returncode == 0, done.stderr
    assert f"accepted (slower by {head[:8]}: it rests now)" in done.stdout


def test_each_fault_is_charged_to_its_case(repository):
    faults = "256: lambda: x.mul_(2), 1024: os.abort, 4096: lambda: 1 / 0"
    before_softmax(repository, f"{{{faults}}}[x.shape[1]]()")
    commit(repository)
    done = gate(repository, "HEAD~", "HEAD", "--cpu")
    assert done.returncode == 1, done.stderr
    assert "**wrong**" in row(done, "softmax/cpu/128x256-float32")
    assert "**failed** (the process died: Aborted)" in row(done, "softmax/cpu/128x1024-float32")
    assert "**failed** (ZeroDivisionError" in row(done, "softmax/cpu/128x4096-float32")


def test_a_deleted_package_does_not_come_from_the_installed_copy(repository):
    git(repository, "rm", "-rq", "packages/softmax")
    commit(repository)
    done = gate(repository, "HEAD~", "HEAD", *ONE_CASE)
    assert done.returncode == 1, done.stderr
    assert "No module named 'rafters.softmax'" in done.stdout


@pytest.mark.gpu
def test_a_bad_access_is_charged_to_its_kernel(repository):
    fault = "tensors.output[1ll << 44] = tensors.output[0];\n  Work work"
    substitute(repository / SOFTMAX / "cuda/warp.cu", "Work work", fault)
    substitute(repository / SOFTMAX / "cuda/block.cu", "u64 slots", "no_such_type slots")
    substitute(
        repository / BENCH / "suites/softmax/series.py",
        '*(f"{OURS}:{name}" for name in _LADDER)',
        '*(f"{OURS}:cuda.{name}" for name in ("warp", "block", "online"))',
    )
    git(repository, "commit", "-m", "Fewer kernels", BENCH)
    commit(repository)
    done = gate(repository, "HEAD~", "HEAD", "--filter", "ladder/65536x1024", "--factor", "100")
    assert done.returncode == 1, done.stderr
    name = "softmax/ladder/65536x1024-float32/cuda."
    assert "illegal memory access" in row(done, name + "warp")
    assert "CompileError" in row(done, name + "block")
    assert "| same |" in row(done, name + "online")


def test_a_change_outside_the_kernels_needs_no_gpu(repository):
    append(repository / "README.md", "More.")
    append(repository / "requirements.lock", "torch==9\n")
    git(repository, "add", "requirements.lock")
    commit(repository)
    done = gate(repository, "HEAD~", "HEAD", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0
    assert "nothing was measured" in done.stdout
    assert "requirements.lock differs" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mian", "HEAD"], "'mian' is not a commit"),
        (["HEAD", "HEAD:README.md"], "'HEAD:README.md' is not a commit"),
        (["--", "HEAD", "--all"], "'--all' is not a commit"),
        (["HEAD", "HEAD"], "no NVIDIA GPU found"),
        (["HEAD", "HEAD", "--suite", "sofmax"], "no suite 'sofmax'; use one of softmax"),
        (["HEAD", "HEAD", "--cpu", "--filter", "nothing"], "matches none of these workloads"),
        (["HEAD", "HEAD", "--factor", "0.1"], "must be above 1"),
        (["HEAD", "HEAD", "--timeout", "nan"], "must be above 0"),
    ],
)
def test_could_not_measure(repository, arguments, message):
    done = gate(repository, *arguments, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_base_without_usable_benchmarks(repository, tmp_path):
    append(repository / BENCH / "workload.py", "raise OSError('broken')")
    broken = commit(repository)
    git(repository, "rm", "-rq", "packages/bench")
    absent = commit(repository)
    for folder, base, message in [
        (repository, broken, "do not load: OSError: broken"),
        (repository, absent, "has no rafters benchmarks"),
        (tmp_path, "HEAD", "not a git repository"),
    ]:
        done = gate(folder, base, base, GIT_CEILING_DIRECTORIES=tmp_path.parent, LC_ALL="C")
        assert done.returncode == 2
        assert message in done.stderr


def test_a_hang_ends_at_the_timeout(tmp_path):
    append(tmp_path / "torch.py", "import time; time.sleep(600)")
    with Worker(tmp_path, timeout=0.5) as worker, pytest.raises(WorkerError, match=r"within 0\.5"):
        worker.ask("ping")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_behind(repository, tmp_path, number):
    marker, temporary = tmp_path / "pid", tmp_path / "tmp"
    temporary.mkdir()
    before_softmax(repository, f"os.symlink(str(os.getpid()), {str(marker)!r}); time.sleep(600)")
    commit(repository)
    files = snapshot(repository)
    with subprocess.Popen(
        [*GATE, "HEAD~", "HEAD", *ONE_CASE],
        cwd=repository,
        env=child_environment(TMPDIR=temporary),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        while not marker.is_symlink() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(number)
        assert "could not measure: interrupted" in process.communicate(timeout=60)[1]
    assert process.returncode == 2
    with pytest.raises(ProcessLookupError):
        os.kill(int(os.readlink(marker)), 0)
    assert not list(temporary.glob("rafters-gate-*"))
    assert snapshot(repository) == files
