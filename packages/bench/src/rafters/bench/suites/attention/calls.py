"""Turns an implementation into a call that can be timed, forward or backward."""

from collections.abc import Callable
from functools import partial

import torch

from rafters.bench.backward import PreparedCall, recorded
from rafters.bench.timer import Inputs, tensors_of

Convert = Callable[[torch.Tensor], torch.Tensor]


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


class AttentionCall(PreparedCall):
    """Takes the tensors that `forward` takes; for a backward, the output's gradient first.

    The copy into the implementation's own layout is not timed.
    """

    def __init__(
        self,
        forward: Callable[..., torch.Tensor],
        is_backward: bool,
        to_own: Convert = _unchanged,
        view_as_ours: Convert = _unchanged,
        detail: str = "",
    ) -> None:
        def prepare(*inputs: torch.Tensor) -> Callable[[], Inputs]:
            own = map(to_own, inputs)
            run = recorded(forward, *own) if is_backward else partial(forward, *own)
            return lambda: tuple(map(view_as_ours, tensors_of(run())))

        super().__init__(prepare, detail)
