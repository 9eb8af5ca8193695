"""A cache that was filled without a GPU serves another process, folder and user."""

import json
import runpy
import shutil
import stat
import sys
import time

import pytest
import torch

from drawn_calls import meta
from harness import DEVICE, ROOT, run_python
from operators import CASES
from rafters.attention import na1d
from rafters.core import CompileError, cache_dir, explain, precompile
from rafters.core.device import GPUS
from rafters.softmax import softmax

EXAMPLE = str(ROOT / "examples/train_dinat.py")
IN_CUDA = [case for case in CASES if not (case.refused_by or str(case).endswith(("_qk", "_av")))]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAFTERS_CACHE_DIR", str(tmp_path / "cache"))


def step(gpu):
    with precompile(gpu) as calls:
        softmax(meta(8, 64)).sum().backward()
        softmax(meta(9, 64))
    return calls


def test_a_copy_of_the_cache_serves_anyone(empty_cache, tmp_path, monkeypatch):
    assert [call.operator for call in step("A100")] == ["softmax", "softmax_backward", "softmax"]
    copy = shutil.copytree(cache_dir(), tmp_path / "elsewhere")
    assert len([*copy.rglob("*.cubin")]) == 2
    (tmp_path / "plain").touch()
    for path in copy.rglob("*"):  # as readable as any file of its owner's
        readers = stat.S_IRGRP | stat.S_IROTH
        assert path.stat().st_mode & readers == (tmp_path / "plain").stat().st_mode & readers
        path.chmod(0o555)
    monkeypatch.setenv("RAFTERS_CACHE_DIR", str(copy))
    monkeypatch.setenv("RAFTERS_NO_COMPILE", "1")
    assert len(step("A30")) == 3
    with pytest.raises(CompileError, match="lacks softmax_warp for sm_86"):
        step("A10")


def test_it_reports_what_would_go_to_triton(empty_cache):
    x = meta(1, 99, 2, 46)
    with pytest.warns(UserWarning, match=r"(?s)na1d .*triton\.halo.*head dim"), precompile("H100"):
        na1d(x, x, x, 7)
    assert not cache_dir().exists()


def test_it_warns_if_it_had_nothing_to_do():
    with pytest.warns(UserWarning, match="no call of an operator on meta"), precompile("H100"):
        softmax(torch.ones(3))


def test_a_cache_that_cannot_be_written_is_an_error(monkeypatch):
    monkeypatch.setenv("RAFTERS_CACHE_DIR", f"{__file__}/below a file")
    with pytest.raises(NotADirectoryError):
        step("H100")


@pytest.mark.parametrize("gpu", ["h100", "T4", 90, *[None] * (DEVICE == "cpu")])
def test_a_wrong_gpu_gets_the_names(gpu):
    with pytest.raises(ValueError, match=f"gpu={gpu!r} .*; use one of {', '.join(GPUS)}"):
        step(gpu)


def fill(gpu):
    """What a container's build would run."""
    model = runpy.run_path(EXAMPLE)["Classifier"]().to("meta")
    with precompile(gpu):
        model(meta(32, 6, 6, 1, dtype=torch.float32)).sum().backward()
        model(meta(500, 6, 6, 1, dtype=torch.float32))
        for case in IN_CUDA:
            tensors = case.make(torch.bfloat16)
            case.step({name: x.to("meta") for name, x in tensors.items()}, "cuda")


def first_calls():
    """The seconds of each case's first call. PyTorch's own kernels are loaded beforehand."""
    seconds = {}
    for case in IN_CUDA:
        tensors = case.make(torch.bfloat16)
        torch.cuda.synchronize()
        start = time.perf_counter()
        case(tensors, "cuda")
        torch.cuda.synchronize()
        seconds[str(case)] = time.perf_counter() - start
        case.step(tensors, "cuda")
    with explain() as calls:
        runpy.run_path(EXAMPLE, run_name="__main__")
    assert {call.kernel for call in calls} == {"cuda.strip"}
    assert "cuda.core" not in sys.modules
    return seconds


@pytest.mark.gpu
def test_a_cache_filled_without_a_gpu_runs_every_operator(tmp_path):
    name = torch.cuda.get_device_name()
    gpu = next((known for known in GPUS if known in name and "PCIe" not in name), None)
    if gpu is None:
        pytest.skip(f"{name} has no name for precompile")
    run_python(__file__, gpu, CUDA_VISIBLE_DEVICES="", RAFTERS_CACHE_DIR=tmp_path / "built")
    copy = shutil.copytree(tmp_path / "built", tmp_path / "served")
    accuracy, seconds = run_python(
        __file__, RAFTERS_CACHE_DIR=copy, RAFTERS_NO_COMPILE=1
    ).splitlines()
    assert float(accuracy.split()[-1]) > 0.9
    assert json.loads(seconds).keys() == set(map(str, IN_CUDA))


if __name__ == "__main__":
    print(fill(sys.argv[1]) if sys.argv[1:] else json.dumps(first_calls()))
