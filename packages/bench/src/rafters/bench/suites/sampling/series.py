"""The batches that the sampler is measured on: rows by tokens."""

from typing import Any

from rafters.bench.workload import ITEM_BYTES, OURS, READ_CEILINGS, Series, Workload

_QWEN = 151_936
_BOTH: dict[str, Any] = {"top_k": 50, "top_p": 0.9}


def workload(
    rows: int, name: str = "", dtype: str = "float32", width: int = _QWEN, **options: Any
) -> Workload:
    """Logits are normal, times `spread`. The other options are `Job`'s."""
    label = "-".join(filter(None, [f"{rows}x{width}", dtype, name]))
    parameters = {"shape": [rows, width], "dtype": dtype, "spread": 3.0, **options}
    moved = rows * width * (ITEM_BYTES[dtype] + 4 * ("probs" in options))
    return Workload(label, parameters, moved, 0, quick=(rows, dtype, name) == (64, "float32", ""))


def _batches(**settings: Any) -> tuple[Workload, ...]:
    dtypes, batches = ("float32", "bfloat16"), (1, 64, 256)
    return tuple(workload(rows, "", dtype, **settings) for dtype in dtypes for rows in batches)


def _series(name: str, title: str, others: tuple[str, ...], *workloads: Workload) -> Series:
    return Series("sampling", name, title, (OURS, "torch", *others, *READ_CEILINGS), workloads)


SERIES = (
    _series(
        "top_k",
        "Top-k 50 and top-p 0.9",
        ("flashinfer", "flashinfer probs", "flashinfer cake"),
        *_batches(**_BOTH),
    ),
    _series("top_p", "Top-p 0.9", ("flashinfer probs",), *_batches(top_p=0.9)),
    _series(
        "temperature",
        "A temperature alone",
        ("flashinfer", "flashinfer probs"),
        *_batches(),
        *(workload(rows, "at-0.7", temperature=0.7) for rows in (1, 64, 256)),
    ),
    _series(
        "variants",
        "Other settings and logits",
        (f"{OURS}:triton",),
        workload(64, "per-row", per_row=True),
        workload(64, "unseeded", unseeded=True, **_BOTH),
        workload(64, "greedy", temperature=0.0),
        workload(64, "min-p", min_p=0.05),
        workload(64, "k1024", top_k=1024, top_p=0.9),
        workload(64, "top-p-logprob", top_p=0.9, logprob=True),
        workload(64, "peaked-top-p-logprob", temperature=0.5, top_p=0.9, logprob=True),
        workload(64, "flat-top-p", spread=0.0, mean=0.3, top_p=0.9),
        workload(64, "flat-top-k", spread=0.0, mean=0.3, **_BOTH),
        workload(64, "probs", probs=True, **_BOTH),
        workload(256, "", "bfloat16", 50_257, **_BOTH),
        workload(16_384, "", width=1024, top_p=0.9),
    ),
    Series(
        "sampling",
        "cpu",
        "Sampling on the CPU",
        (OURS, "torch"),
        (workload(64, width=8192, **_BOTH),),
        device="cpu",
    ),
)
