"""The settings of window.cuh."""

from collections.abc import Sequence

from rafters.attention.window import Window


def border_settings(windows: Sequence[Window]) -> dict[str, int]:
    """Each has a bit for each axis."""
    flags = zip(*((w.causal, w.wrap, w.is_clipped) for w in windows), strict=True)
    masks = (sum(flag << axis for axis, flag in enumerate(each)) for each in flags)
    return dict(zip(("CAUSAL", "WRAP", "CLIPPED"), masks, strict=True))
