"""The losses as PyTorch's own operators give them, and the comparison with those in float64."""

import torch
from torch.nn import functional

from harness import DEVICE
from operators import weights_for
from rafters.bench.accuracy import relative_error, tolerance


def _capped(logits, softcap):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def plain_cross_entropy(logits, target, *, z_loss=0.0, softcap=None, weight=None, **options):
    z, flat = _capped(logits, softcap).reshape(-1, logits.shape[-1]), target.flatten().long()
    weight = None if weight is None else weight.to(z.dtype)
    loss = functional.cross_entropy(z, flat, weight, **options)
    if z_loss:
        is_counted = flat != options.get("ignore_index", -100)
        terms, reduction = (
            z_loss * z.logsumexp(-1) ** 2 * is_counted,
            options.get("reduction", "mean"),
        )
        total = is_counted.sum() if weight is None else weight[flat[is_counted]].sum()
        loss = loss + {"none": terms, "sum": terms.sum(), "mean": terms.sum() / total}[reduction]
    return loss.view(target.shape if loss.ndim else ())


def plain_token_logprobs(logits, tokens, *, temperature=1.0, softcap=None, ignore_index=-100):
    z, is_counted = _capped(logits, softcap) / temperature, tokens != ignore_index
    logs = z.log_softmax(-1)
    logprob = logs.gather(-1, (tokens * is_counted).long()[..., None])[..., 0]
    entropy = -(logs.exp() * logs.masked_fill(logs.isinf(), 0)).sum(-1)
    return tuple(torch.where(is_counted, x, 0) for x in (logprob, entropy, z.logsumexp(-1)))


def targets(shape, classes, ignored=0.2, ignore_index=-100):
    """The first is never ignored."""
    found = torch.randint(classes, shape, device=DEVICE)
    is_ignored = torch.rand(shape, device=DEVICE) < ignored
    is_ignored.view(-1)[:1] = False
    return found.masked_fill(is_ignored, ignore_index)


def step(function, *trained):
    """Its results, then the gradients of the sum of their weighted elements."""
    leaves = [x.detach().requires_grad_() for x in trained]
    results = function(*leaves)
    results = [results] if isinstance(results, torch.Tensor) else results
    gradients = torch.autograd.grad(results, leaves, [*map(weights_for, results)])
    return [*(x.detach() for x in results), *gradients]


def check(ours, plain, *trained, slack=1, least=0):
    """Ours is as close to float64 as the promise asks, given the error of PyTorch's operators."""
    exact = step(plain, *(x.double() for x in trained))
    found, theirs = step(ours, *trained), step(plain, *trained)
    for i, (own, oracle, other) in enumerate(zip(found, exact, theirs, strict=True)):
        is_gradient = i >= len(found) - len(trained)
        bound = slack * tolerance(relative_error(other, oracle), own.dtype, gradient=is_gradient)
        assert own.dtype == other.dtype
        assert relative_error(own, oracle) <= max(bound, least) < 0.2, (i, tuple(own.shape))
    return found
