"""What pip installs is complete, and runs outside the checkout."""

import shutil

import pytest

from checkout import new_repository
from harness import ROOT, few_or_all, run_python

EXAMPLES = sorted(ROOT.glob("examples/*.py"))


def shipped(folders):
    files = (file.relative_to(f) for f in folders for file in f.rglob("*") if file.is_file())
    return {file for file in files if "__pycache__" not in file.parts}


def install(requirement, target):
    """Checks that the copy is whole and runs. Returns where and how to run more on it."""
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--no-compile")
    run_python("-m", "pip", "install", *offline, "--target", target, requirement)
    assert shipped([target / "rafters"]) == shipped(ROOT.glob("packages/*/src/rafters"))

    outside = {"cwd": target.parent, "PYTHONPATH": target}
    where = run_python("-c", "import rafters.bench as b; print(b.__file__)", **outside)
    assert where.startswith(str(target))
    command = (target / "bin/rafters", "bench", "--quick", *few_or_all(["softmax"], []))
    assert "GB/s" in run_python(*command, **outside)
    return outside


def assert_example_works(example, **where):
    """Each one ends by printing a figure that is 1 at best."""
    assert 0.9 < float(run_python(example, **where).split()[-1]) <= 1


def test_an_installed_wheel_runs_the_command_and_every_example(tmp_path):
    pytest.importorskip("hatchling")
    repository, target = new_repository(tmp_path / "repository"), tmp_path / "site"
    run_python("-m", "hatchling", "build", "--target", "wheel", cwd=repository)
    (wheel,) = repository.glob("dist/*-py3-none-any.whl")
    outside = install(wheel, target)
    assert len(EXAMPLES) >= 3
    for example in EXAMPLES:
        assert_example_works(shutil.copy(example, tmp_path), **outside)


@pytest.mark.exhaustive
def test_pip_installs_from_git(tmp_path):
    pytest.importorskip("hatchling")
    install(f"git+{new_repository(tmp_path / 'repository').as_uri()}", tmp_path / "site")


@pytest.mark.gpu
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_on_the_kernels(example):
    if "from transformers" in example.read_text():
        pytest.importorskip("transformers")
    assert_example_works(example)
