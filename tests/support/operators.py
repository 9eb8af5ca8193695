"""A small call of every public operator, for the tests that hold them all to the same promises."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from harness import DEVICE, normal
from rafters import attention, linalg, selection, softmax
from rafters.attention import compat
from rafters.core import backends

_INTEGERS = {  # from the shape
    "starts": lambda shape: torch.randint(-3, 40, shape),
    "ends": lambda shape: torch.randint(30, 300, shape, dtype=torch.int32),
    "page_table": lambda shape: torch.randint(1000, shape, dtype=torch.int32),
    "table_rows": lambda shape: torch.randint(-1, 6, shape),
    "key_mask": lambda shape: torch.rand(shape) < 0.8,
    "target": lambda shape: torch.randint(-1, 8, shape),
    "tokens": lambda shape: torch.randint(-1, 8, shape, dtype=torch.int32),
    "top_k": lambda shape: torch.randint(-9, 30, shape),
    "seed": lambda shape: torch.randint(2**62, shape),
    "signs": lambda shape: torch.randint(2, shape, dtype=torch.int8) * 2 - 1,
}


@dataclass(frozen=True)
class Case:
    function: Callable
    tensors: dict[str, str]
    """Each one's shape. b is the batch, h heads, r rows and n the length; the rest are numbers."""
    lengths: tuple[int, int]
    """An easy one, and an odd one if the operator takes any."""
    options: dict
    wrong: dict
    """Options that must be refused."""
    autocast: str = "keep"
    differentiable: bool = True
    operator: str | None = None
    """For `backends`, if it is not the function's name."""
    label: str = ""
    refused_by: tuple[str, ...] = ()
    sizes: dict = field(default_factory=dict)
    multiply_adds: Callable = lambda tensors: 0
    """Of the forward's matrix products."""
    backward_share: float = 2
    """Of the backward's, over those."""

    def __str__(self):
        return self.function.__name__ + self.label

    @property
    def backends(self):
        names = backends(self.operator or self.function.__name__)
        return [name for name in names if name not in self.refused_by]

    def axes(self, name):
        return self.tensors[name].split()

    def make(self, dtype, **sizes):
        sizes = {"b": 2, "h": 2, "r": 3, "n": self.lengths[0]} | self.sizes | sizes
        made = {}
        for name in self.tensors:
            shape = [sizes[a] if a in sizes else int(a) for a in self.axes(name)]
            is_float = name not in _INTEGERS
            made[name] = normal(*shape, dtype=dtype) if is_float else _INTEGERS[name](shape)
        return {name: x.to(DEVICE) for name, x in made.items()}

    def __call__(self, tensors, backend, **changes):
        """Its results, as a tuple."""
        found = self.function(**tensors, **{**self.options, **changes}, backend=backend)
        return (found,) if isinstance(found, torch.Tensor) else tuple(found)

    def step(self, tensors, backend, run=None):
        """Its results, then the gradients of the sum of their weighted elements."""
        run = run or (lambda leaves: self(leaves, backend))
        if not self.differentiable:
            return run(tensors)
        leaves = {k: x.detach().requires_grad_(x.is_floating_point()) for k, x in tensors.items()}
        results = run(leaves)
        varied = [x for x in results if x.is_floating_point()]
        floats = [x for x in leaves.values() if x.requires_grad]
        gradients = torch.autograd.grad(varied, floats, [weights_for(x) for x in varied])
        return (*(x.detach() for x in results), *gradients)


def weights_for(x):
    """They look random, but depend on the shape alone, and every dtype holds them exactly."""
    count = torch.arange(x.numel(), device=x.device)
    return ((count * count % 61 - 30) / 16).to(x.dtype).view(x.shape)


def merge_attentions(near, near_lse, far, far_lse, backend):
    return attention.merge_attentions([near, far], [near_lse, far_lse])


_ROWS, _WIDTHS, _BLOCKS = {"x": "b r n"}, (200, 131), (4096, 8192)
_GRIDS = {1: "n", 2: "n 5", 3: "n 3 4"}
_LENGTHS = {1: (20, 13), 2: (6, 7), 3: (4, 5)}
_WINDOW, _BAD_WINDOW = {"kernel_size": 3}, {"kernel_size": 99, "dilation": 0, "is_causal": "yes"}
_BAD_ROTATION, _NO_BASE = {"block_size": 3}, {"refused_by": ("cuda.wgmma",)}


def _work(name, for_each_element):
    return {"multiply_adds": lambda tensors: tensors[name].numel() * for_each_element}


def _fused_work(name, for_each_element):
    return _work(name, for_each_element) | {"backward_share": 2.5}


def _fused(rank):
    tokens = dict.fromkeys(("query", "key", "value"), f"b {_GRIDS[rank]} h 64")
    function, options = getattr(attention, f"na{rank}d"), {**_WINDOW, "return_lse": True}
    wrong = _BAD_WINDOW | {"kernel_size": 0, "stride": 4, "wrap": 1}
    work = _fused_work("query", 3**rank * 2)
    return Case(function, tokens, _LENGTHS[rank], options, wrong, "down", **work)


def _unfused(rank):
    tokens, more = f"b h {_GRIDS[rank]} 16", "b h 3 16"
    qk = {"query": tokens, "key": tokens, "rpb": "h" + " 5" * rank, "additional_keys": more}
    av = {"attn": f"b h {_GRIDS[rank]} {3**rank + 3}", "value": tokens, "additional_values": more}
    for step, tensors in (("qk", qk), ("av", av)):
        function = getattr(compat, f"na{rank}d_{step}")
        work = _work("key" if step == "qk" else "value", 3**rank + 3)
        yield Case(function, tensors, _LENGTHS[rank], _WINDOW, _BAD_WINDOW, "down", **work)


def _losses():
    """The gradients of a linear call take one more product, unless it is a sum or a mean."""
    loss = {"ignore_index": -1, "reduction": "none", "label_smoothing": 0.1, "z_loss": 0.01}
    bad_loss = {"reduction": "avg", "label_smoothing": 1.5, "z_loss": -1, "ignore_index": 0.5}
    logprobs = {"ignore_index": -1, "temperature": 0.7, "softcap": 4.0}
    bad_logprobs = {"temperature": 0, "softcap": "1"}
    layer = {"x": "b r n", "weight": "72 n", "bias": "72"}
    work = _work("x", 72) | {"backward_share": 3, "autocast": "down"}
    for name, target, *options in (
        ("cross_entropy", {"target": "b r"}, loss, bad_loss),
        ("token_logprobs", {"tokens": "b r"}, logprobs, bad_logprobs),
    ):
        yield Case(getattr(softmax, name), {"logits": "b r n"} | target, _WIDTHS, *options)
        yield Case(getattr(softmax, f"linear_{name}"), layer | target, (16, 13), *options, **work)


CASES = [
    *(
        Case(function, _ROWS, _WIDTHS, {"scale": 0.7}, {"dim": 3, "scale": "1"}, "softmax")
        for function in (softmax.softmax, softmax.log_softmax)
    ),
    *_losses(),
    Case(selection.topk, _ROWS, _WIDTHS, {"k": 8}, {"k": 201, "largest": 1}),
    Case(
        selection.topk_indices,
        {"scores": "b r n", "starts": "b r", "ends": "r", "page_table": "b 1 50"},
        _WIDTHS,
        {"k": 8, "sort_indices": True, "page_size": 4},
        {"k": -1, "page_size": 0},
        differentiable=False,
    ),
    Case(
        selection.topk_indices,
        {"scores": "b r n", "starts": "b r", "ends": "r", "page_table": "5 9", "table_rows": "b r"},
        _WIDTHS,
        {"k": 8, "sort_indices": True, "page_size": 4, "relative": True},
        {"relative": 1},
        differentiable=False,
        label=" with table_rows",
    ),
    Case(selection.sample, {"logits": "b r n", "top_k": "b r", "top_p": "r", "seed": "b r"},
         _WIDTHS, {"temperature": 0.8, "offset": 5, "return_logprob": True},
         {"temperature": -1, "min_p": 2, "offset": 0.5, "joint": 1, "return_logprob": 1},
         differentiable=False),
    Case(selection.sampling_probs, {"logits": "b r n", "temperature": "b 1"}, _WIDTHS,
         {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "joint": True}, {"top_k": 1.0, "top_p": 1.1},
         differentiable=False),
    Case(selection.route, {"logits": "b r n"}, _WIDTHS, {"k": 8, "scale": 2.5},
         {"k": 201, "score": "tanh", "normalize": 1, "scale": 1e39}),
    Case(selection.route, {"logits": "b r n", "bias": "n"}, (200, 132),
         {"k": 8, "score": "sigmoid", "groups": 4, "kept_groups": 2},
         {"groups": 3, "kept_groups": 0, "group_top": 51}, differentiable=False,
         label=" with groups"),
    Case(linalg.matmul, {"a": "b r n", "b": "b n 72"}, (264, 259), {}, {"precision": "tf16"},
         "down", sizes={"r": 40}, **_work("a", 72)),
    Case(linalg.linear, {"x": "b r n", "weight": "72 n", "bias": "72"}, (264, 259), {},
         {"precision": "tf16", "out_dtype": torch.int8}, "down", sizes={"r": 40}, **_work("x", 72)),
    Case(linalg.hadamard_transform, _ROWS, (4096, 8191), {"scale": 0.01}, {"scale": torch.inf},
         **_NO_BASE),
    Case(linalg.hadamard_rotate, _ROWS | {"signs": "n"}, _BLOCKS, {}, _BAD_ROTATION, **_NO_BASE),
    Case(linalg.hadamard_rotate, _ROWS | {"signs": "n"}, (92 * 32, 92 * 64), {}, _BAD_ROTATION,
         label=" with a large base", refused_by=("cuda.cluster",)),
    Case(linalg.hadamard_quantize, _ROWS | {"signs": "n"}, _BLOCKS, {"dtype": torch.int8},
         _BAD_ROTATION | {"group_size": 7}, differentiable=False, **_NO_BASE),
    *map(_fused, _GRIDS),
    Case(compat.natten2d, dict.fromkeys("qkv", "b h n 5 64"), _LENGTHS[2], _WINDOW,
         {"kernel_size": 0}, "down", operator="na2d", **_fused_work("q", 9 * 2)),
    Case(attention.na2d, dict.fromkeys(("query", "key", "value"), "b n 2 h 64"), _LENGTHS[2],
         {**_WINDOW, "wrap": (True, False)}, {"is_causal": True}, "down", label=" on a narrow ring",
         **_fused_work("query", 3 * 2 * 2)),
    Case(
        attention.na1d,
        {
            "query": "b n h 24", "key": "b n 1 24", "value": "b n 1 8", "rpb": "h 5",
            "key_mask": "b n", "additional_keys": "b 3 1 24", "additional_values": "b 3 1 8",
        },
        _LENGTHS[1],
        {**_WINDOW, "dilation": 2, "is_causal": True},
        {"scale": torch.nan},
        "down",
        label=" with every option",
        **_fused_work("query", (3 + 3) * (24 + 8) // 24),
    ),
    *(case for rank in _GRIDS for case in _unfused(rank)),
]  # fmt: skip

# Each is registered by the same code as another case: another rank, or the softmax.
TRACED_LIKE_ANOTHER = {
    *(
        "log_softmax",
        "na1d",
        "na3d",
        "natten2d",
        "sampling_probs",
        "token_logprobs",
        "linear_token_logprobs",
        "hadamard_rotate with a large base",
    ),
    *(f"na{rank}d_{step}" for rank in (1, 3) for step in ("qk", "av")),
}

MERGE = Case(
    merge_attentions,
    {"near": "b r h 8", "near_lse": "b r h", "far": "b r h 8", "far_lse": "b r h"},
    (0, 0),
    {},
    {},
)
"""It has no backends."""
