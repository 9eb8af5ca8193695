"""The routing suite."""

from .tracking import Cases, Tracked


class Models(Tracked, suite="routing", series="models"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Variants(Tracked, suite="routing", series="variants"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Backward(Tracked, suite="routing", series="backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Cpu(Tracked, suite="routing", series="cpu"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Host(Tracked, suite="routing", series="host"):
    def setup_cache(self) -> Cases:
        return self.measure()
