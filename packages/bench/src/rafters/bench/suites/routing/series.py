"""The routers that are measured: those of public models, at tokens by experts."""

from typing import Any

from rafters.bench.workload import ITEM_BYTES, OURS, READ_CEILINGS, Series, Workload

_DEEPSEEK_V3 = {"score": "sigmoid", "groups": 8, "kept_groups": 4, "scale": 2.5}
_DEEPSEEK_V2 = {"groups": 8, "kept_groups": 3, "group_top": 1, "normalize": False, "scale": 16.0}
_MODELS: dict[str, tuple[int, int, str, dict[str, Any]]] = {  # experts, k, dtype, options
    "mixtral": (8, 2, "bfloat16", {}),
    "qwen3": (128, 8, "bfloat16", {}),
    "deepseek-v3": (256, 8, "float32", {"biased": True, **_DEEPSEEK_V3}),
    "deepseek-v2": (160, 6, "float32", _DEEPSEEK_V2),
    "kimi-k2": (384, 8, "float32", {"biased": True, "score": "sigmoid"}),
    "qwen3-next": (512, 10, "bfloat16", {}),
}


def workload(
    name: str, tokens: int, experts: int, k: int, dtype: str, options: dict[str, Any]
) -> Workload:
    parameters = {"shape": [tokens, experts], "k": k, "dtype": dtype, **options}
    moved = tokens * (experts * ITEM_BYTES[dtype] + 8 * k)
    return Workload(f"{name}-{tokens}", parameters, moved, 0, quick=tokens == 128)


def _of(names: list[str], batches: tuple[int, ...], **more: Any) -> tuple[Workload, ...]:
    return tuple(
        workload(name, tokens, *_MODELS[name][:3], _MODELS[name][3] | more)
        for name in names
        for tokens in batches
    )


_FIRST, _OTHERS = [*_MODELS][:3], [*_MODELS][3:]

SERIES = (
    Series(
        "routing",
        "models",
        "Routers",
        (OURS, "torch", "torch.compile", "sgl_kernel", "sglang router", *READ_CEILINGS),
        _of(_FIRST, (1, 128, 16_384)),
    ),
    Series(
        "routing",
        "variants",
        "Other routers",
        (OURS, f"{OURS}:triton", "torch", "sglang router", *READ_CEILINGS),
        _of(_OTHERS, (128, 16_384)),
    ),
    Series(
        "routing",
        "backward",
        "The routers' backward",
        (OURS, "torch"),
        _of([*_MODELS][:4], (16_384,), backward=True),
    ),
    Series(
        "routing",
        "cpu",
        "Routing on the CPU",
        (OURS, "torch"),
        _of(["qwen3"], (128,)),
        device="cpu",
    ),
)
