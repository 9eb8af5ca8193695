"""The top-k suite."""

from .tracking import Cases, Tracked


class Indexer(Tracked, suite="topk", series="indexer"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Variants(Tracked, suite="topk", series="variants"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Small(Tracked, suite="topk", series="small"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Values(Tracked, suite="topk", series="values"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Extremes(Tracked, suite="topk", series="extremes"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Backward(Tracked, suite="topk", series="backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Hard(Tracked, suite="topk", series="hard"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Kernels(Tracked, suite="topk", series="kernels"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Cpu(Tracked, suite="topk", series="cpu"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Host(Tracked, suite="topk", series="host"):
    def setup_cache(self) -> Cases:
        return self.measure()
