"""Which kernel serves which input. The four operators' tables differ only in their launchers."""

from rafters.attention.unfused.problem import Problem
from rafters.attention.unfused.triton import tiling
from rafters.core.backend import TORCH, Backend, imported_on_use, kernel_row


def table(name: str) -> tuple[Backend[Problem], ...]:
    launches = imported_on_use("rafters.attention.unfused.triton.launch", name)
    return kernel_row("triton.slots", launches, tiling.refusal), TORCH
