"""The shapes that the losses are measured on: rows by classes, or tokens by features by classes."""

from typing import Any

from rafters.bench.workload import (
    CEILINGS,
    ITEM_BYTES,
    OURS,
    PRODUCTS_CEILING,
    READ_CEILINGS,
    Series,
    Workload,
)

_VOCABULARIES = ((8192, 128_256), (32_768, 32_000), (4096, 50_257))  # Llama 3's, Llama 2's, GPT-2's
_LAYERS = ((8192, 4096, 128_256), (16_384, 2048, 151_936))
_RIVALS = ("torch", "torch.compile", "liger", "quack")


def _workload(
    shape: tuple[int, ...], name: str, parameters: dict[str, Any], **rest: Any
) -> Workload:
    label = "-".join(filter(None, ["x".join(map(str, shape)), name]))
    return Workload(label, {"shape": list(shape), **parameters}, **rest)


def of_logits(
    shape: tuple[int, int],
    name: str = "",
    *,
    dtype: str = "bfloat16",
    backward: bool = False,
    quick: bool = False,
    **options: Any,
) -> Workload:
    logits = shape[0] * shape[1]
    moved = (1 + backward) * logits * ITEM_BYTES[dtype]
    parameters = {"dtype": dtype, "backward": backward, **options}
    return _workload(
        shape, name, parameters, bytes=moved, flops=4 * logits, quick=quick, memory=backward
    )


def _of_layer(shape: tuple[int, int, int], name: str = "", **options: Any) -> Workload:
    tokens, features, classes = shape
    moved = 2 * (tokens + classes) * features * ITEM_BYTES["bfloat16"]
    parameters = {"dtype": "bfloat16", "backward": True, **options}
    flops = 6 * tokens * features * classes
    return _workload(shape, name, parameters, bytes=moved, flops=flops, memory=True)


_VARIANTS = (
    of_logits((8192, 128_256), "sum", backward=True, reduction="sum", upstream=1 / 8192),
    of_logits((8192, 128_256), "divided", backward=True, upstream=1 / 8),
    of_logits((4096, 50_257), "float32", dtype="float32", backward=True),
    of_logits((4096, 128_256), "smoothed", backward=True, label_smoothing=0.1),
    of_logits((2048, 256_000), "softcap", backward=True, softcap=30.0),
    of_logits((4096, 151_936), "logprobs", backward=True, logprobs=True),
    of_logits((64, 151_936), backward=True),
    of_logits((65_536, 1000), backward=True),
    of_logits((4_000_000, 21), backward=True),
)

SERIES = (
    Series(
        "loss",
        "forward",
        "Cross-entropy, without gradients",
        (OURS, f"{OURS}:triton", *_RIVALS, *READ_CEILINGS),
        tuple(map(of_logits, _VOCABULARIES)),
    ),
    Series(
        "loss",
        "logprobs",
        "Log-probabilities with the entropy, without gradients",
        (OURS, "torch", *READ_CEILINGS),
        tuple(of_logits(shape, logprobs=True) for shape in _VOCABULARIES),
    ),
    Series(
        "loss",
        "training",
        "Cross-entropy and its backward",
        (OURS, f"{OURS}:triton", *_RIVALS, *CEILINGS),
        tuple(of_logits(x, backward=True, quick=x[0] == 4096) for x in _VOCABULARIES),
    ),
    Series(
        "loss", "variants", "Other calls and their backward", (OURS, "torch", *CEILINGS), _VARIANTS
    ),
    Series(
        "loss",
        "linear",
        "A linear layer, its cross-entropy and their backward",
        (OURS, "torch", "torch.compile", "liger", PRODUCTS_CEILING),
        (*map(_of_layer, _LAYERS), *(_of_layer(x, "per-row", per_row=True) for x in _LAYERS)),
        unit="TFLOP/s",
        sustained_seconds=0.25,
    ),
    Series(
        "loss",
        "cpu",
        "Cross-entropy and its backward on the CPU",
        (OURS, "torch", *CEILINGS),
        (of_logits((64, 8192), dtype="float32", backward=True, quick=True),),
        device="cpu",
    ),
)
