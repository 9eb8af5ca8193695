"""Who may import or include whom, as docs/architecture.md states it."""

import ast
import re

import pytest

from harness import ROOT

KERNEL_PACKAGES = ("attention", "linalg", "selection", "softmax")
# Code under one of a pair uses nothing under the other.
SIBLINGS = [
    ("attention.cuda.strip", "attention.cuda.sm90"),
    ("linalg.matmul", "linalg.hadamard"),
    *((f"{x}.cuda", f"{x}.triton") for x in ("attention", "selection", "softmax", "softmax.loss")),
    *((f"selection.{x}.cuda", f"selection.{x}.triton") for x in ("routing", "sampling")),
    *((f"linalg.{x}.cuda", f"linalg.{x}.triton") for x in ("matmul", "hadamard")),
]
# (who, whom): the first must not use the second.
FORBIDDEN = [
    *((a, b) for a in ("core", *KERNEL_PACKAGES) for b in (*KERNEL_PACKAGES, "bench") if a != b),
    *SIBLINGS,
    *(pair[::-1] for pair in SIBLINGS),
    ("core.include.rafters.ptx", "core.include.rafters.rows"),
]


def name_of(file):
    """Such as "softmax.cuda.warp", for a module or a header."""
    parts = file.resolve().with_suffix("").parts
    return ".".join(parts[len(parts) - parts[::-1].index("src") + 1 :])


def used_by(file):
    text = file.read_text()
    if file.suffix != ".py":
        yield from (name_of(file.parent / x) for x in re.findall(r'#include "(.*?)"', text))
        for header in re.findall(r"#include <(rafters/.*?)\.cuh>", text):
            yield f"core.include.{header.replace('/', '.')}"
        return
    for node in ast.walk(ast.parse(text)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file}: imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"rafters[\w.]+", str(node.value)):
            names = [node.value]  # for `importlib`
        yield from (name.removeprefix("rafters.") for name in names if name.startswith("rafters."))


def violations(files):
    return [
        f"{name_of(file)} uses {used}"
        for file in files
        for used in used_by(file)
        for who, whom in FORBIDDEN
        if f"{name_of(file)}.".startswith(f"{who}.") and f"{used}.".startswith(f"{whom}.")
    ]


def test_the_source_keeps_the_rules():
    files = [x for x in ROOT.glob("packages/*/src/**/*") if x.suffix in (".py", ".cu", ".cuh")]
    names = [name_of(file) for file in files]
    assert all(any(name.startswith(f"{who}.") for name in names) for who, _ in FORBIDDEN)
    assert violations(files) == []


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("core/plan.py", "import rafters.softmax"),
        ("softmax/ops.py", "def f():\n    from rafters import bench"),
        ("selection/ops.py", "import_module('rafters.softmax.ops')"),
        ("attention/cuda/sm90/launch.py", "from rafters.attention.cuda import strip"),
        ("attention/cuda/strip/forward.cu", '#include "../sm90/masks.cuh"'),
        ("selection/cuda/warp.cu", '#include "../../softmax/cuda/math.cuh"'),
        ("core/include/rafters/ptx/mma.cuh", "#include <rafters/rows/keys.cuh>"),
    ],
)
def test_a_broken_rule_is_found(tmp_path, path, code):
    file = tmp_path / "src/rafters" / path
    file.parent.mkdir(parents=True)
    file.write_text(code)
    assert len(violations([file])) == 1
