"""A liveness analysis of a kernel's PTX, which finds uninitialized values without a GPU."""

import re
from dataclasses import dataclass, field

from cuda.bindings import nvrtc

from rafters.core.compiler import STANDARD

_INSTRUCTION = re.compile(r"[\s{]*(@!?%?\w+)?\s*([a-z][\w.:]*)\s*(\{.*?\}|[^,]*)(.*)")
_registers = re.compile(r"%(?:r|rd|rs|f|fd|p)\d+").findall


@dataclass
class _Block:
    label: str | None = None
    live: set = field(default_factory=set)  # on entry
    written: set = field(default_factory=set)
    jump: str | None = None
    falls_through: bool = True


def ptx_of(program):
    options = [f"-arch={program.arch.replace('sm', 'compute')}", f"-std={STANDARD}"]
    options += [f"-I{folder}" for folder in program.include_dirs()]
    _, handle = nvrtc.nvrtcCreateProgram(program._code().encode(), b"kernel.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(handle, len(options), [x.encode() for x in options]) == (0,)
    nvrtc.nvrtcGetPTX(handle, text := b" " * nvrtc.nvrtcGetPTXSize(handle)[1])
    return text.decode()


def _blocks(ptx):
    blocks = [_Block()]
    for line in re.split("[\n;]", re.sub("//.*", "", ptx[ptx.index(".entry") :])):
        if label := re.match(r"(\$L__BB\w+):", line):
            blocks.append(_Block(label[1]))
        elif instruction := _INSTRUCTION.match(line):
            (guard, name, first, rest), block = instruction.groups(""), blocks[-1]
            only_reads = first.startswith("[") or name.startswith(("bar.sync", "bar.warp"))
            block.live |= set(_registers(guard + rest + first * only_reads)) - block.written
            block.written |= set(_registers(first * (not only_reads)))
            if name.startswith(("bra", "ret", "exit")):
                block.jump, block.falls_through = first.strip() or None, bool(guard)
                blocks.append(_Block())
    return blocks


def read_before_written(ptx):
    """The registers for which that holds on some path."""
    blocks, count = _blocks(ptx), None
    by_label = {block.label: block for block in blocks if block.label}
    while count != (count := sum(len(block.live) for block in blocks)):
        for block, following in zip(blocks[-2::-1], blocks[::-1], strict=False):
            for successor in [by_label.get(block.jump), following if block.falls_through else None]:
                block.live |= successor.live - block.written if successor else set()
    return blocks[0].live
