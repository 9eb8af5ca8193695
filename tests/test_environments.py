"""make, conda and Nix install the same locked versions."""

import json
import os
import re
import shutil
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from checkout import append
from harness import ROOT, run

NIX = ("nix", "--extra-experimental-features", "nix-command flakes", "--offline")
needs_nix = pytest.mark.skipif(not shutil.which("nix"), reason="needs Nix")

# Has only what the flake may use of nixpkgs, so that a misspelt name fails.
STAND_IN = """{
  outputs = _: {
    legacyPackages.x86_64-linux = {
      mkShell = shell: shell;
      lib.makeLibraryPath = list: builtins.concatStringsSep ":" (map (p: "${p}/lib") list);
      stdenv.cc.cc.lib = "/gcc";
    } // builtins.listToAttrs (map (name: { inherit name; value = "/${name}"; })
      [ "actionlint" "git" "gnumake" "python312" "shellcheck" "uv" "zlib" ]);
  };
}"""


def pins(lock):
    lines = (ROOT / lock).read_text().splitlines()
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+)?", line) for line in lines)
    found = {}
    for pin in map(Requirement, lines):
        found.setdefault(pin.name, set()).add(next(iter(pin.specifier)).version)
    return found


def conda_dependencies():
    environment = yaml.safe_load((ROOT / "environment.yml").read_text())
    assert environment["channels"] == ["conda-forge"]
    return environment["dependencies"]


@pytest.mark.parametrize(
    ("lock", "extras"), [("requirements.lock", ["cub", "dev"]), ("baselines.lock", ["baselines"])]
)
def test_a_lock_pins_every_requirement_and_names_no_address(lock, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    pinned = pins(lock)
    for wanted in map(Requirement, project["dependencies"] + optional):
        assert wanted.name == "rafters" or all(v in wanted.specifier for v in pinned[wanted.name])


def test_the_baselines_move_no_locked_version():
    locked, added = pins("requirements.lock"), pins("baselines.lock")
    assert "torch" in added
    assert {name: locked.get(name, versions) for name, versions in added.items()} == added


def test_conda_takes_python_packages_from_the_lock_alone():
    *tools, pip = conda_dependencies()
    assert pip == {"pip": ["--requirement requirements.lock", "--editable ."]}
    assert not {tool.partition("=")[0] for tool in tools} & set(pins("requirements.lock"))


def test_conda_and_nix_have_the_same_python():
    (version,) = set(re.findall(r"pkgs\.python(\w+)", (ROOT / "flake.nix").read_text()))
    assert f"python={version[0]}.{version[1:]}" in conda_dependencies()


@pytest.fixture
def flake(tmp_path):
    folder = tmp_path / "a checkout"
    shutil.copytree(ROOT / "nix", folder / "nix")
    for name in ("flake.nix", "flake.lock", "Makefile", "pyproject.toml", "requirements.lock"):
        shutil.copy(ROOT / name, folder)
    return folder


def nix(flake, *arguments):
    """In a store of its own, which needs no daemon."""
    home = flake.parent
    shutil.copytree(flake, home / "flake")  # a flake's address cannot hold a space
    store = ("--store", home / "store", "--option", "flake-registry", "")
    try:
        where = {"cwd": home / "flake", "HOME": home, "LD_LIBRARY_PATH": None}
        return json.loads(run(*NIX, *store, *arguments, "--json", **where))
    finally:
        run("chmod", "-R", "u+w", home)


@needs_nix
def test_the_flake_lock_is_current(flake):
    metadata = nix(flake, "flake", "metadata", "--no-update-lock-file", "path:.")
    assert metadata["locks"] == json.loads((ROOT / "flake.lock").read_text())


@needs_nix
def test_the_flake_evaluates(flake, tmp_path):
    append(tmp_path / "nixpkgs/flake.nix", STAND_IN)
    stand_in = ("--override-input", "nixpkgs", f"path:{tmp_path}/nixpkgs")
    shell = nix(flake, "eval", *stand_in, "path:.#devShells.x86_64-linux.default")
    assert {"/git", "/gnumake", "/uv"} < set(shell["packages"])
    assert shell["RAFTERS_NIX_PYTHON"] == "/python312"
    assert shell["RAFTERS_NIX_LIBRARIES"] == "/gcc/lib:/zlib/lib"
    hook = tmp_path / "store" / shell["shellHook"].removeprefix("source /")
    assert hook.read_text() == (ROOT / "nix/shell-hook.sh").read_text()


@pytest.mark.parametrize("has_driver", [True, False])
def test_the_shell_hook(flake, tmp_path, has_driver):
    """With the real Makefile. Python and uv are stand-ins that log their arguments."""
    python, host, log = tmp_path / "hash-python", tmp_path / "host", tmp_path / "log"
    append(python / "bin/python3", '#!/bin/sh\n[ "$2" != venv ] || mkdir -p "$3"\n')
    append(python / "bin/uv", f'#!/bin/sh\necho "$@" >> {log}\n')
    run("chmod", "-R", "+x", python)
    driver = ["libcuda.so.1", "libnvidia-ml.so.1"] * has_driver
    for name in ["libc.so.6", "libstdc++.so.6", *driver]:
        append(host / name, "")

    def enter():
        output = run(
            *("bash", "-c", "source shell-hook.sh; env -0"),
            cwd=flake / "nix",
            PATH=f"{python}/bin:{os.environ['PATH']}",
            RAFTERS_NIX_PYTHON=python,
            RAFTERS_NIX_LIBRARIES="/gcc/lib",
            RAFTERS_DRIVER_DIR=host,
            TRITON_LIBCUDA_PATH=None,
            MAKEFLAGS=None,
        )
        return dict(entry.split("=", 1) for entry in output.split("\0") if entry)

    enter()
    shell = enter()
    links = flake / ".nix/driver"
    assert sorted(link.name for link in links.glob("*")) == driver
    assert shell["LD_LIBRARY_PATH"] == f"{links}:" * has_driver + "/gcc/lib"
    assert shell.get("TRITON_LIBCUDA_PATH") == (str(links) if has_driver else None)
    assert shell["PATH"].startswith(f"{flake}/.nix/hash-python/bin:")
    assert "PYTHONPATH" not in shell
    locked, project = log.read_text().splitlines()  # once, not on each entry
    assert locked.endswith("--requirement requirements.lock")
    assert project.endswith("--no-deps --no-build-isolation --editable .")
