"""Turns an implementation into a call that can be timed, forward or backward."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from rafters.bench.timer import Inputs, Result

Convert = Callable[[torch.Tensor], torch.Tensor]


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


@dataclass
class AttentionCall:
    """Takes the tensors that `forward` takes; for a backward, the output's gradient first.

    What is not to be timed happens on the first call with each set of inputs: a copy into the
    implementation's own layout, and the forward that a backward starts from.
    """

    forward: Callable[..., torch.Tensor]
    is_backward: bool
    to_own: Convert = _unchanged
    view_as_ours: Convert = _unchanged
    detail: str = ""
    _prepared: dict[int, tuple[Inputs, Callable[[], Inputs]]] = field(default_factory=dict)

    def __call__(self, *inputs: torch.Tensor) -> Result:
        if (key := id(inputs[0])) not in self._prepared:
            self._prepared[key] = inputs, self._prepare(inputs)  # holding them keeps the id unique
        return tuple(map(self.view_as_ours, self._prepared[key][1]()))

    def _prepare(self, inputs: Inputs) -> Callable[[], Inputs]:
        own, forward = [self.to_own(x).detach() for x in inputs], self.forward
        if not self.is_backward:
            return lambda: (forward(*own),)
        grad, leaves = own[0], [x.requires_grad_() for x in own[1:]]
        out = forward(*leaves)
        return lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True)
