"""Other processes find the stand-in for NATTEN: workers, `torchrun`'s, and a whole environment."""

import importlib.util
import os
import site
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from harness import run, run_python
from rafters.attention import na3d
from rafters.attention.compat import install
from rafters.bench.cli import app

REPORT = """
import importlib.metadata, natten
layer = natten.NeighborhoodAttention2D(8, 2, 3)
print(natten.__version__, importlib.metadata.version("natten"), layer.rpb is not None, flush=True)
"""
WITH_A_WORKER = """
import multiprocessing

def work(function, layer):
    import natten
    return natten.__version__, function is natten.na2d, type(layer).__name__

if __name__ == "__main__":
    from rafters.attention.compat import install_as_natten
    install_as_natten()
    import natten
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.apply(work, (natten.na2d, natten.NeighborhoodAttention1D(8, 2, 3))))
"""


def rafters(*arguments):
    return CliRunner().invoke(app, ["natten", *arguments])


@pytest.fixture
def path_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path / "site"))
    (tmp_path / "site").mkdir()
    return install.path_file()


def test_a_spawned_worker_inherits_it(tmp_path):
    (script := tmp_path / "script.py").write_text(WITH_A_WORKER)
    assert run_python(script) == "0.21.7 True NeighborhoodAttention1D\n"


def test_one_command_reaches_torchrun_and_another_undoes_it(tmp_path, monkeypatch):
    """In an environment of its own, which has a NATTEN, and borrows this one's packages."""
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    (packages / "natten.py").write_text("__version__ = 'theirs'")
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(packages))
    (script := tmp_path / "script.py").write_text(REPORT)

    assert "as NATTEN 0.14.6" in rafters("0.14").output
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 1)
    assert run(python, *torchrun, script) == "0.14.6 0.14.6 True\n"
    assert run(python, "-c", "import sys; print('torch' in sys.modules)") == "False\n"
    assert rafters("--off").output == "natten is not redirected\n"
    version = "import natten; print(natten.__version__)"
    assert run(python, "-c", version, PYTHONPATH=None) == "theirs\n"


@pytest.mark.parametrize("api", install.VERSIONS)
def test_each_folder_has_its_version(api):
    folder, version = rafters(api, "--path").output.strip(), install.VERSIONS[api]
    code = "import importlib.metadata as m; print(m.version('natten'))"
    assert run_python("-c", code, PYTHONPATH=folder) == f"{version}\n"
    assert f'become_natten("{api}")' in Path(folder, "natten/__init__.py").read_text()


def test_the_command_tells_and_replaces_its_choice(path_file):
    assert rafters().output == rafters("--off").output == "natten is not redirected\n"
    assert rafters("0.17").exit_code == rafters("0.21").exit_code == 0
    assert "as NATTEN 0.21.7" in rafters().output
    assert os.listdir(path_file.parent) == [path_file.name]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["0.13"], "api='0.13' is unknown"), (["0.17", "--off"], "give an"), (["--path"], "give an")],
)
def test_bad_arguments_change_nothing(path_file, arguments, message):
    rafters("0.21")
    done = rafters(*arguments)
    assert (done.exit_code, message in done.output) == (2, True)
    assert path_file.read_text() == install.path_file_text("0.21")


def test_a_folder_that_cannot_be_written(path_file):
    path_file.parent.rmdir()
    done = rafters("0.17")
    assert (done.exit_code, "--path" in done.output) == (2, True)


def test_the_hub_kernel_has_what_diffusers_calls():
    repository, _, folder = rafters("--hub-kernel").output.strip().partition("=")
    assert (repository, Path(folder, "metadata.json").exists()) == ("shi-labs/natten", True)
    spec = importlib.util.spec_from_file_location("kernel", Path(folder, "__init__.py"))
    spec.loader.exec_module(kernel := importlib.util.module_from_spec(spec))
    q, k, v = torch.randn(3, 1, 3, 5, 6, 2, 8)
    found = kernel.na3d(q, k, v, kernel_size=(3, 5, 5), scale=1.0, backend=None)
    assert found.equal(na3d(q, k, v, (3, 5, 5), scale=1.0))
