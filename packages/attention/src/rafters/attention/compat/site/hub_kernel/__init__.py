"""What the `kernels` package loads as `shi-labs/natten`, if `LOCAL_KERNELS` names this folder."""

from rafters.attention.compat.surface import MODULES

globals().update(MODULES["0.21"][""])  # type: ignore[arg-type]
