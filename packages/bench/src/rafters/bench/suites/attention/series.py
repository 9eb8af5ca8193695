"""The shapes that neighborhood attention is measured on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

from rafters.bench.workload import (
    CEILINGS,
    DENSE_CEILING,
    FUSED,
    ITEM_BYTES,
    OURS,
    PADDED,
    Series,
    Workload,
)

_RIVALS = (OURS, "natten", "flex")


@dataclass(frozen=True)
class Layer:
    name: str
    shape: tuple[int, ...]
    """[batch, *grid, heads, dim]"""
    window: int | tuple[int, ...]
    stride: int | tuple[int, ...] = 1
    dilation: int = 1
    dtype: str = "bfloat16"
    heads_first: bool = False
    """As `compat.natten2d` takes them, so without a scale."""
    bias: bool = False
    unfused: bool = False
    """Ours is the chain of QK, softmax and AV."""
    value_dim: int | None = None
    causal: tuple[bool, ...] | None = None
    key_mask: bool = False
    additional_keys: int = 0
    wrap: bool = False
    """Of the last axis."""
    x: int | None = None
    quick: bool = False
    eager: bool = False

    def workload(self, backward: bool) -> Workload:
        def per_axis(value: int | tuple[int, ...]) -> list[int]:
            return [value] * (len(self.shape) - 3) if isinstance(value, int) else list(value)

        # Only those that are set are parameters: asv's history goes by the parameters' hash.
        rare = {
            "unfused": self.unfused,
            "value_dim": self.value_dim,
            "causal": list(self.causal or ()),
            "key_mask": self.key_mask,
            "additional_keys": self.additional_keys,
            "wrap": self.wrap,
        }
        *tokens, dim = self.shape
        channels = prod(tokens) * (dim + (self.value_dim or dim))  # of q and v together
        keys = prod(per_axis(self.window)) + self.additional_keys
        return Workload(
            label=self.name,
            parameters={
                "shape": list(self.shape),
                "window": per_axis(self.window),
                "stride": per_axis(self.stride),
                "dilation": per_axis(self.dilation),
                "dtype": self.dtype,
                "heads_first": self.heads_first,
                "bias": self.bias,
                "backward": backward,
                **{name: value for name, value in rare.items() if value},
            },
            bytes=(4 if backward else 2) * channels * ITEM_BYTES[self.dtype],
            flops=(5 if backward else 2) * channels * keys,
            x=self.x,
            quick=self.quick,
            eager=self.eager and not backward,
            memory=True,
        )


def _5x5(side: int) -> Layer:
    layer = Layer(f"5x5-{side}-float32", (4, side, side, 4, 128), 5, dtype="float32", x=side)
    return replace(layer, heads_first=True, quick=side == 64, eager=side == 16)


_NAT = Layer("nat-stage1", (128, 56, 56, 2, 32), 7, quick=True)
_DINAT = replace(_NAT, name="dinat-stage1", dilation=8, quick=False)
_NAT_LATE = Layer("nat-stage3", (128, 14, 14, 8, 32), 7)
_HDIT = Layer("hdit", (32, 64, 64, 6, 64), 7)
_IMAGES = (
    Layer("5x5-256", (4, 256, 256, 4, 128), 5, heads_first=True),
    _NAT,
    _DINAT,
    _NAT_LATE,
    _HDIT,
    Layer("13x13", (8, 128, 128, 8, 64), 13),
)
_FLUX = Layer("flux-4k", (1, 256, 256, 24, 128), 80)
_HUNYUAN = Layer("hunyuan", (1, 30, 48, 80, 24, 128), (18, 24, 24))
_LARGE = (
    Layer("ltx-decoder", (1, 32, 128, 128, 4, 64), 11),
    _FLUX,
    replace(_FLUX, name="flux-4k-strided", stride=16),
    _HUNYUAN,
    replace(_HUNYUAN, name="hunyuan-strided", stride=(16, 8, 8)),
    Layer("1d", (1, 32_768, 16, 128), 2048),
)
_WITH_BIAS = tuple(replace(layer, bias=True, quick=False) for layer in (*_IMAGES, _5x5(256)))
_UNFUSED = tuple(replace(x, unfused=True, quick=False) for x in (_5x5(256), _NAT, _DINAT, _HDIT))
_COSMOS = Layer("cosmos", (1, 24, 44, 80, 16, 128), (24, 12, 24), stride=(1, 4, 8))
_NAF = Layer("naf", (1, 448, 448, 4, 64), 9, dilation=16, dtype="float32", value_dim=192)
_GLOBES = (
    Layer("atlas", (4, 90, 181, 16, 72), 3),
    Layer("weathermesh", (1, 8, 90, 186, 32, 32), (5, 7, 7), dtype="float16"),
)
# Heads, head dims and windows are those of public models. The batches and some grids are ours.
_MODELS = (
    Layer("stormscope", (1, 256, 448, 16, 48), 31),
    *_GLOBES,
    Layer("ltx-stage4", (1, 32, 68, 120, 8, 64), (3, 5, 5)),
    Layer("segman", (16, 128, 128, 4, 24), 11, dtype="float16", bias=True),
    Layer("oneformer", (2, 320, 320, 6, 32), 11, dilation=28, dtype="float16", bias=True),
    _NAF,
    replace(_NAF, name="naf-wide", shape=(1, 224, 224, 4, 64), value_dim=1024),
    _COSMOS,
    replace(_COSMOS, name="cosmos-masked", key_mask=True),
)
# Each option on a small window and on a large one, since they take different kernels.
_OPTIONS = (
    replace(_HDIT, name="hdit-masked", key_mask=True),
    Layer("1d-masked", (2, 8192, 16, 128), 1024, key_mask=True),
    Layer("1d-33-causal", (16, 8192, 8, 64), 33, causal=(True,)),
    Layer("video-causal", (1, 16, 32, 48, 8, 128), (8, 16, 16), causal=(True, False, False)),
    replace(_HDIT, name="hdit-additional", additional_keys=4),
    Layer("flux-1k-additional", (1, 64, 64, 24, 128), 32, additional_keys=512),
)
_ON_CPU = tuple(
    Layer(f"7x7-{side}-float32", (2, side, side, 2, 32), 7, dtype="float32", x=side, quick=True)
    for side in (14, 28)
)
_DILATED_ON_CPU = tuple(
    Layer(f"1d-d{d}-float32", (4, 12_000, 2, 12), 5, dilation=d, dtype="float32", x=d)
    for d in (1, 32, 1024)
)


def _both_ways(
    series: Series, layers: Iterable[Layer], backward_layers: Iterable[Layer] | None = None
) -> tuple[Series, Series]:
    return (
        replace(series, workloads=tuple(layer.workload(False) for layer in layers)),
        replace(
            series,
            name=f"{series.name}_backward",
            title=f"{series.title}, backward",
            workloads=tuple(layer.workload(True) for layer in backward_layers or layers),
        ),
    )


_LARGE_FORWARD, _LARGE_BACKWARD = _both_ways(
    Series("attention", "large", "Large windows", _RIVALS, (), "TFLOP/s"), _LARGE
)
SERIES = (
    *_both_ways(
        Series("attention", "sweep", "5x5 in float32", (*_RIVALS, *CEILINGS), (), x_label="side"),
        [_5x5(2**p) for p in range(4, 10)],
        [_5x5(2**p) for p in range(4, 9)],
    ),
    *_both_ways(Series("attention", "images", "Small windows", (*_RIVALS, *CEILINGS), ()), _IMAGES),
    _LARGE_FORWARD,
    replace(_LARGE_BACKWARD, implementations=(*_RIVALS, DENSE_CEILING)),
    *_both_ways(Series("attention", "bias", "With a bias", (OURS, *CEILINGS), ()), _WITH_BIAS),
    *_both_ways(Series("attention", "unfused", "QK, softmax and AV", (OURS, FUSED), ()), _UNFUSED),
    *_both_ways(
        Series("attention", "layers", "Layers of models", (OURS, "natten", *CEILINGS), ()), _MODELS
    ),
    *_both_ways(
        Series(
            "attention", "options", "Masks, causal axes, additional keys", (OURS, *CEILINGS), ()
        ),
        _OPTIONS,
    ),
    *_both_ways(
        Series("attention", "wrapped", "Longitude wraps", (OURS, PADDED, *CEILINGS), ()),
        [replace(layer, wrap=True) for layer in _GLOBES],
    ),
    Series(
        "attention",
        "cpu",
        "Neighborhood attention on the CPU, through the torch backend",
        (OURS, *CEILINGS),
        tuple(layer.workload(False) for layer in _ON_CPU),
        x_label="side",
        device="cpu",
    ),
    Series(
        "attention",
        "cpu_dilation",
        "Dilated attention on the CPU, through the torch backend",
        (OURS, *CEILINGS),
        tuple(layer.workload(False) for layer in _DILATED_ON_CPU),
        x_label="dilation",
        device="cpu",
    ),
)
