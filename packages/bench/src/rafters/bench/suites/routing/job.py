"""The inputs, the check and each implementation's call for one workload of the router."""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rafters.bench.backward import BackwardJob
from rafters.bench.baselines import compiled
from rafters.bench.job import UnsupportedError, kernel_of
from rafters.bench.timer import Call, Inputs, Result
from rafters.bench.workload import OURS, backend_of, is_ours
from rafters.selection import route
from rafters.selection.routing.options import Options

_NEAR_TIES = 1e-3  # the share of tokens whose choice rounding may change


class Forward:
    """The inputs are normal logits, and any bias."""

    is_gradient = False

    def __init__(
        self,
        generator: torch.Generator,
        shape: Sequence[int],
        dtype: str,
        biased: bool = False,
        **options: Any,
    ) -> None:
        made: dict[str, Any] = {"generator": generator, "device": generator.device}
        logits = torch.randn(*shape, **made).to(getattr(torch, dtype))
        self.inputs: Inputs = (logits, *[torch.randn(shape[1], **made) / 10] * biased)
        self._options = Options(**options)

    def oracle(self) -> Result:
        return self._ours("torch")(*(x.double() for x in self.inputs))

    def fault(self, results: Inputs, oracle: Inputs, is_ours: bool) -> str | None:
        """A baseline may settle ties as it likes, and give the winners in any order."""
        if is_ours:
            is_right = (results[1] == oracle[1]) & results[0].double().isclose(oracle[0], 2e-6)
        else:
            is_right = results[0].double().sort().values.isclose(oracle[0].sort().values, 1e-3)
        wrong, tokens = int((~is_right).any(-1).sum()), len(is_right)
        return f"{wrong:,} of {tokens:,} tokens are wrong" if wrong > _NEAR_TIES * tokens else None

    def kernel(self, backend: str) -> str:
        return kernel_of(self._ours(backend), self.inputs)

    def _ours(self, backend: str) -> Call:
        options = self._options._asdict()
        return lambda x, bias=None: tuple(route(x, bias=bias, **options, backend=backend))

    def call(self, implementation: str) -> Call:
        if is_ours(implementation):
            return self._ours(backend_of(implementation))
        if implementation == "sgl_kernel":
            return _sgl_kernel(self._options)
        if implementation == "sglang router":
            return _sglang(self._options)
        plain = partial(_in_torch, self._options)
        return compiled(plain) if implementation == "torch.compile" else plain


def _in_torch(options: Options, logits: Tensor, bias: Tensor | None = None) -> Result:
    """With the operators that the models' own code uses."""
    x = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scores = x.sigmoid() if options.is_sigmoid else x.softmax(-1)
    biased = scores if bias is None else scores + bias
    if options.kept_groups < options.groups:
        grouped = biased.unflatten(-1, (options.groups, -1))
        sums = grouped.topk(options.group_top).values.sum(-1)
        is_dropped = torch.ones_like(sums, dtype=torch.bool)
        is_dropped = is_dropped.scatter(-1, sums.topk(options.kept_groups).indices, False)
        biased = grouped.masked_fill(is_dropped[..., None], -torch.inf).flatten(-2)
    weights, experts = biased.topk(options.k)
    weights = weights if bias is None else scores.gather(-1, experts)
    weights = weights / weights.sum(-1, keepdim=True) if options.normalize else weights
    return weights if options.scale == 1 else weights * options.scale, experts


def _sgl_kernel(options: Options) -> Call:
    if options.groups > 1:
        raise UnsupportedError("it has no groups")
    library = importlib.import_module("sgl_kernel")

    def call(logits: Tensor) -> Result:
        dtypes = torch.float32, torch.int32
        results = tuple(logits.new_empty(len(logits), options.k, dtype=x) for x in dtypes)
        library.topk_softmax(*results, logits, options.normalize)
        return results

    return call


def _sglang(options: Options) -> Call:
    if options.groups > 1 and options.group_top != 2:
        raise UnsupportedError("it ranks a group by its two best scores")
    gate = partial(
        importlib.import_module("sglang.kernels.ops.moe.moe_fused_gate").moe_fused_gate,
        renormalize=options.normalize,
        routed_scaling_factor=options.scale,
        apply_routed_scaling_factor_on_output=options.scale != 1,
        num_expert_group=options.groups,
        topk_group=options.kept_groups,
    )
    return lambda logits, bias=None: tuple(gate(logits, bias, options.k, options.score))


class _Trained:
    """For a backward: the logits alone are inputs, and each token's are far from any tie."""

    is_gradient = False

    def __init__(self, forward: Forward) -> None:
        logits, *bias = forward.inputs
        ranks = logits.float().argsort(-1).argsort(-1)
        self.inputs: Inputs = ((ranks / 64 - 2).to(logits.dtype),)
        self._forward, self._bias = forward, [x * 0 for x in bias]
        self.oracle, self.kernel = forward.oracle, forward.kernel

    def call(self, implementation: str) -> Call:
        call = self._forward.call(implementation)
        return lambda logits: call(logits, *self._bias)


def Job(
    generator: torch.Generator, backward: bool = False, **options: Any
) -> Forward | BackwardJob:
    job = Forward(generator, **options)
    if not backward:
        return job
    return BackwardJob(
        _Trained(job),
        generator,
        (options["shape"][0], options["k"]),
        f"{OURS}:torch",
        torch.float32,
    )
