"""`rafters gate` on real commits. The slowdowns are huge, because the tests share the machine."""

import os
import re
import shutil
import signal
import subprocess
import time

import pytest

from checkout import BENCH, GATE, SOFTMAX, append, commit, git, new_repository, snapshot, substitute
from harness import ROOT, attempt, child_environment, rarely
from rafters.bench.gate.process import Worker, WorkerError
from rafters.bench.gate.rule import Key
from rafters.bench.gate.verify import verified
from rafters.bench.suites import SUITES

ONE_CASE = ("--cpu", "--filter", "128x256")


@pytest.fixture
def repository(tmp_path):
    return new_repository(tmp_path / "repository")


def gate(repository, *arguments, **environment):
    return attempt(*GATE, *arguments, cwd=repository, **environment)


def before_softmax(repository, statement):
    wrap_softmax(repository / SOFTMAX, statement)


def wrap_softmax(package, statement):
    append(
        package / "__init__.py",
        f"import os, time\ndef softmax(x, *args, _plain=softmax, **options):\n    {statement}\n"
        "    return _plain(x, *args, **options)\n",
    )


def row(done, name):
    return next(line for line in done.stdout.splitlines() if line.startswith(f"| `{name}`"))


def test_a_slowdown_fails_though_the_head_shrinks_the_workload(repository):
    before_softmax(repository, "print('noise'); time.sleep(x.numel() ** 0.5 * 1e-4)")
    substitute(repository / BENCH / "suites/softmax/series.py", "(8, 10, 12)", "(0,)")
    head = commit(repository, "Rest\n\nAccept-Slowdown: */128x4096-* it rests now")
    append(repository / SOFTMAX / "ops.py", "uncommitted and broken")
    append(repository / ".asv/results/stored.json", "{}")
    files = snapshot(repository)

    done = gate(repository / "packages/core", "HEAD~", "HEAD", "--cpu", "--filter", "6-float32")
    assert done.returncode == 1, done.stderr
    assert "| `softmax/cpu/128x256-float32` | torch | **slower** |" in done.stdout
    assert f"| torch | accepted (slower by {head[:8]}: it rests now)" in done.stdout
    assert "| `softmax/cpu/128x256-float32` | removed |" in done.stdout
    assert "uncommitted changes were not measured" in done.stdout
    assert snapshot(repository) == files


@pytest.mark.exhaustive
def test_a_change_to_core_is_judged_on_every_suite(repository):
    append(repository / "packages/core/src/rafters/core/operator.py", "del Operator.call\n")
    commit(repository)
    done = gate(repository, "HEAD~", "HEAD", "--cpu")
    assert done.returncode == 1, done.stderr
    assert set(re.findall(r"`(\w+)/.*\*\*failed\*\*.*'call'", done.stdout)) == set(SUITES)


def test_a_change_that_only_breaks_the_timer_fails(repository):
    append(repository / BENCH / "timer.py", "del WallTimer.sample\n")
    commit(repository)
    done = gate(repository, "HEAD~", "HEAD", *ONE_CASE)
    assert done.returncode == 1, done.stderr
    assert "**failed** (AttributeError" in row(done, "softmax/cpu/128x256-float32/benchmark")


@pytest.mark.exhaustive
def test_benchmarks_that_no_longer_load_fail(repository):
    append(repository / BENCH / "workload.py", "raise OSError('broken')")
    commit(repository)
    done = gate(repository, "HEAD~", "HEAD", "--cpu")
    assert done.returncode == 1, done.stderr
    assert "do not load: OSError: broken" in row(done, "benchmarks")


def test_a_change_that_only_shrinks_workloads_is_listed(repository):
    """Whatever the filter and the device."""
    series = repository / BENCH / "suites/attention/series.py"
    substitute(series, "(1, 32_768, 16, 128), 2048", "(1, 32_768, 16, 128), 512")
    substitute(series, "for side in (14, 28)", "for side in (14,)")
    commit(repository)
    done = gate(repository, "HEAD~", "HEAD", "--cpu", "--filter", "7x7-28")
    assert done.returncode == 0, done.stderr
    assert "edits or removes 3 of the workloads" in done.stdout
    assert "window from \\[2048] to \\[512]; flops from" in row(done, "attention/large_backward/1d")
    assert row(done, "attention/cpu/7x7-28-float32").endswith("| removed |")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("file", "old", "new", "name"),
    [
        (
            "linalg/src/rafters/linalg/hadamard/ops.py",
            '    """A rotation\'s transpose is its inverse."""\n',
            "    torch.cuda._sleep(10**7)\n",
            "hadamard/backward/8192x7168-signs",
        ),
        (
            "attention/src/rafters/attention/ops.py",
            "    options = (*hashable",
            "    if tensors[4] is not None: __import__('torch').cuda._sleep(10**7)\n"
            "    options = (*hashable",
            "attention/options/hdit-masked",
        ),
    ],
    ids=["hadamard", "attention"],
)
def test_a_slow_backward_or_mask_fails_by_name(repository, file, old, new, name):
    substitute(repository / "packages" / file, old, new)
    commit(repository)
    done = gate(repository, "HEAD~", "HEAD", "--filter", name)
    assert done.returncode == 1, done.stderr
    assert "**slower**" in row(done, name)


def test_the_parallel_check_passes_only_what_is_right(tmp_path):
    """The cases need more memory than there is, so they take turns. One ends its process."""
    package = tmp_path / "rafters"
    for source in ROOT.glob("packages/*/src/rafters"):
        shutil.copytree(source, package, dirs_exist_ok=True)
    faults = "256: lambda: None, 1024: lambda: x.mul_(2), 4096: os.abort"
    wrap_softmax(package / "softmax", f"{{{faults}}}[x.shape[1]]()")
    keys = [Key(f"softmax/cpu/128x{width}-float32", "rafters") for width in (256, 1024, 4096)]
    traffic = dict(zip(keys, (2, 3, 1), strict=True))
    assert verified(tmp_path, traffic, free_bytes=0, timeout=120) == {keys[0]}


def test_each_fault_is_charged_to_its_case(repository):
    faults = "256: lambda: x.mul_(2), 1024: os.abort, 4096: lambda: 1 / 0"
    before_softmax(repository, f"{{{faults}}}[x.shape[1]]()")
    commit(repository)
    done = gate(repository, "HEAD~", "HEAD", "--cpu")
    assert done.returncode == 1, done.stderr
    assert "**wrong**" in row(done, "softmax/cpu/128x256-float32")
    assert "**failed** (the process died: Aborted)" in row(done, "softmax/cpu/128x1024-float32")
    assert "**failed** (ZeroDivisionError" in row(done, "softmax/cpu/128x4096-float32")


@pytest.mark.exhaustive
def test_a_deleted_package_does_not_come_from_the_installed_copy(repository):
    git(repository, "rm", "-rq", "packages/softmax")
    commit(repository)
    done = gate(repository, "HEAD~", "HEAD", *ONE_CASE)
    assert done.returncode == 1, done.stderr
    assert "No module named 'rafters.softmax'" in done.stdout


@pytest.mark.gpu
def test_a_bad_access_is_charged_to_its_kernel(repository):
    fault = "pdl_wait();\n  tensors.output[1ll << 44] = tensors.output[0];"
    substitute(repository / SOFTMAX / "cuda/warp.cu", "pdl_wait();", fault)
    substitute(repository / SOFTMAX / "cuda/block.cu", "u64 partials", "no_such_type partials")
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
        rarely(["HEAD", "HEAD:README.md"], "'HEAD:README.md' is not a commit"),
        (["--", "HEAD", "--all"], "'--all' is not a commit"),
        (["HEAD", "HEAD"], "no NVIDIA GPU found"),
        rarely(["HEAD", "HEAD", "--suite", "sofmax"], "no suite 'sofmax'; use one of softmax"),
        rarely(["HEAD", "HEAD", "--cpu", "--filter", "nothing"], "matches none of these workloads"),
        (["HEAD", "HEAD", "--factor", "0.1"], "must be above 1"),
        (["HEAD", "HEAD", "--timeout", "nan"], "must be above 0"),
    ],
)
def test_could_not_measure(repository, arguments, message):
    done = gate(repository, *arguments, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.exhaustive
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


@pytest.mark.exhaustive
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
