"""What pip installs is complete, and runs outside the checkout."""

import sys

import pytest

from checkout import new_repository
from harness import ROOT, run, run_python


def shipped(folders):
    files = (file.relative_to(f) for f in folders for file in f.rglob("*") if file.is_file())
    return {file for file in files if "__pycache__" not in file.parts}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_copy_runs(tmp_path, source):
    pytest.importorskip("hatchling")
    repository, target = new_repository(tmp_path / "repository"), tmp_path / "site"
    if source == "wheel":
        run_python("-m", "hatchling", "build", "--target", "wheel", cwd=repository)
        (requirement,) = repository.glob("dist/*-py3-none-any.whl")
    else:
        requirement = f"git+{repository.as_uri()}"
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    run_python("-m", "pip", "install", *offline, "--target", target, requirement)
    assert shipped([target / "rafters"]) == shipped(ROOT.glob("packages/*/src/rafters"))

    outside = {"cwd": tmp_path, "PYTHONPATH": target}
    where = run_python("-c", "import rafters.softmax as s; print(s.__file__)", **outside)
    assert where.startswith(str(target))
    assert "GB/s" in run(sys.executable, target / "bin/rafters", "bench", "--quick", **outside)
