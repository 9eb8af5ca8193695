"""The Hadamard suite."""

from .tracking import Cases, Tracked


class Grid(Tracked, suite="hadamard", series="grid"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Large(Tracked, suite="hadamard", series="large"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Models(Tracked, suite="hadamard", series="models"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Quantize(Tracked, suite="hadamard", series="quantize"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Variants(Tracked, suite="hadamard", series="variants"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Backward(Tracked, suite="hadamard", series="backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Kernels(Tracked, suite="hadamard", series="kernels"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Cpu(Tracked, suite="hadamard", series="cpu"):
    def setup_cache(self) -> Cases:
        return self.measure()


class CpuRows(Tracked, suite="hadamard", series="cpu_rows"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Host(Tracked, suite="hadamard", series="host"):
    def setup_cache(self) -> Cases:
        return self.measure()
