"""The shapes that softmax is measured on."""

from dataclasses import replace
from functools import partial
from math import prod

from rafters.bench.workload import CEILINGS, ITEM_BYTES, OURS, Series, Workload

_F32, _BF16 = "float32", "bfloat16"

_TORCH = (OURS, "torch", "torch.compile", *CEILINGS)
_ALL = (OURS, "torch", "torch.compile", "liger", "liger cutedsl", "quack", *CEILINGS)
_LADDER = (
    *(f"cuda.three_pass_{name}" for name in ("tree", "shuffle", "cub", "warp", "vector")),
    *(f"triton.{name}" for name in ("three_pass", "online", "fused")),
    *(f"cuda.{name}" for name in ("online", "warp", "block", "cluster", "grid")),
)


def workload(
    shape: tuple[int, ...],
    dtype: str,
    *,
    dim: int = -1,
    log: bool = False,
    backward: bool = False,
    quick: bool = False,
    eager: bool = False,
    memory: bool = False,
) -> Workload:
    words = ["x".join(map(str, shape)), dtype, "log" * log, f"dim{dim}" * (dim != -1)]
    return Workload(
        label="-".join(filter(None, words)),
        parameters={
            "shape": list(shape),
            "dtype": dtype,
            "dim": dim,
            "log": log,
            "backward": backward,
        },
        bytes=(3 if backward else 2) * prod(shape) * ITEM_BYTES[dtype],
        flops=(4 if backward else 5) * prod(shape),
        x=shape[dim],
        quick=quick,
        eager=eager,
        memory=memory,
    )


def stored(plain: Workload, order: list[int], name: str) -> Workload:
    """`order` lists the axes as they lie in memory, slowest first."""
    parameters = {**plain.parameters, "order": order}
    return replace(plain, label=plain.label + name, parameters=parameters)


def _layouts(backward: bool) -> tuple[Workload, ...]:
    """A backward's gradient has the layout, and its other input is contiguous."""
    each = partial(workload, backward=backward)
    return (
        stored(each((4096, 8192), _F32), [1, 0], "-transposed"),
        stored(each((213, 251_811), _BF16), [1, 0], "-transposed"),
        stored(each((8, 150, 256, 256), _BF16, dim=1), [0, 2, 3, 1], "-channels-last"),
        each((100_000, 64), _F32, dim=0),
        each((1_000_000, 10), _F32),
        each((4_000_000, 7), _BF16),
    )


SERIES = (
    Series(
        "softmax",
        "widths",
        "Softmax of 128 float32 rows",
        _ALL,
        tuple(workload((128, 2**p), _F32, quick=p % 4 == 2) for p in range(10, 21)),
        x_label="width",
    ),
    Series(
        "softmax",
        "models",
        "Softmax at the shapes of models",
        _ALL,
        (
            workload((1024, 1024), _F32, quick=True, eager=True),
            workload((1, 151_936), _F32, quick=True, eager=True),  # sampling one token
            workload((64, 151_936), _BF16),
            workload((4096, 131_072), _BF16, memory=True),  # the logits of a training batch
            workload((4096, 50_257), _BF16, quick=True),  # GPT-2's: no row is aligned
            workload((65_536, 4096), _BF16),  # attention scores
            workload((302_592, 197), _BF16),  # a ViT's: 128 images x 12 heads x 197 tokens
            workload((262_144, 64), _F32),  # a router of experts
        ),
    ),
    Series(
        "softmax",
        "backward",
        "Softmax backward",
        (OURS, "torch", "torch.compile", "liger", "quack", *CEILINGS),
        (
            workload((1024, 1024), _F32, backward=True, quick=True),
            workload((4096, 131_072), _BF16, backward=True, memory=True),
            workload((4096, 50_257), _BF16, backward=True, quick=True),
            workload((65_536, 4096), _BF16, backward=True),
        ),
    ),
    Series(
        "softmax",
        "variants_backward",
        "log_softmax, and softmax over an inner axis, backward",
        (OURS, "torch", *CEILINGS),
        (
            workload((4096, 50_257), _BF16, log=True, backward=True),
            workload((16, 21, 512, 512), _F32, dim=1, backward=True),
        ),
    ),
    Series(
        "softmax",
        "variants",
        "log_softmax, and softmax over an inner axis",
        _TORCH,
        (
            workload((4096, 131_072), _BF16, log=True),
            workload((4096, 50_257), _BF16, log=True),
            workload((16, 21, 512, 512), _F32, dim=1),  # the classes of a segmentation
            workload((64, 1024, 1024), _BF16, dim=1),
        ),
    ),
    Series(
        "softmax",
        "layouts",
        "Softmax of transposed tensors, along a long strided axis, and of short odd rows",
        (OURS, "torch", *CEILINGS),
        _layouts(backward=False),
    ),
    Series(
        "softmax",
        "layouts_backward",
        "Softmax in those layouts, backward",
        (OURS, "torch", *CEILINGS),
        _layouts(backward=True),
    ),
    Series(
        "softmax",
        "ladder",
        "Every softmax kernel, on 256 MiB of float32",
        (*(f"{OURS}:{name}" for name in _LADDER), "torch", *CEILINGS),
        tuple(workload((2 ** (26 - p), 2**p), _F32) for p in range(6, 21, 2)),
        x_label="width",
    ),
    Series(
        "softmax",
        "cpu",
        "Softmax on the CPU, through the torch backend",
        (OURS, "torch", *CEILINGS),
        tuple(workload((128, 2**p), _F32, quick=True) for p in (8, 10, 12)),
        x_label="width",
        device="cpu",
    ),
)
