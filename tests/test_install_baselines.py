"""NATTEN's two routes. pip is a stand-in here; `.ci/run` builds the real NATTEN."""

import os
import runpy
import subprocess
from pathlib import Path

import pytest
import torch

from harness import ROOT


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Returns the architectures that were built for, and what was installed."""
    script = runpy.run_path(ROOT / "scripts/install_baselines.py")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(arch="", has_makers_wheel=False, tools=("cmake", "nvcc")):
        built, installed = [], []

        def pip(command, env=None, **_):
            if "wheel" in command:
                built.append(env["NATTEN_CUDA_ARCH"])
                (folder := command[command.index("--wheel-dir") + 1]).mkdir()
                (folder / f"for-{built[-1] or 'cpu'}.whl").touch()
            elif isinstance(command[-1], Path) or has_makers_wheel:
                installed.append(os.path.basename(command[-1]))
            else:
                return subprocess.CompletedProcess(command, 1)
            return subprocess.CompletedProcess(command, 0)

        monkeypatch.setenv("NATTEN_CUDA_ARCH", arch)
        monkeypatch.setattr(subprocess, "run", pip)
        monkeypatch.setattr("shutil.which", lambda tool, path: tool in tools)
        script["install_natten"](tmp_path)
        return built, installed

    return run


def test_the_makers_wheel_comes_first(install):
    built, (installed,) = install("9.0", has_makers_wheel=True)
    assert (built, installed[:20]) == ([], "natten==0.21.6+torch")


def test_a_build_is_kept_and_serves_only_its_own_gpu(install):
    assert install() == ([""], ["for-cpu.whl"])
    assert install("9.0") == (["9.0"], ["for-9.0.whl"])
    assert install("9.0", tools=()) == ([], ["for-9.0.whl"])
    assert install() == ([], ["for-cpu.whl"])


def test_a_build_without_its_compiler_is_refused_at_once(install):
    with pytest.raises(SystemExit, match="needs nvcc on the PATH"):
        install("9.0", tools=("cmake",))
