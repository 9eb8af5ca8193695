"""The matmul suite."""

from .tracking import Cases, Tracked


class Float32(Tracked, suite="matmul", series="float32"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Tf32(Tracked, suite="matmul", series="tf32"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Bfloat16(Tracked, suite="matmul", series="bfloat16"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Float16(Tracked, suite="matmul", series="float16"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Skewed(Tracked, suite="matmul", series="skewed"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Linear(Tracked, suite="matmul", series="linear"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Data(Tracked, suite="matmul", series="data"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Backward(Tracked, suite="matmul", series="backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Loop(Tracked, suite="matmul", series="loop"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Cpu(Tracked, suite="matmul", series="cpu"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Host(Tracked, suite="matmul", series="host"):
    def setup_cache(self) -> Cases:
        return self.measure()
