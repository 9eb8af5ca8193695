"""Bad arguments get an error that names the argument, the axis and the numbers."""

import re

import pytest
import torch

from harness import normal
from rafters.attention import NeighborhoodAttention2D, compat, merge_attentions, na2d
from rafters.core import backends


def tokens(*shape, dtype=torch.float32):
    return normal(*shape, dtype=dtype)


X = tokens(2, 6, 8, 4, 16)
MORE = tokens(2, 3, 4, 16)

CASES = [
    (
        {"kernel_size": 7, "wrap": True},
        ValueError,
        "on axis 0, where the window would overlap itself: kernel_size 7 x dilation 1 needs 7",
    ),
    (
        {"dilation": (2, 3), "wrap": True},
        ValueError,
        "kernel_size 3 x dilation 3 needs 9 tokens, and the grid has 8",
    ),
    (
        {"stride": 3, "wrap": True},
        ValueError,
        "on axis 1, so its length must be a multiple of dilation 1 x stride 3; the grid has 8",
    ),
    ({"is_causal": (False, True), "wrap": True}, ValueError, "are both True on axis 1"),
    ({"wrap": 0}, TypeError, "wrap must be one bool"),
    ({"wrap": (1, 1)}, TypeError, "wrap must be one bool"),
    ({"wrap": None}, TypeError, "wrap must be one bool"),
    ({"wrap": [True]}, ValueError, "has 1 values, and the grid has 2 axes"),
    ({"kernel_size": (3, 0)}, ValueError, "kernel_size is 0 on axis 1"),
    ({"dilation": -1}, ValueError, "dilation is -1 on axis 0"),
    (
        {"stride": (1, 4)},
        ValueError,
        "stride is 4 on axis 1; it can be at most kernel_size, which is 3",
    ),
    ({"kernel_size": (3, 3, 3)}, ValueError, "has 3 values, and the grid has 2 axes"),
    ({"kernel_size": 3.0}, TypeError, "kernel_size must be one int"),
    ({"kernel_size": (3, 3.0)}, TypeError, "kernel_size must be one int"),
    ({"stride": True}, TypeError, "stride must be one int"),
    ({"is_causal": 0}, TypeError, "is_causal must be one bool"),
    ({"scale": float("nan")}, ValueError, "scale must be finite"),
    ({"query": X[0]}, ValueError, "query has shape (6, 8, 4, 16); na2d takes 5 axes"),
    ({"query": None}, TypeError, "query must be a torch.Tensor, got NoneType"),
    ({"value": [1.0]}, TypeError, "value must be a torch.Tensor, got list"),
    ({"query": X.long()}, TypeError, "query must be float32"),
    (
        {"key": X.half()},
        TypeError,
        "key is torch.float16; with this query it must be torch.float32",
    ),
    ({"key": X[:, :, :7]}, ValueError, "key has 7 on axis 2 of its shape (2, 6, 7, 4, 16)"),
    ({"key": X[..., :8]}, ValueError, "key has 8 on axis 4"),
    ({"value": X[:1]}, ValueError, "value has 1 on axis 0"),
    ({"value": X[..., :2, :]}, ValueError, "value has 2 on axis 3"),
    (
        {"key": X[..., :3, :], "value": X[..., :3, :]},
        ValueError,
        "query has 4 heads and key has 3 (axis 3)",
    ),
    ({"query": tokens(2, 6, 8, 4, 513)}, ValueError, "query has a head dim of 513; use 1 to 512"),
    ({"value": tokens(2, 6, 8, 4, 0)}, ValueError, "value has a head dim of 0; use at least 1"),
    ({"key": X.to("meta")}, ValueError, "key is on meta and query is on"),
    ({"rpb": tokens(4, 5, 3)}, ValueError, "rpb has 3 on axis 2"),
    ({"rpb": tokens(4, 25)}, ValueError, "2 * kernel_size - 1 on each axis]: (4, 5, 5)"),
    (
        {"key_mask": tokens(2, 6, 8)},
        TypeError,
        "key_mask must be bool, got torch.float32",
    ),
    ({"key_mask": tokens(2, 48) > 0}, ValueError, "key_mask has shape (2, 48)"),
    ({"additional_keys": MORE}, ValueError, "additional_values is None"),
    (
        {"additional_keys": MORE, "additional_values": MORE[:, :2]},
        ValueError,
        "additional_values has 2 on axis 1",
    ),
    ({"backend": "fast"}, ValueError, "backend='fast' is unknown"),
    (
        {"value": tokens(2, 6, 8, 4, 3), "backend": "cuda"},
        ValueError,
        "backend='cuda' cannot serve this input",
    ),
    (
        {n: X.double() for n in ("query", "key", "value")} | {"backend": "triton"},
        ValueError,
        "not torch.float64",
    ),
]


@pytest.mark.parametrize(
    ("changes", "kind", "message"), CASES, ids=[case[2][:40] for case in CASES]
)
def test_na2d(changes, kind, message):
    good = {"query": X, "key": X, "value": X, "kernel_size": 3}
    for size in (3, (3, 3)):  # a cached plan must not let a look-alike through
        na2d(X, X, X, size)
    na2d(X, X, X, 3, wrap=(True, True))
    with pytest.raises(kind, match=re.escape(message)):
        na2d(**good | changes)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: NeighborhoodAttention2D(30, 4, 3), "num_heads=4 must divide embed_dim=30"),
        (lambda: NeighborhoodAttention2D(32, 0, 3), "num_heads=0 must divide"),
        (lambda: NeighborhoodAttention2D(32, 4, 3, stride=5), "stride is 5 on axis 0"),
        (lambda: NeighborhoodAttention2D(32, 4, 3, wrap=True, is_causal=True), "both True"),
        (lambda: NeighborhoodAttention2D(32, 4, 3)(X), "x has shape (2, 6, 8, 4, 16)"),
        (lambda: compat.natten1d(X, X, X), "natten1d takes 4 axes: [batch, heads,"),
        (lambda: merge_attentions([], []), "at least one branch"),
        (lambda: merge_attentions([X, X], [X[..., 0]]), "2 outputs and 1 lse_tensors"),
        (lambda: merge_attentions([X, X[:1]], [X[..., 0]] * 2), "outputs[1] is (1, 6, 8, 4, 16)"),
        (lambda: merge_attentions([X], [X]), "lse_tensors[0] is (2, 6, 8, 4, 16)"),
    ],
)
def test_the_rest(make, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make()


def test_backends_are_listed():
    assert {backends(f"na{rank}d") for rank in (1, 2, 3)} == {
        ("cuda.strip", "cuda.wgmma", "triton.halo", "torch")
    }
