"""Makes a Hopper GPU stand in for an older one: `pytest --as-gpu sm_86`.

Plans are made for the older GPU, and kernels compiled to its PTX, which has no Hopper instruction.
Only the last step, from PTX to machine code, is for the GPU that is there.
"""

import os
import sys

import cuda.core
from triton.backends.nvidia.compiler import CUDABackend

from rafters.core import cache_dir, device


def pretend(gpu):
    # These binaries do not run on the GPU that their cache keys name.
    folder = cache_dir() / f"as-{gpu.arch}"
    os.environ |= {"RAFTERS_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": f"{folder}-triton"}

    real_gpu_of = device.gpu_of
    for name, module in list(sys.modules.items()):
        if name.startswith("rafters.") and getattr(module, "gpu_of", None) is real_gpu_of:
            module.gpu_of = lambda where: real_gpu_of(where) and gpu

    compile_program, make_cubin = cuda.core.Program.compile, CUDABackend.make_cubin

    def through_ptx(program, target):
        ptx = compile_program(program, "ptx").code.decode()
        if f".target {gpu.arch}\n" not in ptx:  # a test that only compiles, for some other GPU
            return compile_program(program, target)
        options = cuda.core.ProgramOptions(arch="sm_90")
        return compile_program(cuda.core.Program(ptx, "ptx", options), target)

    def triton_for_hopper(backend, ptx, metadata, options, capability):
        if f"sm_{capability}" != gpu.arch:
            return make_cubin(backend, ptx, metadata, options, capability)
        assert metadata["shared"] <= gpu.shared_bytes_per_block
        return make_cubin(backend, ptx, metadata, options, 90)

    cuda.core.Program = type("Program", (cuda.core.Program,), {"compile": through_ptx})
    CUDABackend.make_cubin = triton_for_hopper
