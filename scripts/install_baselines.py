"""Installs the pinned baselines into the locked environment that runs this script.

NATTEN cannot be in `baselines.lock`, because it is built for one torch and one GPU.
docs/environments.md describes its two routes.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

NATTEN = "0.21.6"  # the last for which its makers have a wheel for the locked torch

_LOCK = Path(__file__).resolve().parents[1] / "baselines.lock"
_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
_BYTES_PER_COMPILER = 11 << 30  # nvcc takes 10 GiB for NATTEN's largest file
_TORCH = torch.__version__.partition("+")[0]
_BUILD = f"torch{_TORCH}cu{torch.version.cuda}".replace(".", "")
"""As NATTEN's makers label a wheel."""


def install_natten(wheels: Path) -> None:
    install = (*_PIP, "install", "--no-deps", "--only-binary=:all:")
    makers = f"natten=={NATTEN}+{_BUILD}"
    if subprocess.run([*install, makers], capture_output=True).returncode == 0:
        print(f"Installed {makers}, its makers' wheel.")
        return
    print(
        f"pip finds no {makers}, so NATTEN comes from its source. To use its makers' wheel, set "
        "PIP_FIND_LINKS to the index that NATTEN's install page names."
    )
    arch = _cuda_arch()
    folder = wheels / f"natten-{NATTEN}-{_BUILD}-{arch or 'cpu'}-{sys.implementation.cache_tag}"
    if not any(folder.glob("*.whl")):
        _build(arch, folder)
    subprocess.run([*install, "--force-reinstall", *folder.glob("*.whl")], check=True)
    print(f"Installed the build of NATTEN that is kept in {folder}.")


def _cuda_arch() -> str:
    """Empty if there is no GPU to build for. NATTEN then leaves out its compiled library."""
    if not (chosen := os.environ.get("NATTEN_CUDA_ARCH", "")) and torch.cuda.is_available():
        return "{}.{}".format(*torch.cuda.get_device_capability())
    return chosen


def _build(arch: str, folder: Path) -> None:
    # NATTEN's build starts whichever `python` is first on the PATH.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if arch and (absent := [t for t in ("cmake", "nvcc") if not shutil.which(t, path=path)]):
        sys.exit(f"install_baselines: building NATTEN needs {' and '.join(absent)} on the PATH")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    compilers = max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_COMPILER))
    variables = {"NATTEN_N_WORKERS": str(compilers), **os.environ}
    variables |= {"PATH": path, "NATTEN_CUDA_ARCH": arch}
    print(f"Building it for {arch}: hours of CPU time." if arch else "Building it without a GPU.")
    # pip's own cache would hand back a build for another torch or GPU.
    options = ("--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", folder)
    subprocess.run([*_PIP, "wheel", *options, f"natten=={NATTEN}"], env=variables, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--natten-only", action="store_true", help="as the tests' oracle")
    parser.add_argument(
        "--wheels", type=Path, default=Path("~/wheels"), help="keeps builds (default: %(default)s)"
    )
    options = parser.parse_args()
    if f"torch=={_TORCH}" not in _LOCK.read_text().splitlines():
        sys.exit(f"install_baselines: torch {_TORCH} is not the lock's; see docs/environments.md")
    if not options.natten_only:
        subprocess.run([*_PIP, "install", "--requirement", _LOCK], check=True)
    install_natten(options.wheels.expanduser())
    everything = ("-m", "rafters", "info", "--require-baselines")
    check = ("-c", "import natten") if options.natten_only else everything
    subprocess.run([sys.executable, *check], check=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"install_baselines: `{' '.join(map(str, error.cmd))}` failed")
