"""Times a backward through autograd, without its forward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from rafters.bench.job import Job
from rafters.bench.timer import Call, Inputs, Result, tensors_of


def recorded(forward: Call, grad: torch.Tensor, *inputs: torch.Tensor) -> Callable[[], Inputs]:
    """Runs the forward now. The function returns the gradients that its first result sends back."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out, trained = tensors_of(forward(*leaves))[0], [x for x in leaves if x.requires_grad]
    return lambda: torch.autograd.grad(out, trained, grad, retain_graph=True)


@dataclass
class PreparedCall:
    """What is not to be timed happens in `prepare`, on the first call with each set of inputs."""

    prepare: Callable[..., Callable[[], Inputs]]
    detail: str = ""
    _prepared: dict[int, tuple[Inputs, Callable[[], Inputs]]] = field(default_factory=dict)

    def __call__(self, *inputs: torch.Tensor) -> Result:
        if (key := id(inputs[0])) not in self._prepared:
            self._prepared[key] = inputs, self.prepare(*inputs)  # holding them keeps the id unique
        return self._prepared[key][1]()


class BackwardJob:
    """The backward of another job. Its inputs are the result's gradient, then that job's."""

    is_gradient = True

    def __init__(
        self,
        forward: Job,
        generator: torch.Generator,
        result_shape: Sequence[int],
        reference: str,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`reference` is the implementation that gives the oracle, in float64. The result's `dtype`
        is by default the first input's."""
        self._forward, self._reference = forward, reference
        grad = forward.inputs[0].new_empty(result_shape, dtype=dtype).normal_(generator=generator)
        self.inputs: Inputs = (grad, *forward.inputs)

    def oracle(self) -> Result:
        return self.call(self._reference)(*(x.double() for x in self.inputs))

    def kernel(self, backend: str) -> str:
        """The forward's."""
        return self._forward.kernel(backend)

    def call(self, implementation: str) -> Call:
        forward = self._forward.call(implementation)
        return PreparedCall(lambda *inputs: recorded(forward, *inputs))
