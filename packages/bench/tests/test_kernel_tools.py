"""`rafters kernel` and `rafters tune`."""

import re
import sys
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from harness import DEVICE, H100, attempt, current_gpu
from rafters.bench import suites, tune
from rafters.bench.cli import app
from rafters.core.tuning import tuning


def rafters(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_call_and_its_backward_show_their_kernels():
    code = "x = randn(4096, 64, requires_grad=True); softmax(x).sum().backward()"
    done = rafters("kernel", code, "--gpu", "A100")
    assert re.findall(r"(?m)^rafters::.*", done.output) == [
        "rafters::softmax on sm_80: cuda.warp",
        "rafters::softmax_backward on sm_80: cuda.warp",
    ]
    assert len(re.findall(r"\b[1-9]\d registers, 0 bytes of stack", done.output)) == 2
    assert "EXIT" not in done.output
    assert "MUFU.EX2" in rafters("kernel", code, "--gpu", "A100", "--sass").output


@pytest.mark.exhaustive
def test_a_triton_kernel_shows_too():
    command = "-m", "rafters", "kernel", "softmax(randn(64, 512), backend='triton')", "--sass"
    done = attempt(sys.executable, *command, TRITON_INTERPRET=None)
    assert re.search(r"(?s)triton\.fused.* [1-9]\d registers.*EXIT", done.stdout), done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softmax(randn(4, 4)"], "SyntaxError"),
        (["randn(4, 4).sum()"], "it calls no operator"),
        (["softmax(randn(4, 4), 7)"], "dim"),
        (["softmax(randn(4, 2**20), backend='cuda.warp')"], "cannot serve this input"),
        (["softmax(randn(4, 4))", "--gpu", "T4"], "use one of A100, A30"),
    ],
)
def test_a_bad_call_gets_a_message(arguments, message):
    done = rafters("kernel", *arguments)
    assert done.exit_code == 2
    assert message in " ".join(done.output.split())


@pytest.mark.parametrize("fastest", [64, 128, 256])
def test_tuning_keeps_only_a_faster_value(monkeypatch, fastest):
    """A made-up time stands in for the GPU. The plans are real."""
    gpu = current_gpu() or H100
    section = tuning(gpu, "softmax")
    monkeypatch.setattr(section, "warp_threads", 128)
    monkeypatch.setattr(tune._Case, "seconds", lambda _: 1 + (section.warp_threads != fastest))
    series = suites.select(["softmax"], DEVICE, quick=True)[0]
    first = series.workloads[0]
    narrow = replace(first, parameters=first.parameters | {"shape": [8192, 64]})
    lines = list(tune.refit([replace(series, workloads=(narrow,))], gpu, "softmax."))
    assert section.warp_threads == fastest
    assert sum(" is better" in line for line in lines) == (fastest != 128)
    assert any(line.startswith("softmax.warp_threads: 128 -> 64") for line in lines)
    assert not any("block_threads" in line for line in lines)  # it changes no plan here


def test_tuning_reaches_a_cached_search(monkeypatch):
    monkeypatch.setattr(tune._Case, "seconds", lambda _: 1)
    series = suites.select(["matmul"], DEVICE, quick=True)[0]
    first = series.workloads[0]
    square = replace(first, parameters=first.parameters | {"shape": [1024, 1024, 1024]})
    lines = tune.refit([replace(series, workloads=(square,))], H100, "matmul.float16_parts.stage")
    assert any("is no better" in line for line in lines)


@pytest.mark.gpu
def test_tuning_times_a_workload():
    command = "tune", "softmax", "--filter", "262144x64", "--constant", "warp_threads"
    done = attempt(sys.executable, "-m", "rafters", *command)
    assert re.search(r"softmax.warp_threads: .* \d\.\d\d of the time", done.stdout), done.stderr
