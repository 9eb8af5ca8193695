"""What every operator shares: compilation, launches, backend choice and PyTorch registration."""

from rafters.core.cache import cache_dir
from rafters.core.compiler import CompileError
from rafters.core.operator import backends

__all__ = ["CompileError", "backends", "cache_dir"]
