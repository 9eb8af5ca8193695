"""The functions and the modules of NATTEN 0.17. As there, a `scale` of 0 is the default."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from rafters.attention.compat import heads_first
from rafters.attention.compat.layers import LayerWithDropout
from rafters.attention.compat.naming import Names, for_each_rank, published, with_apply
from rafters.attention.compat.tuning import check_only_tunes
from rafters.attention.ops import Bools, Ints, attend
from rafters.attention.unfused.ops import natten_defaults, scores, weighted_sum
from rafters.core.backend import AUTO

_SHORT_NAMES = {"query": "q", "key": "k", "value": "v"}


def _functions(rank: int) -> Names:
    def na(
        query: Tensor, key: Tensor, value: Tensor, kernel_size: Ints,
        dilation: Ints | None = 1, is_causal: Bools | None = False,
        rpb: Tensor | None = None, scale: float | None = None,
        additional_keys: Tensor | None = None, additional_values: Tensor | None = None,
        xformers_kwargs: Mapping[str, Any] | None = None,
    ) -> Tensor:  # fmt: skip
        check_only_tunes("xformers_kwargs", xformers_kwargs, ("op",))
        tensors = (query, key, value, rpb, None, additional_keys, additional_values)
        window = (kernel_size, 1, *natten_defaults(dilation, is_causal))
        return attend(rank, tensors, window, scale or None, AUTO)[0]

    def apply_fused(
        q: Tensor, k: Tensor, v: Tensor, rpb: Tensor | None, size: Any, dilation: Any, causal: Any,
        scale: float, tiles: Any, backward_tiles: Any,
    ) -> Tensor:  # fmt: skip
        """The output alone, as its callers expect. 0.17.5 itself gives the lse too."""
        window = (size, 1, *natten_defaults(dilation, causal))
        return attend(rank, (q, k, v, rpb, None, None, None), window, scale, AUTO)[0]

    def apply_qk(q: Tensor, k: Tensor, rpb: Any, extra: Any, *window: Any) -> Tensor:
        return scores(rank, q, k, rpb, extra, window, AUTO)

    def apply_av(attn: Tensor, v: Tensor, extra: Any, *window: Any) -> Tensor:
        return weighted_sum(rank, attn, v, extra, window, AUTO)

    return {
        f"na{rank}d": na,
        f"FusedNeighborhoodAttention{rank}D": with_apply(apply_fused),
        f"NeighborhoodAttention{rank}DQKAutogradFunction": with_apply(apply_qk),
        f"NeighborhoodAttention{rank}DAVAutogradFunction": with_apply(apply_av),
    }


def _flex(rank: int) -> Names:
    def flex_na(
        query: Tensor, key: Tensor, value: Tensor, kernel_size: Ints,
        dilation: Ints | None = 1, is_causal: Bools | None = False,
        additional_keys: Tensor | None = None, additional_values: Tensor | None = None,
        xformers_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:  # fmt: skip
        rest = (None, None, additional_keys, additional_values, xformers_kwargs)
        return FUNCTIONS[f"na{rank}d"](query, key, value, kernel_size, dilation, is_causal, *rest)

    return {f"flex_na{rank}d": flex_na, "can_run_flex_attention": lambda input_shape: True}


def _old_steps(rank: int) -> Names:
    """Early releases of 0.17 still had these. They take NATTEN's keywords, and our own."""

    def by_either_name(step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(step, assigned=("__doc__",))
        def call(*arguments: Any, **named: Any) -> Tensor:
            return step(*arguments, **{_SHORT_NAMES.get(name, name): named[name] for name in named})

        return call

    names = [f"natten{rank}d{step}" for step in ("qk", "qkrpb", "av")]
    return {name: by_either_name(getattr(heads_first, name)) for name in names}


FUNCTIONS = published(__name__, for_each_rank(_functions))
FLEX = published(__name__, for_each_rank(_flex))
OLD_STEPS = published(__name__, for_each_rank(_old_steps))


class _Layer(LayerWithDropout):
    def __init__(
        self, dim: int, num_heads: int, kernel_size: Ints,
        dilation: Ints | None = 1, is_causal: Bools | None = False, rel_pos_bias: bool = False,
        qkv_bias: bool = True, qk_scale: float | None = None,
        attn_drop: float = 0.0, proj_drop: float = 0.0, use_experimental_ops: bool = False,
        *, bias: bool = False,
    ) -> None:  # fmt: skip
        """`bias` is the name that `rel_pos_bias` had before 0.17."""
        spacing, causal = natten_defaults(dilation, is_causal)
        super().__init__(
            dim, num_heads, kernel_size, dilation=spacing, is_causal=causal, qkv_bias=qkv_bias,
            qk_scale=qk_scale or None, proj_drop=proj_drop, rel_pos_bias=rel_pos_bias or bias,
        )  # fmt: skip
        self.attn_drop_rate, self.attn_drop = attn_drop, nn.Dropout(attn_drop)
        self.use_experimental_ops = use_experimental_ops


class NeighborhoodAttention1D(_Layer):
    rank = 1


class NeighborhoodAttention2D(_Layer):
    rank = 2


class NeighborhoodAttention3D(_Layer):
    rank = 3
