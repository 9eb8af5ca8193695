"""The scratch memory of a float32 product on the 16-bit tensor cores."""

from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch

from rafters.core.device import WARP
from rafters.core.layout import TensorSpec
from rafters.linalg.matmul.cuda.launch import strides
from rafters.linalg.matmul.problem import Problem

_SCALE_BYTES, _REPAIR_INFO_BYTES = 16, 4 * (WARP + 2)


class Scratch(NamedTuple):
    """Offsets in bytes. It holds the parts of A and of B that split.cu writes, a `RowScale` for
    each row of A and of B, and the `RepairInfo`s."""

    blocks: int  # of bf16x6.cu, if it is launched
    takeover_work: int  # see repair_info.cuh
    b_parts: int
    a_scales: int
    b_scales: int
    repair_info: int
    end: int

    @classmethod
    def of(
        cls, problem: Problem, part_bytes: tuple[int, ...], blocks: int, takeover_work: int = 0
    ) -> Self:
        scales = [x.count * x.rows * _SCALE_BYTES for x in (problem.a, problem.b)]
        sizes = [*part_bytes, *scales, (1 + blocks) * _REPAIR_INFO_BYTES]
        return cls(blocks, takeover_work, *accumulate(sizes))

    @property
    def tensor(self) -> TensorSpec:
        return TensorSpec.contiguous("scratch", torch.int8, (self.end,))

    def layout(self, problem: Problem) -> dict[str, Any]:
        """The fields of a `ScratchLayout`."""
        of_a, of_b = (strides(x.packed("scratch", x.dtype, 1)) for x in (problem.a, problem.b))
        return {
            "rows": {"offset": self.a_scales, "strides": of_a},
            "columns": {"offset": self.b_scales, "strides": of_b},
            "repair_info_offset": self.repair_info,
            "takeover_work": self.takeover_work,
        }
