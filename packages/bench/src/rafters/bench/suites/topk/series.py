"""The shapes and distributions that top-k is measured on."""

from rafters.bench.workload import ITEM_BYTES, OURS, READ_CEILINGS, Series, Workload

_ALL = (OURS, "torch", "sgl_kernel", "sglang paged", "sglang ragged", *READ_CEILINGS)
_TORCH = (OURS, "torch", *READ_CEILINGS)
_KERNELS = (
    "triton.radix",
    *(f"cuda.{name}" for name in ("network", "warp", "resident", "cluster", "stream", "radix")),
)
_HARD = ("uniform", "clustered", "ascending", "equal", "masked", "correlated")


def _workload(
    rows: int,
    width: int,
    k: int,
    function: str = "selector",
    *,
    groups: int = 1,
    dtype: str = "float32",
    distribution: str = "normal",
    causal: bool = False,
    quick: bool = False,
    memory: bool = False,
) -> Workload:
    """`function` is "selector" (`TopkSelectorOp`), "indices", "sorted indices" or "topk"."""
    words = [
        f"{rows}x{width}" + f"x{groups}" * (groups > 1),
        f"k{k}",
        dtype * (dtype != "float32"),
        distribution * (distribution != "normal"),
        "causal" * causal,
        "sorted" * (function == "sorted indices"),
    ]
    scores = groups * (rows * width - causal * rows * (rows - 1) // 2)
    result_bytes = 8 + ITEM_BYTES[dtype] if function == "topk" else 4
    return Workload(
        label="-".join(filter(None, words)),
        parameters={
            "shape": [rows, width, groups],
            "k": k,
            "dtype": dtype,
            "function": function,
            "distribution": distribution,
            "causal": causal,
        },
        bytes=scores * ITEM_BYTES[dtype] + rows * groups * k * result_bytes,
        flops=scores,
        x=width,
        quick=quick,
        memory=memory,
    )


def plain_workload(
    rows: int,
    width: int,
    k: int,
    dtype: str,
    *,
    sort: bool = True,
    largest: bool = True,
    backward: bool = False,
) -> Workload:
    """`topk` of a matrix, with any of its options. A backward moves as many bytes."""
    words = [f"{rows}x{width}", f"k{k}", dtype, "unsorted" * (not sort), "smallest" * (not largest)]
    return Workload(
        label="-".join(filter(None, words)),
        parameters={
            "shape": [rows, width],
            "k": k,
            "dtype": dtype,
            "function": "plain",
            "sort": sort,
            "largest": largest,
            "backward": backward,
        },
        bytes=rows * (width * ITEM_BYTES[dtype] + k * (8 + ITEM_BYTES[dtype])),
        flops=rows * width,
    )


SERIES = (
    Series(
        "topk",
        "indexer",
        "Sparse attention's indexer, float32",
        (*_ALL, f"{OURS}:triton"),
        (
            _workload(32_768, 65_536, 1024),
            _workload(32_768, 65_536, 2048, memory=True),
            _workload(65_535, 131_072, 1024),
            _workload(65_535, 131_072, 2048),
            _workload(8192, 131_072, 2048, quick=True),
        ),
    ),
    Series(
        "topk",
        "variants",
        "The indexer with windows, groups, bfloat16, sorting and a larger k",
        _ALL,
        (
            _workload(32_768, 65_536, 2048, causal=True),
            _workload(32_768, 32_768, 2048, causal=True),
            _workload(8192, 65_536, 2048, groups=4),
            _workload(32_768, 65_536, 2048, dtype="bfloat16"),
            _workload(8192, 131_072, 2048, "sorted indices"),
            _workload(8192, 131_072, 8192),
        ),
    ),
    Series(
        "topk",
        "small",
        "Indices of few rows, and of short rows",
        _ALL,
        (
            _workload(64, 131_072, 2048, "indices", quick=True),
            _workload(1, 131_072, 2048, "indices", quick=True),
            _workload(64, 8192, 2048, "indices"),
            _workload(64, 151_936, 50, "indices"),
            _workload(16_384, 256, 8, "indices"),
        ),
    ),
    Series(
        "topk",
        "values",
        "topk with sorted values",
        _TORCH,
        (
            _workload(64, 151_936, 50, "topk", quick=True),  # sampling from a vocabulary
            _workload(1, 151_936, 50, "topk"),
            _workload(1024, 151_936, 50, "topk", dtype="bfloat16"),
            _workload(16_384, 256, 8, "topk", quick=True),  # a router of experts
            _workload(16_384, 4096, 64, "topk"),
        ),
    ),
    Series(
        "topk",
        "extremes",
        "topk of very long rows, of tiny ones, and with a large k",
        _TORCH,
        (
            plain_workload(1, 2**26, 2**18, "float32", sort=False),  # a batch top-k autoencoder
            plain_workload(1, 25_000_000, 250_000, "float32", sort=False),  # sparse gradients
            plain_workload(1, 10_000_000, 1000, "float32"),
            plain_workload(55, 1_781_976, 57_191, "bfloat16"),
            plain_workload(4096, 11_008, 5504, "float32", sort=False, largest=False),  # pruning
            plain_workload(4_000_000, 4, 2, "float32"),  # 2:4 sparsity
            plain_workload(1_000_000, 30, 4, "bfloat16"),
        ),
    ),
    Series(
        "topk",
        "backward",
        "topk, backward",
        (OURS, "torch"),
        (
            plain_workload(16_384, 256, 8, "float32", backward=True),  # a router of experts
            plain_workload(4096, 16_384, 64, "float32", backward=True),  # a sparse autoencoder
        ),
    ),
    Series(
        "topk",
        "hard",
        "Hard distributions of scores",
        _ALL,
        tuple(
            _workload(*sizes, distribution=distribution)
            for sizes in (
                (32_768, 65_536, 2048, "selector"),
                (64, 131_072, 2048, "indices"),
                (1, 131_072, 2048, "indices"),
            )
            for distribution in ("normal", *_HARD)
        ),
    ),
    Series(
        "topk",
        "kernels",
        "Every top-k kernel, on 256 MiB of float32 with k = 32",
        (*(f"{OURS}:{name}" for name in _KERNELS), "torch", *READ_CEILINGS),
        tuple(_workload(2 ** (26 - p), 2**p, 32, "topk") for p in range(8, 23, 2)),
        x_label="width",
    ),
    Series(
        "topk",
        "cpu",
        "Top-k on the CPU, through the torch backend",
        (OURS, "torch"),
        (
            _workload(16, 4096, 64, causal=True, quick=True),
            _workload(128, 256, 8, "topk"),
            _workload(64, 131_072, 50, "topk"),
            _workload(64, 131_072, 2048, "indices"),
        ),
        device="cpu",
    ),
)
