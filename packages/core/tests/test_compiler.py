"""Compilation and its disk cache. None of this needs a GPU."""

import logging
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from harness import run_python
from rafters.bench.kernels import disassembly
from rafters.core import CompileError, cache_dir, compiler
from rafters.core.compiler import Program, missing_headers

SOURCE = """#include "value.cuh"
extern "C" __global__ void fill(config::T* out) { *out = VALUE + config::STEP; }
"""


@pytest.fixture
def program(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RAFTERS_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "rafters")
    (tmp_path / "fill.cu").write_text(SOURCE)
    (tmp_path / "value.cuh").write_text("constexpr int VALUE = 1;")
    return Program(tmp_path / "fill.cu", "fill", "sm_90a", (("T", torch.float32), ("STEP", 1)))


def compilations(caplog):
    return sum(message.startswith("compiling") for message in caplog.messages)


def test_compiles_once(program, caplog):
    assert program.cubin().startswith(b"\x7fELF")
    assert program.cubin() == program.cubin()
    assert compilations(caplog) == 1


def test_every_input_of_the_compiler_is_in_the_key(program):
    cubins = {program.cubin(), replace(program, arch="sm_80").cubin()}
    cubins.add(replace(program, settings=(("T", torch.float32), ("STEP", 2))).cubin())
    program.source.with_name("value.cuh").write_text("constexpr int VALUE = 10;")
    cubins.add(program.cubin())
    program.source.write_text(SOURCE.replace("+", "-"))
    cubins.add(program.cubin())
    assert len(cubins) == 5


def test_the_key_covers_headers_wherever_they_lie(program, tmp_path, monkeypatch, caplog):
    """The kernel includes one from its parent's folder, which includes one of the library's."""
    library = shutil.copytree(compiler.INCLUDE_DIR, tmp_path / "include")
    monkeypatch.setattr(compiler, "INCLUDE_DIR", library)
    (tmp_path / "family").mkdir()
    program = replace(program, source=tmp_path / "family/fill.cu")
    program.source.write_text(SOURCE.replace("value.cuh", "../value.cuh"))
    parents, deep = tmp_path / "value.cuh", library / "rafters/rows/deep.cuh"
    cubins = set()
    for factor, number in ((1, 2), (1, 3), (5, 3)):
        parents.write_text(f"#include <rafters/rows/deep.cuh>\n#define VALUE {factor} * DEEP\n")
        deep.write_text(f"constexpr int DEEP = {number};")
        cubins.add(program.cubin())
    assert len(cubins) == 3
    (library / "rafters/ptx/wgmma.cuh").write_text("// The kernel does not include this.")
    assert program.cubin() in cubins
    assert compilations(caplog) == 3


def test_line_info_names_the_source_and_keeps_the_instructions(program, monkeypatch):
    plain = program.cubin()
    monkeypatch.setenv("RAFTERS_LINEINFO", "1")
    annotated = program.cubin()
    assert [b".debug_line" in cubin for cubin in (plain, annotated)] == [False, True]
    assert program.source.parent.name.encode() in annotated
    before, after = (re.findall(r"\*/\s+(.*;)", disassembly(x)) for x in (plain, annotated))
    assert before == after != []


def test_an_error_shows_the_log(program):
    program.source.write_text(SOURCE.replace("VALUE", "nowhere"))
    with pytest.raises(CompileError, match=r'fill\.cu\(2\): error: identifier "nowhere"'):
        program.cubin()


def flip_a_bit(data):
    return data[:100] + bytes([data[100] ^ 1]) + data[101:]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:200], flip_a_bit])
def test_a_damaged_entry_costs_one_recompile(program, caplog, damage):
    good = program.cubin()
    (entry,) = (file for file in cache_dir().rglob("*") if file.is_file())
    entry.write_bytes(damage(entry.read_bytes()))
    assert program.cubin() == program.cubin() == good
    assert compilations(caplog) == 2


def test_an_unwritable_cache_costs_only_recompiles(program, caplog, monkeypatch):
    good = program.cubin()
    monkeypatch.setenv("RAFTERS_CACHE_DIR", str(program.source / "below a file"))
    assert program.cubin() == program.cubin() == good
    assert compilations(caplog) == 3


def test_a_users_files_in_the_cache_folder_stay(program, monkeypatch):
    """Even as a full cache evicts."""
    monkeypatch.setattr("rafters.core.cache._MAX_BYTES", 1)
    files = [cache_dir() / name for name in ("notes.txt", "tmp/notes.txt", "entries/a/notes.txt")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
        os.utime(file, (0, 0))
    program.cubin()
    assert [file.read_text() for file in files] == ["mine"] * 3
    added = {path.name for path in cache_dir().iterdir()} - {"notes.txt", "tmp", "entries"}
    assert added == {"rafters-cubins"}


@pytest.mark.exhaustive
def test_processes_share_the_cache(program):
    script = (
        "import logging, sys, torch; from pathlib import PosixPath\n"
        "from rafters.core.compiler import Program\n"
        "logging.basicConfig(stream=sys.stdout); logging.getLogger('rafters').setLevel('INFO')\n"
        f"print(len({program!r}.cubin()))"
    )
    with ThreadPoolExecutor() as pool:
        at_once = "".join(pool.map(lambda _: run_python("-c", script), range(2)))
    assert "compiling" in at_once
    assert run_python("-c", script) == f"{len(program.cubin())}\n"


def test_a_full_cache_loses_what_was_used_longest_ago(program, monkeypatch, caplog):
    old, recent, new = (
        replace(program, settings=(("T", torch.int32), ("STEP", n))) for n in (1, 2, 3)
    )
    monkeypatch.setattr("rafters.core.cache._MAX_BYTES", 5 * len(old.cubin()) // 2)
    os.utime(next(cache_dir().rglob("*.cubin")), (0, 0))
    for each in (recent, new, recent, new, old):
        each.cubin()
    assert compilations(caplog) == 4


def test_no_compile_reads_the_cache_and_raises_for_the_rest(program, monkeypatch, caplog):
    good = program.cubin()
    monkeypatch.setenv("RAFTERS_NO_COMPILE", "1")
    assert program.cubin() == good
    with pytest.raises(CompileError, match=r"RAFTERS_NO_COMPILE is set.*lacks fill for sm_80"):
        replace(program, arch="sm_80").cubin()
    assert compilations(caplog) == 1


def test_missing_headers_name_their_package(monkeypatch):
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", lambda _: None)
    assert "install nvidia-cuda-cccl" in missing_headers(("cccl",))


@pytest.mark.parametrize(
    ("ours", "xdg", "expected"),
    [
        ("", "", "/home/u/.cache/rafters"),
        ("", "/x", "/x/rafters"),
        ("", "~/x", "/home/u/x/rafters"),
        ("/y", "/x", "/y"),
        ("~/y", "/x", "/home/u/y"),
    ],
)
def test_cache_folder(monkeypatch, ours, xdg, expected):
    for name, value in {
        "HOME": "/home/u",
        "RAFTERS_CACHE_DIR": ours,
        "XDG_CACHE_HOME": xdg,
    }.items():
        monkeypatch.setenv(name, value)
    assert str(cache_dir()) == expected
