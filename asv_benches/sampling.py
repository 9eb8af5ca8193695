"""The sampling suite."""

from .tracking import Cases, Tracked


class TopK(Tracked, suite="sampling", series="top_k"):
    def setup_cache(self) -> Cases:
        return self.measure()


class TopP(Tracked, suite="sampling", series="top_p"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Temperature(Tracked, suite="sampling", series="temperature"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Variants(Tracked, suite="sampling", series="variants"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Cpu(Tracked, suite="sampling", series="cpu"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Host(Tracked, suite="sampling", series="host"):
    def setup_cache(self) -> Cases:
        return self.measure()
