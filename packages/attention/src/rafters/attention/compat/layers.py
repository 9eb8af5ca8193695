"""What the modules of NATTEN's releases share."""

from typing import Any

from torch import Tensor, nn

from rafters.attention import modules
from rafters.attention.unfused.ops import scores, weighted_sum
from rafters.core.backend import AUTO


class Layer(modules._NeighborhoodAttention):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """A module that NATTEN itself has pickled lacks some of our attributes."""
        ours = {"stride": 1, "is_causal": False, "backend": AUTO}
        ours["embed_dim"] = state["num_heads"] * state["head_dim"]
        super().__setstate__(ours | state)  # type: ignore[no-untyped-call]
        self._parameters.setdefault("rpb", None)


class LayerWithDropout(Layer):
    """Up to 0.17, they could drop attention weights."""

    attn_drop: nn.Dropout

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        """Dropout needs the weights in memory, so it takes the unfused operators."""
        if not (self.attn_drop.training and self.attn_drop.p):
            return super()._attend(q, k, v, key_mask)
        if key_mask is not None:
            raise ValueError(f"key_mask needs attn_drop=0, not {self.attn_drop.p}")
        q, k, v = (x.movedim(-2, 1) for x in (q, k, v))
        size, _, dilation, causal = self._window()
        window = (size, dilation, causal)
        logits = scores(self.rank, q * self.scale, k, self.rpb, None, window, self.backend)
        weights = self.attn_drop(logits.softmax(-1))
        return weighted_sum(self.rank, weights, v, None, window, self.backend).movedim(1, -2)
