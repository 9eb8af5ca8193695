"""The shapes that `matmul` is measured on."""

from dataclasses import replace
from typing import Any

from rafters.bench.workload import ITEM_BYTES, OURS, Series, Workload

REST_SECONDS = 0.03

_SQUARES = [(n, n, n) for n in (32, 256, 1024, 4096, 5000)]
_OBLONGS = [
    (65_536, 512, 512),  # tall
    (512, 32_768, 2048),  # wide
    (16, 4096, 4096),  # a few tokens
    (1024, 1024, 16_384),  # deep
    (128, 128, 65_536),
    (2048, 50_257, 768),  # GPT-2's logits, whose rows are misaligned
]
_SKEWED = [
    (8192, 32_768, 128),  # short sums: similarity search
    (4096, 65_536, 384),
    (262_144, 256, 256),
    (256, 256, 200_000),  # long sums: weight gradients
    (166, 568, 77_774),
    (768, 768, 32_768),
    (8, 11_008, 4096),  # thin: small batches
    (128, 4096, 4096),
    (109_454, 104, 2240),
]
_LAYERS = [(8192, 768, 768), (8192, 3072, 768), (8192, 768, 3072)]  # BERT-base, 32 x 256 tokens
_DATA = ("uniform", "scaled", "infinity", "lognormal", "heavy")
_LOOP = {"eager": True, "eager_calls": 1000}


def workload(shape: tuple[int, int, int], mode: str, suffix: str = "", **marks: Any) -> Workload:
    """The shape is M, N and K. The mode is a dtype, or "tf32"."""
    rows, columns, depth = shape
    dtype, precision = ("float32", mode) if mode == "tf32" else (mode, "fp32")
    return Workload(
        label=f"{rows}x{columns}x{depth}{suffix}",
        parameters={"shape": list(shape), "dtype": dtype, "precision": precision},
        bytes=(rows * depth + depth * columns + rows * columns) * ITEM_BYTES[dtype],
        flops=2 * rows * columns * depth,
        **marks,
    )


def _on_data(side: int, data: str) -> Workload:
    plain = workload((side, side, side), "float32", f"-{data}")
    return replace(plain, parameters={**plain.parameters, "data": data})


def _backward(shape: tuple[int, int, int], dtype: str) -> Workload:
    """Two products, which read the operands and the result's gradient, and write two gradients."""
    (m, n, k), forward = shape, workload(shape, dtype, f"-{dtype}")
    return replace(
        forward,
        parameters={**forward.parameters, "backward": True},
        bytes=(2 * (m * k + k * n) + m * n) * ITEM_BYTES[dtype],
        flops=2 * forward.flops,
    )


def _layer(product: Workload) -> Workload:
    label = product.label.removesuffix("-float32") + "-backward" * (
        "backward" in product.parameters
    )
    return replace(product, label=label, parameters={**product.parameters, "layer": True})


def _against_cublas(name: str, title: str, *workloads: Workload) -> Series:
    pair = (OURS, "torch")
    return Series("matmul", name, title, pair, workloads, "TFLOP/s", rest_seconds=REST_SECONDS)


def _series(mode: str, title: str, *more_kernels: str) -> Series:
    kernels = (f"{OURS}:{name}" for name in ("cuda.wgmma", "triton.mma", *more_kernels))
    quick = (1024, 4096) if mode in ("float32", "bfloat16") else ()
    workloads = [
        workload(shape, mode, quick=shape[0] in quick, memory=shape[0] == 4096)
        for shape in _SQUARES
    ]
    workloads += [workload(shape, mode) for shape in _OBLONGS]
    implementations = (OURS, "torch", *kernels)
    return Series(
        "matmul", mode, title, implementations, (*workloads,), "TFLOP/s", rest_seconds=REST_SECONDS
    )


SERIES = (
    _series("float32", "matmul in true float32", "cuda.bf16x6", "cuda.double", "cuda.tiled"),
    _series("tf32", "matmul in TF32"),
    _series("bfloat16", "matmul in bfloat16"),
    _series("float16", "matmul in float16"),
    _against_cublas(
        "skewed",
        "matmul in true float32: short sums, long sums and thin operands",
        *(workload(shape, "float32") for shape in _SKEWED),
    ),
    _against_cublas(
        "linear",
        "linear in true float32, with a bias",
        *(_layer(workload(shape, "float32")) for shape in _LAYERS),
        *(_layer(_backward(shape, "float32")) for shape in _LAYERS),
    ),
    _against_cublas(
        "data",
        "matmul in true float32, on other data",
        *(_on_data(side, data) for side in (1024, 4096) for data in _DATA),
    ),
    _against_cublas(
        "backward",
        "matmul, backward",
        _backward((1024, 1024, 1024), "float32"),
        _backward((4096, 4096, 4096), "float32"),
        _backward((16_384, 3072, 768), "float32"),  # a layer of an MLP
        _backward((2048, 50_257, 768), "bfloat16"),
    ),
    _against_cublas(
        "loop",
        "matmul in a Python loop of 1000 calls",
        *(workload((n, n, n), "float32", "-float32", **_LOOP) for n in (256, 1024, 4096)),
        *(workload((n, n, n), "bfloat16", "-bfloat16", **_LOOP) for n in (256, 1024, 2048)),
    ),
    Series(
        "matmul",
        "cpu",
        "matmul on the CPU, through the torch backend",
        (OURS, "torch"),
        tuple(workload((n, n, n), "float32", quick=True) for n in (32, 256)),
        "TFLOP/s",
        device="cpu",
    ),
)
