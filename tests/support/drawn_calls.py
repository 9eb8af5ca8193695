"""Calls of every operator on meta tensors, with sizes and layouts drawn at random."""

import torch

from rafters import attention, linalg, selection, softmax
from rafters.attention import compat
from rafters.bench.drawing import size

F32, BF16 = torch.float32, torch.bfloat16


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def strided(rng, *shape, dtype=BF16):
    """Mostly contiguous, and else transposed, or a misaligned slice."""
    if (kind := rng.random()) < 0.7:
        return meta(*shape, dtype=dtype)
    if kind < 0.85:
        return meta(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    return meta(*shape[:-1], shape[-1] + 3, dtype=dtype)[..., 1:-2]


def with_backward(result):
    result.backward(torch.empty_like(result))


def _softmax(rng, backend):
    x = strided(rng, size(rng, 1, 5000), size(rng, 1, 2**20), dtype=rng.choice([F32, BF16]))
    scale = rng.choice([1.0, rng.uniform(-2, 2), 1e30 * rng.random()])
    with_backward(softmax.softmax(x, rng.choice([-1, -1, 0]), scale=scale, backend=backend))


def _loss(rng, backend):
    rows, classes = size(rng, 1, 50_000), size(rng, 1, 2**18)
    logits, target = (
        strided(rng, rows, classes, dtype=rng.choice([F32, BF16])),
        meta(rows, dtype=torch.int64),
    )
    options = {"inplace_backward": rng.random() < 0.3, "backend": backend}
    if rng.random() < 0.5:
        reduction = rng.choice(["mean", "none"])
        with_backward(softmax.cross_entropy(logits, target, reduction=reduction, **options))
    else:
        with_backward(
            softmax.token_logprobs(logits, target, temperature=rng.random(), **options)[1]
        )


def _topk(rng, backend):
    rows, width = size(rng, 1, 5000), size(rng, 2, 2**20)
    x, k = strided(rng, rows, width, dtype=rng.choice([F32, BF16])), size(rng, 1, width)
    if rng.random() < 0.5:
        selection.topk(x, k, sorted=rng.random() < 0.5, backend=backend)
    else:
        ends, out = meta(rng.choice([1, rows]), dtype=torch.int32), meta(rows, k, dtype=torch.int32)
        table = rng.choice([None, meta(rows, width, dtype=torch.int32)])
        out = rng.choice([None, out])
        selection.topk_indices(x.detach(), k, ends=ends, page_table=table, out=out, backend=backend)


def _sampling(rng, backend):
    rows, width = size(rng, 1, 5000), size(rng, 1, 2**18)
    x = strided(rng, rows, width, dtype=rng.choice([F32, BF16]))
    top_p = rng.choice([1.0, rng.random(), meta(rows, dtype=F32)])
    settings = {"temperature": rng.random(), "top_k": rng.randint(-50, 2000), "top_p": top_p}
    selection.sample(x, **settings, seed=rng.getrandbits(64), backend=backend)


def _routing(rng, backend):
    experts, k, groups = rng.choice([(8, 2, 1), (60, 4, 1), (256, 8, 8)])
    x = strided(rng, size(rng, 1, 50_000), experts)
    with_backward(selection.route(x, k, groups=groups, scale=rng.random(), backend=backend)[0])


def _hadamard(rng, backend):
    width = rng.choice([128, 4096, 7168, 32768, 2**18, 2**20])
    x = strided(rng, size(rng, 1, 8), size(rng, 1, 500), width, dtype=rng.choice([F32, BF16]))
    if (kind := rng.random()) < 0.4:
        with_backward(linalg.hadamard_transform(x[..., : rng.choice([width, 77])], backend=backend))
    elif kind < 0.8:
        linalg.hadamard_rotate(x, signs=meta(width, dtype=torch.int8), backend=backend)
    else:
        linalg.hadamard_quantize(x, backend=backend)


def _matmul(rng, backend):
    m, n, k, dtype = *(size(rng, 1, 8192) for _ in range(3)), rng.choice([F32, F32, BF16])
    batch = rng.choice([(), (), (size(rng, 1, 20),)])
    a, b = strided(rng, *batch, m, k, dtype=dtype), strided(rng, *batch, k, n, dtype=dtype)
    with_backward(linalg.matmul(a, b, backend=backend))


def _attention(rng, backend):
    rank, window = rng.choice([(1, 7), (1, 300), (2, 7), (2, 24), (3, 3)])
    dilation, dim = rng.choice([1, 1, 2]), rng.choice([32, 64, 128, 48, 256])
    border = rng.choice(["shifts", "shifts", "short", "wraps"])
    least = 1 if border == "short" else window * dilation
    grid = [size(rng, least, (9000, 200, 40)[rank - 1]) for _ in range(rank)]
    grid[-1] += -grid[-1] % dilation if border == "wraps" else 0
    batch, heads, dtype = size(rng, 1, 16), rng.choice([1, 4]), rng.choice([BF16, BF16, F32])
    q, k, v = (meta(batch, *grid, heads, dim, dtype=dtype) for _ in range(3))
    options = {"dilation": dilation, "backend": backend}
    if border == "wraps":
        options["wrap"] = (*[False] * (rank - 1), True)
    if (kind := rng.random()) < 0.2:
        options["rpb"] = meta(heads, *[2 * window - 1] * rank, dtype=F32)
    elif kind < 0.35:
        extra = meta(batch, size(rng, 1, 300), heads, dim, dtype=dtype)
        mask = rng.choice([None, meta(batch, *grid, dtype=torch.bool)])
        options |= {"additional_keys": extra, "additional_values": extra, "key_mask": mask}
    scale = rng.choice([None, 0.25, rng.random()])
    with_backward(getattr(attention, f"na{rank}d")(q, k, v, window, scale=scale, **options))


def _unfused(rng, backend):
    q = meta(size(rng, 1, 16), 2, size(rng, 7, 100), size(rng, 7, 100), 32)
    scores = compat.na2d_qk(q, q, 7, rpb=meta(2, 13, 13), backend=backend)
    with_backward(compat.na2d_av(scores, q, 7, backend=backend))


DRAWS = {
    "softmax": _softmax,
    "loss": _loss,
    "topk": _topk,
    "sampling": _sampling,
    "routing": _routing,
    "hadamard": _hadamard,
    "matmul": _matmul,
    "attention": _attention,
    "unfused": _unfused,
}
"""Each makes one call, and any backward, from a `random.Random` and a backend."""
