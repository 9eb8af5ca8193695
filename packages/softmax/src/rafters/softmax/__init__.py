"""`softmax` and `log_softmax`: one read and one write of memory, at any width."""

from rafters.softmax.ops import log_softmax, softmax

__all__ = ["log_softmax", "softmax"]
