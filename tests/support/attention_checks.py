"""The dense-mask oracle of neighborhood attention, and seeded random calls to hold against it."""

import math
import random
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from harness import DEVICE, DTYPES, each, normal
from rafters.attention import dispatch, na1d, na2d, na3d, registration
from rafters.bench.accuracy import relative_error, tolerance
from rafters.core.backend import choose

FUNCTIONS = {1: na1d, 2: na2d, 3: na3d}
TRAINED = ("query", "key", "value", "rpb", "additional_keys", "additional_values")
ON_GPU = DEVICE == "cuda"
each_kernel = each(["cuda", "triton"])


def positions_of(i, length, k, s, d, causal, wrap=False):
    """The definition, written apart from the product's. On a ring, they may lie past its ends."""
    r, p = i % d, i // d
    n, g = (length - r + d - 1) // d, p // s * s
    if causal:
        return range(max(min(g + s, n) - k, 0), p + 1)
    lo = g + s // 2 - k // 2
    if wrap:
        return range(lo, lo + k)
    lo = max(min(lo, n - k), 0)
    return range(lo, min(lo + k, n))


def keys_of(i, length, k, s, d, causal, wrap=False):
    return [(i % d + d * t) % length for t in positions_of(i, length, k, s, d, causal, wrap)]


def _per_axis(value, rank):
    return value if isinstance(value, (tuple, list)) else (value,) * rank


def oracle(
    query, key, value, kernel_size, *, stride=1, dilation=1, is_causal=False, wrap=False,
    scale=None, rpb=None, key_mask=None, additional_keys=None, additional_values=None,
    show_logits=id,
):  # fmt: skip
    """(output, lse), through a tokens x tokens mask."""
    _, *grid, heads, dim = query.shape
    window = [_per_axis(x, len(grid)) for x in (kernel_size, stride, dilation, is_causal, wrap)]
    points = torch.cartesian_prod(*map(torch.arange, grid)).view(-1, len(grid)).to(query.device)
    seen, entries = True, []
    for at, length, k, s, d, *kind in zip(points.T, grid, *window, strict=True):
        table = torch.full((length, length), -1)  # each pair's index in rpb
        for i in range(length):
            positions = positions_of(i, length, k, s, d, *kind)
            own = torch.arange(positions.start, positions.stop)
            table[i, (i % d + d * own) % length] = own - i // d + k - 1
        entries.append(table.to(at.device)[at[:, None], at])
        seen = seen & (entries[-1] >= 0)

    def by_head(x):
        return x.flatten(1, -3).transpose(1, 2).repeat_interleave(heads // x.shape[-2], 1)

    scale = dim**-0.5 if scale is None else scale
    q, k, v = map(by_head, (query, key, value))
    if key_mask is not None:
        shown = key_mask.flatten(1)[:, None]
        seen = seen & shown[:, :, None]
        k, v = k.where(shown[..., None], 0), v.where(shown[..., None], 0)
    logits = q @ k.mT * scale + (0 if rpb is None else rpb[:, *entries])
    logits = logits.where(seen, -math.inf)
    if additional_keys is not None:
        logits = torch.cat([logits, q @ by_head(additional_keys).mT * scale], -1)
        v = torch.cat([v, by_head(additional_values)], 2)
    show_logits(logits.detach())
    alone = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.where(~alone, 0)
    out = (logits.softmax(-1) @ v).where(~alone, 0)
    lse = logits.logsumexp(-1, keepdim=True).where(~alone, -math.inf)
    return tuple(x.transpose(1, 2).unflatten(1, grid) for x in (out, lse[..., 0]))


@dataclass
class Call:
    """Arguments by name, and the gradients of the results."""

    arguments: dict
    grads: list = field(default_factory=list)

    def results(self, function, dtype=None):
        """The output, the lse and every gradient, by name."""
        leaves = {
            name: (x.to(dtype) if dtype else x).detach().requires_grad_()
            for name, x in self.arguments.items()
            if name in TRAINED
        }
        out, lse = function(**{**self.arguments, **leaves})
        found = {"out": out, "lse": lse}
        if self.grads:
            outputs = (out, lse)[: len(self.grads)]
            grads = [g.to(x.dtype) for g, x in zip(self.grads, outputs, strict=True)]
            found |= zip(
                leaves, torch.autograd.grad(outputs, [*leaves.values()], grads), strict=True
            )
        return {name: x.detach() for name, x in found.items()}

    def on(self, backend):
        function = FUNCTIONS[self.arguments["query"].ndim - 3]
        return self.results(lambda **a: function(**a, return_lse=True, backend=backend))

    def errors(self, backend):
        """For each result, its error against float64 and the promised bound."""
        logits = []
        exact = self.results(partial(oracle, show_logits=logits.append), torch.float64)
        plain, ours = self.on("torch"), self.on(backend)
        slack = torch.finfo(torch.float32).eps * logits[0].nan_to_num(0, 0, 0).abs().max().item()
        found = {}
        for name, result in ours.items():
            assert result.dtype == plain[name].dtype
            is_gradient = name in TRAINED
            if is_gradient and exact[name].abs().le(1e-12).all():
                # As with a single key. A relative error would divide by zero.
                found[name] = result.abs().sum().item() / max(result.numel(), 1), 1e-6
                continue
            torch_error = relative_error(plain[name], exact[name])
            # A float32 bias gradient beside 16-bit tokens has their precision.
            dtype = ours["out"].dtype if is_gradient else result.dtype
            dtype = max(dtype, result.dtype, key=lambda kind: torch.finfo(kind).eps)
            assert torch_error < 8 * torch.finfo(dtype).eps + 1e-5 + 4 * slack, f"torch's {name}"
            bound = tolerance(torch_error, dtype, gradient=is_gradient) + slack
            found[name] = relative_error(result, exact[name]), bound
        return found

    def check(self, backend):
        wrong = {name: pair for name, pair in self.errors(backend).items() if pair[0] > pair[1]}
        assert not wrong, f"(error, bound): {wrong} in {self}"

    def __str__(self):
        def shown(x):
            return f"{x.dtype}{list(x.shape)}{x.stride()}" if torch.is_tensor(x) else x

        return str({name: shown(x) for name, x in self.arguments.items()})


def plain_call(shape, kernel_size, dtype=torch.float32, **options):
    q, k, v, grad = (normal(*shape, dtype=dtype) for _ in range(4))
    return Call({"query": q, "key": k, "value": v, "kernel_size": kernel_size, **options}, [grad])


def check_huge_logits(backend, shape, kernel_size, dtype, scale):
    """Each query picks one key. An lse that is off by its last bit would give infinite weights."""
    call = plain_call(shape, kernel_size, dtype, scale=scale)
    for name in ("query", "key"):
        call.arguments[name] = ((call.arguments[name] * 40).round() * 256).to(dtype)
    logits = []
    call.results(partial(oracle, show_logits=logits.append), torch.float64)
    # So huge an lse cannot tell that two keys tie.
    first, second = logits[0].topk(2).values.transpose(1, 2).unbind(-1)
    call.grads[0][(first == second).reshape(shape[:-1])] = 0
    ours, exact = call.on(backend), call.results(oracle, torch.float64)
    for name in ("out", "value"):
        torch.testing.assert_close(ours[name], exact[name].to(dtype))
    assert all(x.isfinite().all() for x in ours.values())


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def problems_on(gpu, inputs, size, dilation=1, wrap=False):
    """A forward and its backward, from the seven meta inputs. Any bias is trained."""
    q, _, v, rpb, *_ = inputs
    rank, options = q.ndim - 3, (size, 1, dilation, False, None, False)
    results = meta(*v.shape, dtype=v.dtype), meta(*q.shape[:-1], dtype=torch.float32)
    _, forward = registration.FORWARD[rank].select(inputs, options, "torch")
    _, backward = registration.BACKWARD[rank].select(
        (*inputs, *results, results[0], None), (*options, rpb is not None), "torch"
    )
    windows = tuple(window._replace(wrap=wrap) for window in forward.windows)
    return tuple(replace(problem, gpu=gpu, windows=windows) for problem in (forward, backward))


def chosen_on(gpu, backend, inputs, size):
    """The names of the forward's kernel and of the backward's."""
    pairs = zip((dispatch.FORWARD, dispatch.BACKWARD), problems_on(gpu, inputs, size), strict=True)
    return tuple(choose(table, backend, problem).name for table, problem in pairs)


def laid_out(x, layout):
    """The same values, in a view that is surrounded by NaN."""

    def blank(*shape):
        return x.new_full(shape, math.nan)

    *leading, dim = x.shape
    view = {
        "contiguous": lambda: blank(*x.shape),
        "heads first": lambda: blank(*x.movedim(-2, 1).shape).movedim(1, -2),
        "channels first": lambda: blank(*x.movedim(-1, 1).shape).movedim(1, -1),
        "packed": lambda: blank(*leading[:-1], 3, leading[-1], dim)[..., 1, :, :],
        "misaligned": lambda: blank(*leading, dim + 8)[..., 1 : dim + 1],
    }[layout]()
    return view.copy_(x)


LAYOUTS = ("contiguous", "heads first", "channels first", "packed", "misaligned")


def random_options(rng, size, dilation, causal_share):
    return {
        "kernel_size": size,
        "stride": [rng.choice([1, rng.randint(1, k)]) for k in size],
        "dilation": dilation,
        "is_causal": [rng.random() < causal_share for _ in size],
        "scale": rng.choice([None, None, None, 1.0, -0.3]),
    }


def random_dims(rng, dtype, usual):
    """A D and a Dv that the CUDA kernels serve."""
    step = 8 // dtype.itemsize
    dims = [*usual, *usual, 12, 24, 36, 48, 72, 96, step * rng.randint(1, 128 // step)]
    dim = rng.choice(dims)
    return dim, rng.choice([dim, dim, rng.choice(dims)])


def hide_keys(arguments, share_shown):
    """Adds a `key_mask`, and fills what it hides with NaN."""
    shown = arguments["key_mask"] = (
        torch.rand(arguments["key"].shape[:-2], device=DEVICE) < share_shown
    )
    for name in ("key", "value"):
        arguments[name].masked_fill_(~shown[..., None, None], math.nan)


def with_extra_keys(call, count):
    batch, *_, heads, dim = call.arguments["key"].shape
    for name in ("additional_keys", "additional_values"):
        call.arguments[name] = normal(batch, count, heads, dim, dtype=call.arguments["key"].dtype)
    return call


def random_bias(rng, heads, size, dtype):
    table = normal(heads, *(2 * k - 1 for k in size), dtype=rng.choice([dtype, torch.float32]))
    return rng.choice([table, table.mT.contiguous().mT])


def random_wide_call(seed):
    """Any mix of the options that `cuda.strip` serves with a Dv over 128."""
    rng, rank, dtype = random.Random(seed), (2, 1, 2, 3)[seed % 4], DTYPES[seed % 3]
    step, (longest, widest) = 8 // dtype.itemsize, {1: (500, 50), 2: (40, 6), 3: (9, 2)}[rank]
    dim = rng.choice([32, 64, step * rng.randint(1, 32)])
    value_dim = rng.choice([192, 384, step * rng.randint(1 + 128 // step, 700 // step)])
    grid = [rng.randint(longest // 3, longest) for _ in range(rank)]
    size, dilation = ([rng.randint(1, most) for _ in grid] for most in (widest, 3))
    batch, heads = rng.randint(1, 3), rng.randint(1, 3)

    def tokens(channels):
        layout = rng.choice(["contiguous", "heads first", "packed"])
        return laid_out(normal(batch, *grid, heads, channels, dtype=dtype), layout)

    arguments = {"query": tokens(dim), "key": tokens(dim), "value": tokens(value_dim)}
    arguments |= random_options(rng, size, dilation, causal_share=0.2)
    return Call(arguments, [tokens(value_dim), normal(batch, *grid, heads)][: rng.randint(1, 2)])


def random_large_call(seed):
    """Any mix of the options that `cuda.wgmma` serves."""
    rng, rank = random.Random(seed), 1 + seed % 3
    dtype = rng.choice([torch.bfloat16, torch.float16])
    dim, value_dim = random_dims(rng, dtype, [64, 128, 64, 128])
    longest = {1: 2500, 2: 56, 3: 17}[rank]
    grid = [rng.randint(1 if rng.random() < 0.15 else longest // 2, longest) for _ in range(rank)]
    dilation = [rng.choice([1, 1, rng.randint(1, min(n, 3))]) for n in grid]
    size = [rng.randint(1, n // d) for n, d in zip(grid, dilation, strict=True)]
    batch, key_heads, gqa_group = rng.randint(1, 3), rng.randint(1, 2), rng.choice([1, 1, 3])

    def tokens(*shape):
        layout = rng.choice(["contiguous", "heads first", "packed"])
        return laid_out(normal(batch, *shape, dtype=dtype), layout)

    arguments = {
        "query": tokens(*grid, key_heads * gqa_group, dim),
        "key": tokens(*grid, key_heads, dim),
        "value": tokens(*grid, key_heads, value_dim),
        **random_options(rng, size, dilation, causal_share=0.25),
    }
    if rng.random() < 0.35:
        count = rng.choice([1, rng.randint(0, 400)])
        arguments["additional_keys"] = tokens(count, key_heads, dim)
        arguments["additional_values"] = tokens(count, key_heads, value_dim)
    heads = key_heads * gqa_group
    if rng.random() < 0.3:
        arguments["rpb"] = random_bias(rng, heads, size, dtype)
    if rng.random() < 0.35:
        hide_keys(arguments, rng.choice([0.02, 0.8]))
    grads = [tokens(*grid, heads, value_dim), normal(batch, *grid, heads)]
    return Call(arguments, grads[: rng.randint(1, 2)])


def random_call(seed, roomy=False, for_cuda=False):
    """Any mix of the options, or of those that the CUDA kernels serve on any GPU.

    Without a GPU, and unless `roomy`, the sizes suit the interpreter.
    """
    rng, on_gpu = random.Random(seed), ON_GPU or roomy
    rank, dtype = 1 + seed % 3, DTYPES[seed // 3 % 3]
    longest = ({1: 700, 2: 40, 3: 13} if on_gpu else {1: 90, 2: 12, 3: 6})[rank]
    grid = [rng.randint(1 if rng.random() < 0.1 else longest // 3, longest) for _ in range(rank)]
    most_groups = 4 if on_gpu else 2
    dilation = [rng.choice([1, rng.randint(1, min(n, most_groups))]) for n in grid]
    size = [
        rng.randint(1, rng.choice([n // d, min(n // d, 8)]))
        for n, d in zip(grid, dilation, strict=True)
    ]
    batch, key_heads, gqa_group = (rng.randint(1, 3 if on_gpu else 2) for _ in range(3))
    batch = batch if on_gpu or key_heads * gqa_group == 1 else 1
    dims = [16, 32, 32, 64, 64, 72, 128, 256, rng.randint(1, 512), rng.randint(1, 16)]
    dim = rng.choice(dims)
    value_dim = rng.choice([dim, rng.choice([*dims, rng.randint(257, 700)])])
    heads = key_heads * gqa_group
    if for_cuda:
        dim, value_dim = random_dims(rng, dtype, [32, 64, 128])
        widest = {1: (100, 60, 20, 8), 2: (13, 7, 5, 3), 3: (4, 3, 2, 1)}[rank]
        most = widest[((max(dim, value_dim) * dtype.itemsize - 1) // 64).bit_length()]
        size = [k if k <= most else rng.randint((most + 1) // 2, most) for k in size]

    def tokens(*shape):
        layout = rng.choice(["contiguous", rng.choice(LAYOUTS)])
        return laid_out(normal(batch, *shape, dtype=dtype), layout)

    arguments = {
        "query": tokens(*grid, heads, dim),
        "key": tokens(*grid, key_heads, dim),
        "value": tokens(*grid, key_heads, value_dim),
        **random_options(rng, size, dilation, causal_share=0.3),
    }
    if rng.random() < 0.4:
        arguments["rpb"] = random_bias(rng, heads, size, dtype)
    if rng.random() < 0.3:
        hide_keys(arguments, rng.choice([0.2, 0.8]))
    if rng.random() < 0.3:
        count = rng.choice([1, rng.randint(0, 150 if on_gpu and not for_cuda else 40)])
        arguments["additional_keys"] = tokens(count, key_heads, dim)
        arguments["additional_values"] = tokens(count, key_heads, value_dim)
    grads = [tokens(*grid, heads, value_dim), normal(batch, *grid, heads)]
    return Call(arguments, grads[: rng.randint(1, 2)])
