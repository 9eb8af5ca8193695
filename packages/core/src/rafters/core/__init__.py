"""What every operator shares: compilation, launches, backend choice and PyTorch registration."""

from rafters.core.ahead_of_time import precompile
from rafters.core.cache import cache_dir
from rafters.core.compiler import CompileError
from rafters.core.decompose import decompositions
from rafters.core.inspection import explain
from rafters.core.operator import backends

__all__ = ["CompileError", "backends", "cache_dir", "decompositions", "explain", "precompile"]
