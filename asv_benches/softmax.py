"""The softmax suite."""

from .tracking import Cases, Tracked


class Widths(Tracked, suite="softmax", series="widths"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Models(Tracked, suite="softmax", series="models"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Backward(Tracked, suite="softmax", series="backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class VariantsBackward(Tracked, suite="softmax", series="variants_backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Variants(Tracked, suite="softmax", series="variants"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Layouts(Tracked, suite="softmax", series="layouts"):
    def setup_cache(self) -> Cases:
        return self.measure()


class LayoutsBackward(Tracked, suite="softmax", series="layouts_backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Ladder(Tracked, suite="softmax", series="ladder"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Cpu(Tracked, suite="softmax", series="cpu"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Host(Tracked, suite="softmax", series="host"):
    def setup_cache(self) -> Cases:
        return self.measure()
