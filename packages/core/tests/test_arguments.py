"""A kernel compiles only if its structs are what its launcher packs. None of this needs a GPU."""

import struct
from dataclasses import replace

import pytest
import torch

from harness import H100
from rafters.core import CompileError
from rafters.core.arguments import f32, i32, i64, pack
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec

SOURCE = """
struct Tensors { const float* x; float* y; };
struct Axis { int size, stride; };
struct Arguments { int count; i64 offsets[2]; Axis axes[2]; float scale; };
extern "C" __global__ void scale(Tensors t, Arguments a) { *t.y = *t.x * a.scale; }
"""
COUNT, OFFSETS, SCALE = i32(count=1), i64(offsets=(2, 3)), f32(scale=0.5)
AXES = i32(axes=[{"size": 4, "stride": 5}, {"size": 6, "stride": 7}])
X, Y = (TensorSpec.contiguous(name, torch.float32, (1,)) for name in "xy")


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setenv("RAFTERS_CACHE_DIR", str(tmp_path))
    source, arguments = tmp_path / "scale.cu", COUNT + OFFSETS + AXES + SCALE
    source.write_text(SOURCE)
    return CudaLaunch(H100, source, "scale", {}, {"x": X, "y": Y}, arguments, 1, 32)


def test_the_host_pads_as_the_compiler_does(launch):
    assert launch.cubin().startswith(b"\x7fELF")
    assert pack(launch.arguments) == struct.pack("=i4x2q4if4x", 1, 2, 3, 4, 5, 6, 7, 0.5)


@pytest.mark.parametrize(
    "changes",
    [
        {"arguments": COUNT + OFFSETS + AXES},
        {"arguments": COUNT + OFFSETS + AXES + i32(scale=1)},
        {"arguments": i64(count=1) + OFFSETS + AXES + SCALE},
        {"arguments": COUNT + i64(offsets=(2,)) + AXES + SCALE},
        {"arguments": COUNT + OFFSETS + AXES[::-1] + SCALE},
        {"pointers": {"y": Y, "x": X}},
        {"pointers": {"x": X}},
        {"maps": (None,)},
    ],
    ids=["missing", "type", "width", "length", "order", "swapped", "one pointer", "extra map"],
)
def test_any_other_packing_does_not_compile(launch, changes):
    with pytest.raises(CompileError, match="the host passes something else"):
        replace(launch, **changes).cubin()


def test_a_field_that_hides_in_padding_is_found(launch):
    """It changes no offset and no size, and the kernel would read it as 0."""
    launch.source.write_text(SOURCE.replace("int count;", "int count, forgotten;"))
    with pytest.raises(CompileError, match="the host passes something else"):
        launch.cubin()
