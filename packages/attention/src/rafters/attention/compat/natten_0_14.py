"""The unfused steps and the modules of NATTEN 0.14 and 0.15.

Their window has one size and one dilation. In 3-D, the first axis (depth) has its own.
"""

from typing import Any

from torch import Tensor, nn

from rafters.attention.compat.layers import LayerWithDropout
from rafters.attention.compat.naming import Names, published, with_apply
from rafters.attention.ops import Ints
from rafters.attention.unfused.ops import scores, weighted_sum
from rafters.core.backend import AUTO
from rafters.core.checks import check_tensor


def _steps(rank: int) -> Names:
    def qk_with_bias(
        query: Tensor, key: Tensor, bias: Tensor | None, kernel_size: int, dilation: int,
        additional_keys: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        return scores(rank, query, key, bias, additional_keys, (kernel_size, dilation, False), AUTO)

    def qk(
        query: Tensor, key: Tensor, kernel_size: int, dilation: int,
        additional_keys: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        return qk_with_bias(query, key, None, kernel_size, dilation, additional_keys)

    def qkrpb(
        query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: int, dilation: int
    ) -> Tensor:
        return qk_with_bias(query, key, rpb, kernel_size, dilation)

    def av(
        attn: Tensor, value: Tensor, kernel_size: int, dilation: int,
        additional_values: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        window = (kernel_size, dilation, False)
        return weighted_sum(rank, attn, value, additional_values, window, AUTO)

    return {
        **_under_both_names(rank, qk, qk_with_bias, qkrpb, av),
        f"NATTEN{rank}DQKRPBFunction": with_apply(qkrpb),
        f"NATTEN{rank}DAVFunction": with_apply(av),
    }


def _steps_3d() -> Names:
    def qk_with_bias(
        query: Tensor, key: Tensor, bias: Tensor | None, kernel_size_d: int, kernel_size: int,
        dilation_d: int, dilation: int, additional_keys: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        window = (_volume(kernel_size_d, kernel_size), _volume(dilation_d, dilation), False)
        return scores(3, query, key, bias, additional_keys, window, AUTO)

    def qk(
        query: Tensor, key: Tensor, kernel_size_d: int, kernel_size: int,
        dilation_d: int, dilation: int, additional_keys: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        window = (kernel_size_d, kernel_size, dilation_d, dilation)
        return qk_with_bias(query, key, None, *window, additional_keys)

    def qkrpb(
        query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size_d: int, kernel_size: int,
        dilation_d: int, dilation: int,
    ) -> Tensor:  # fmt: skip
        return qk_with_bias(query, key, rpb, kernel_size_d, kernel_size, dilation_d, dilation)

    def av(
        attn: Tensor, value: Tensor, kernel_size_d: int, kernel_size: int,
        dilation_d: int, dilation: int, additional_values: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        window = (_volume(kernel_size_d, kernel_size), _volume(dilation_d, dilation), False)
        return weighted_sum(3, attn, value, additional_values, window, AUTO)

    return _under_both_names(3, qk, qk_with_bias, qkrpb, av)


def _volume(depth: int, side: int) -> tuple[int, int, int]:
    return depth, side, side


def _under_both_names(rank: int, qk: Any, qk_with_bias: Any, qkrpb: Any, av: Any) -> Names:
    def apply_qk(query: Tensor, key: Tensor, bias: Any, extra: Any, *window: int) -> Any:
        return qk_with_bias(query, key, bias, *window, extra)

    def apply_av(attn: Tensor, value: Tensor, extra: Any, *window: int) -> Any:
        return av(attn, value, *window, extra)

    return {
        f"na{rank}d_qk": qk,
        f"na{rank}d_qk_with_bias": qk_with_bias,
        f"na{rank}d_av": av,
        f"natten{rank}dqk": qk,
        f"natten{rank}dqkrpb": qkrpb,
        f"natten{rank}dav": av,
        f"NeighborhoodAttention{rank}DQKAutogradFunction": with_apply(apply_qk),
        f"NeighborhoodAttention{rank}DAVAutogradFunction": with_apply(apply_av),
    }


FUNCTIONS = published(__name__, _steps(1) | _steps(2) | _steps_3d())


class _Layer(LayerWithDropout):
    """It pads a grid that is smaller than the window with zeros, which then count as tokens."""

    kernel_size: Any
    dilation: Any

    def __init__(
        self, dim: int, num_heads: int, kernel_size: Ints, dilation: Ints | None = 1,
        bias: bool = True, qkv_bias: bool = True, qk_scale: float | None = None,
        attn_drop: float = 0.0, proj_drop: float = 0.0,
    ) -> None:  # fmt: skip
        super().__init__(
            dim, num_heads, kernel_size, dilation=1 if dilation is None else dilation,
            qkv_bias=qkv_bias, qk_scale=qk_scale or None, proj_drop=proj_drop, rel_pos_bias=bias,
        )  # fmt: skip
        self.attn_drop = nn.Dropout(attn_drop)
        for name in ("kernel_size", "dilation"):  # subclasses read these as ints
            if len(set(getattr(self, name)[-2:])) > 1:
                raise ValueError(
                    f"{name}={getattr(self, name)} differs by axis, which needs api='0.17' or later"
                )
        if self.rank == 3:
            self.kernel_size_d, self.dilation_d = self.kernel_size[0], self.dilation[0]
            self.window_size_d = self.kernel_size_d * self.dilation_d
        self.kernel_size, self.dilation = self.kernel_size[-1], self.dilation[-1]
        self.window_size = self.kernel_size * self.dilation

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        check_tensor("x", x)
        grid = x.shape[1:-1]
        sides = [self.window_size_d] if self.rank == 3 else []
        sides += [self.window_size] * min(self.rank, 2)
        missing = [max(side - length, 0) for side, length in zip(sides, grid, strict=False)]
        if len(grid) != self.rank or not any(missing):
            return super().forward(x)
        padding = [amount for after in (0, *missing[::-1]) for amount in (0, after)]
        padded = super().forward(nn.functional.pad(x, padding))
        return padded[(slice(None), *[slice(length) for length in grid])].contiguous()


class NeighborhoodAttention1D(_Layer):
    rank = 1


class NeighborhoodAttention2D(_Layer):
    rank = 2


class NeighborhoodAttention3D(_Layer):
    rank = 3

    def __init__(
        self, dim: int, num_heads: int, kernel_size: int, kernel_size_d: int | None = None,
        dilation: int | None = 1, dilation_d: int | None = None,
        bias: bool = True, qkv_bias: bool = True, qk_scale: float | None = None,
        attn_drop: float = 0.0, proj_drop: float = 0.0,
    ) -> None:  # fmt: skip
        dilation = 1 if dilation is None else dilation
        size = _volume(kernel_size_d or kernel_size, kernel_size)
        spacing = _volume(dilation_d or dilation, dilation)
        super().__init__(
            dim, num_heads, size, spacing, bias, qkv_bias, qk_scale, attn_drop, proj_drop
        )

    def _window(self) -> tuple[Any, ...]:
        size = _volume(self.kernel_size_d, self.kernel_size)
        return size, 1, _volume(self.dilation_d, self.dilation), False
