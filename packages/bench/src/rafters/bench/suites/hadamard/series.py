"""The shapes that the Hadamard transforms are measured on."""

from dataclasses import replace
from typing import Any

from rafters.bench.workload import CEILINGS, ITEM_BYTES, OURS, Series, Workload

_F32, _BF16 = "float32", "bfloat16"
_LARGE = 2**28

_ALL = (OURS, "sglang", "quack", "dense", *CEILINGS)
_KERNELS = ("cuda.tile", "cuda.cluster", "cuda.passes", "triton.tile", "triton.passes", "torch")


def _workload(
    width: int,
    rows: int | None = None,
    function: str = "transform",
    dtype: str = _BF16,
    *,
    block_size: int | None = None,
    signs: bool = False,
    inverse: bool = False,
    group_size: int | None = None,
    code: str | None = None,
    **marks: Any,
) -> Workload:
    """Without `rows`, it has 512 MiB of input."""
    rows = rows or 2 * _LARGE // ITEM_BYTES[dtype] // width
    words = [
        f"{rows}x{width}",
        dtype * (dtype != _BF16),
        block_size and f"block{block_size}",
        "signs" * signs,
        "inverse" * inverse,
        group_size and f"group{group_size}",
        code == "int8" and code,
    ]
    written = 1 + 4 / group_size if group_size else ITEM_BYTES[dtype]
    return Workload(
        label="-".join(filter(None, words)),  # type: ignore[arg-type]
        parameters={
            "shape": [rows, width],
            "function": function,
            "dtype": dtype,
            "block_size": block_size,
            "signs": signs,
            "inverse": inverse,
            "group_size": group_size,
            "code": code,
        },
        bytes=round(rows * width * (ITEM_BYTES[dtype] + written)),
        flops=rows * width * ((block_size or width) - 1).bit_length(),
        x=width,
        **marks,
    )


def _rotation(width: int, rows: int | None = None, **options: Any) -> Workload:
    return _workload(width, rows, "rotate", **options)


def _quantization(width: int, rows: int | None = None, **options: Any) -> Workload:
    defaults = {"group_size": 128, "code": "float8_e4m3fn"}
    return _workload(width, rows, "quantize", **{**defaults, **options})


def _backward(forward: Workload) -> Workload:
    """It is the transposed transform of the gradient, and so the same work."""
    return replace(forward, parameters={**forward.parameters, "backward": True})


SERIES = (
    Series(
        "hadamard",
        "grid",
        "hadamard_transform of a few bfloat16 rows",
        _ALL,
        tuple(
            _workload(width, rows, eager=True, quick=rows == 16 and width in (1024, 32_768))
            for rows in (1, 16, 64, 256)
            for width in (64, 256, 1024, 4096, 8192, 16_384, 32_768)
        ),
    ),
    Series(
        "hadamard",
        "large",
        "hadamard_transform of 2^28 bfloat16 elements",
        _ALL,
        tuple(_workload(2**p, quick=p == 12, memory=p == 15) for p in range(7, 16)),
        x_label="width",
    ),
    Series(
        "hadamard",
        "models",
        "hadamard_rotate at the widths of models",
        (OURS, "sglang", "dense", *CEILINGS),
        (
            *(
                _rotation(width, quick=width == 7168)
                for width in (1536, 3072, 3584, 5120, 7168, 14_336, 18_432, 28_672)
            ),
            _rotation(7168, 1, eager=True),  # decoding one token
            _rotation(14_336, 16),
        ),
    ),
    Series(
        "hadamard",
        "quantize",
        "hadamard_quantize, against separate steps",
        (OURS, "separate", "sglang separate", *CEILINGS),
        (
            _quantization(128, quick=True, memory=True),
            _quantization(7168, block_size=128, signs=True),
            _quantization(4096, group_size=4096, code="int8"),  # a scale for each token
            _quantization(7168),
            _quantization(128, 1024, eager=True),  # an indexer's queries, while decoding
        ),
    ),
    Series(
        "hadamard",
        "variants",
        "hadamard_rotate with other dtypes, signs, blocks and bases",
        (OURS, *CEILINGS),
        (
            _rotation(4096, dtype="float16"),
            _rotation(4096, dtype=_F32),
            _rotation(32_768, dtype=_F32),
            _rotation(7168, dtype=_F32),
            _rotation(4096, signs=True),
            _rotation(7168, signs=True),
            _rotation(7168, signs=True, inverse=True),
            _rotation(7168, block_size=128, signs=True),
            _rotation(96),
            _rotation(13_824),  # order 108
            _rotation(18_944),  # order 148
            _rotation(11_008),  # order 172
            _rotation(14_848),  # order 116
            _rotation(13_696),  # order 428
        ),
    ),
    Series(
        "hadamard",
        "backward",
        "hadamard_transform and hadamard_rotate, backward",
        (OURS, *CEILINGS),
        (
            _backward(_workload(4096, 16_384)),
            _backward(_rotation(7168, 8192, signs=True)),
            _backward(_rotation(7168, 8192, block_size=128, signs=True)),
        ),
    ),
    Series(
        "hadamard",
        "kernels",
        "Every Hadamard kernel, on 2^26 bfloat16 elements",
        (*(f"{OURS}:{name}" for name in _KERNELS), *CEILINGS),
        tuple(_workload(2**p, 2 ** (26 - p)) for p in (7, 10, 13, 15, 16, 18, 20)),
        x_label="width",
    ),
    Series(
        "hadamard",
        "cpu",
        "hadamard_rotate on the CPU, through the torch backend",
        (OURS, "dense", *CEILINGS),
        tuple(_rotation(width, 64, dtype=_F32, quick=True) for width in (128, 1536)),
        x_label="width",
        device="cpu",
    ),
    Series(
        "hadamard",
        "cpu_rows",
        "hadamard_transform of many rows on the CPU, through the torch backend",
        (OURS, "dense", *CEILINGS),
        (_workload(128, 4096, dtype=_F32),),
        device="cpu",
    ),
)
