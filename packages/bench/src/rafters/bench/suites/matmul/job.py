"""The inputs, the oracle and each implementation's call for one matmul workload."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rafters.bench.accuracy import matmul_tolerance
from rafters.bench.backward import BackwardJob
from rafters.bench.timer import Call, Inputs, Result
from rafters.bench.workload import backend_of, is_ours
from rafters.linalg import linear, matmul
from rafters.linalg.matmul.linear import LINEAR
from rafters.linalg.matmul.ops import MATMUL


def _with_infinity(a: Tensor, b: Tensor) -> Inputs:
    a[0, 0] = torch.inf
    return a, b


# From normal operands.
_DATA: dict[str, Callable[[Tensor, Tensor], Inputs]] = {
    "normal": lambda a, b: (a, b),
    "uniform": lambda a, b: (torch.special.ndtr(a), torch.special.ndtr(b)),
    "scaled": lambda a, b: (a * (8 * a[:, :1]).exp(), b * (8 * b[:1]).exp()),
    "infinity": _with_infinity,
    "lognormal": lambda a, b: (a.exp(), b.exp()),
    "heavy": lambda a, b: ((3 * a).exp(), (3 * b).exp()),
}


class Product:
    is_gradient = False

    def __init__(
        self,
        generator: torch.Generator,
        shape: Sequence[int],
        dtype: str,
        precision: str,
        data: str = "normal",
        column_major: Sequence[bool] = (False, False),
    ) -> None:
        rows, columns, depth = shape
        where: dict[str, Any] = {"generator": generator, "device": generator.device}
        a, b = (
            torch.randn(sizes, dtype=getattr(torch, dtype), **where)
            for sizes in ((rows, depth), (depth, columns))
        )
        self.inputs: Inputs = tuple(
            x.T.contiguous().T if flag else x
            for x, flag in zip(_DATA[data](a, b), column_major, strict=True)
        )
        self._precision, self.result_shape = precision, (rows, columns)

    def oracle(self) -> Result:
        return torch.mm(*(x.double() for x in self.inputs))

    def bound(self, torch_error: float) -> float:
        return matmul_tolerance(torch_error, self.inputs[0].dtype, self._precision)

    def kernel(self, backend: str) -> str:
        return MATMUL.select(self.inputs, (self._precision,), backend)[0].name

    def call(self, implementation: str) -> Call:
        precision = self._precision
        if not is_ours(implementation):
            return _mm_in_tf32 if precision == "tf32" else torch.mm
        backend = backend_of(implementation)
        return lambda a, b: matmul(a, b, precision=precision, backend=backend)


class Layer(Product):
    """With a weight as `nn.Linear` stores it, and a bias."""

    def __init__(self, generator: torch.Generator, **options: Any) -> None:
        super().__init__(generator, **options)
        x, b = self.inputs
        self.inputs = (x, b.T.contiguous(), b[0].clone())

    def oracle(self) -> Result:
        return torch.nn.functional.linear(*(x.double() for x in self.inputs))

    def kernel(self, backend: str) -> str:
        return LINEAR.select(self.inputs, (self._precision, None), backend)[0].name

    def call(self, implementation: str) -> Call:
        if not is_ours(implementation):
            return torch.nn.functional.linear
        return partial(linear, backend=backend_of(implementation))


class Gradients(BackwardJob):
    """Each is a product, and has a product's bound."""

    def __init__(self, product: Product, generator: torch.Generator) -> None:
        super().__init__(product, generator, product.result_shape, reference="torch")
        self.bound = product.bound


def Job(
    generator: torch.Generator, backward: bool = False, layer: bool = False, **options: Any
) -> Product | Gradients:
    product = (Layer if layer else Product)(generator, **options)
    return Gradients(product, generator) if backward else product


def _mm_in_tf32(a: Tensor, b: Tensor) -> Tensor:
    switches: Any = torch.backends.cuda.matmul
    former, switches.fp32_precision = switches.fp32_precision, "tf32"
    try:
        return torch.mm(a, b)
    finally:
        switches.fp32_precision = former
