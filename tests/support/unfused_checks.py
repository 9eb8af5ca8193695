"""The definition of unfused attention's two steps, and seeded random calls to hold against it."""

import itertools
import math
import random

import torch

from attention_checks import LAYOUTS, ON_GPU, keys_of, laid_out
from harness import DTYPES, assert_accurate, normal
from rafters.attention import compat


def slots_of(grid, size, dilation, causal):
    """By query and slot: the key, whether the slot is used, and the bias's entry on each axis."""
    keys, used, entries = [], [], []
    for query in itertools.product(*map(range, grid)):
        axes = list(zip(query, grid, size, dilation, causal, strict=True))
        listed = [[*keys_of(i, n, k, 1, d, c), *[None] * k][:k] for i, n, k, d, c in axes]
        for key in itertools.product(*listed):
            used.append(None not in key)
            at = key if used[-1] else query
            keys.append(sum(j * math.prod(grid[a + 1 :]) for a, j in enumerate(at)))
            entries.append(
                [(j - i) // d + k - 1 for j, (i, _, k, d, _) in zip(at, axes, strict=True)]
            )
    shape = (math.prod(grid), math.prod(size))
    entries = torch.tensor(entries).view(*shape, -1).unbind(-1)
    return torch.tensor(keys).view(shape), torch.tensor(used).view(shape), entries


def _slots(x, *window):
    rank = x.ndim - 3
    per_axis = [o if isinstance(o, (list, tuple)) else [o] * rank for o in window]
    keys, used, entries = slots_of(x.shape[2:-1], *per_axis)
    return keys.to(x.device), used.to(x.device), [e.to(x.device) for e in entries]


def qk_oracle(query, key, kernel_size, dilation=1, additional_keys=None, is_causal=False, rpb=None):
    keys, used, entries = _slots(key, kernel_size, dilation, is_causal)
    q, k = query.flatten(2, -2), key.flatten(2, -2)
    scores = (q @ k.mT).gather(-1, keys.expand(*q.shape[:2], -1, -1))
    scores = (scores + (0 if rpb is None else rpb[:, *entries])).where(used, -math.inf)
    if additional_keys is not None:
        scores = torch.cat([scores, q @ additional_keys.mT], -1)
    return scores.unflatten(2, query.shape[2:-1])


def av_oracle(attn, value, kernel_size, dilation=1, additional_values=None, is_causal=False):
    keys, used, _ = _slots(value, kernel_size, dilation, is_causal)
    weights, v = attn.flatten(2, -2), value.flatten(2, -2)
    near, far = weights[..., : keys.shape[1]].where(used, 0), weights[..., keys.shape[1] :]
    matrix = v.new_zeros(*v.shape[:3], v.shape[2]).scatter_add(-1, keys.expand_as(near), near)
    out = matrix @ v + (0 if additional_values is None else far @ additional_values)
    return out.view(value.shape)


ORACLES = {"qk": qk_oracle, "av": av_oracle}


def results(function, arguments, grad, dtype=None):
    """The result, then each tensor's gradient."""
    leaves = {
        name: x.to(dtype or x.dtype).detach().requires_grad_()
        for name, x in arguments.items()
        if torch.is_tensor(x)
    }
    out = function(**arguments | leaves)
    return out.detach(), *torch.autograd.grad(out, [*leaves.values()], grad.to(out.dtype))


def on(backend, step, arguments, grad):
    function = getattr(compat, f"na{grad.ndim - 3}d_{step}")
    return results(function, {**arguments, "backend": backend}, grad)


def check(backend, step, arguments, grad):
    exact = results(ORACLES[step], arguments, grad, torch.float64)
    plain, ours = (on(name, step, arguments, grad) for name in ("torch", backend))
    assert ours[0].is_contiguous()
    for i, compared in enumerate(zip(ours, exact, plain, strict=True)):
        if compared[0].numel():
            assert_accurate(*compared, gradient=i > 0)


def random_step(seed):
    """Which step, any mix of its options, and a gradient. Small, if it is for the interpreter."""
    rng, step = random.Random(seed), ("qk", "av")[seed % 2]
    rank, dtype = 1 + seed // 2 % 3, DTYPES[seed // 6 % 3]
    longest = ({1: 300, 2: 30, 3: 9} if ON_GPU else {1: 70, 2: 11, 3: 5})[rank]
    grid = [rng.randint(1 if rng.random() < 0.1 else longest // 2, longest) for _ in range(rank)]
    dilation = [rng.choice([1, rng.randint(1, min(n, 4 if ON_GPU else 2))]) for n in grid]
    size = [rng.randint(1, min(n // d, 36 // rank**2)) for n, d in zip(grid, dilation, strict=True)]
    outer = rng.choice([(2, 3), (3, 1)] if ON_GPU else [(1, 2), (2, 1)])
    dim = rng.choice([16, 32, 32, 64, 128, 256, rng.randint(1, 700), rng.randint(1, 16)])
    more = rng.choice([None, None, rng.randint(0, 40)])
    slots = math.prod(size) + (more or 0)

    def tensor(*shape):
        x = normal(outer[0], *shape[:-1], outer[1], shape[-1], dtype=dtype)
        return laid_out(x, rng.choice(["heads first", rng.choice(LAYOUTS)])).movedim(-2, 1)

    arguments = {"kernel_size": size, "dilation": dilation}
    arguments["is_causal"] = [rng.random() < 0.3 for _ in grid]
    additional = None if more is None else tensor(more, dim)
    if step == "av":
        arguments |= {"attn": tensor(*grid, slots), "value": tensor(*grid, dim)}
        return step, arguments | {"additional_values": additional}, tensor(*grid, dim)
    arguments |= {"query": tensor(*grid, dim), "key": tensor(*grid, dim)}
    if rng.random() < 0.6:
        table = (outer[1], *(2 * k - 1 for k in size))
        arguments["rpb"] = normal(*table, dtype=rng.choice([dtype, torch.float32]))
    return step, arguments | {"additional_keys": additional}, tensor(*grid, slots)
