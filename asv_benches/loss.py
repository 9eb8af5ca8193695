"""The loss suite."""

from .tracking import Cases, Tracked


class Forward(Tracked, suite="loss", series="forward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Logprobs(Tracked, suite="loss", series="logprobs"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Training(Tracked, suite="loss", series="training"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Variants(Tracked, suite="loss", series="variants"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Linear(Tracked, suite="loss", series="linear"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Cpu(Tracked, suite="loss", series="cpu"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Host(Tracked, suite="loss", series="host"):
    def setup_cache(self) -> Cases:
        return self.measure()
