"""The neighborhood attention suite."""

from .tracking import Cases, Tracked


class Sweep(Tracked, suite="attention", series="sweep"):
    def setup_cache(self) -> Cases:
        return self.measure()


class SweepBackward(Tracked, suite="attention", series="sweep_backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Images(Tracked, suite="attention", series="images"):
    def setup_cache(self) -> Cases:
        return self.measure()


class ImagesBackward(Tracked, suite="attention", series="images_backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Large(Tracked, suite="attention", series="large"):
    def setup_cache(self) -> Cases:
        return self.measure()


class LargeBackward(Tracked, suite="attention", series="large_backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Bias(Tracked, suite="attention", series="bias"):
    def setup_cache(self) -> Cases:
        return self.measure()


class BiasBackward(Tracked, suite="attention", series="bias_backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Unfused(Tracked, suite="attention", series="unfused"):
    def setup_cache(self) -> Cases:
        return self.measure()


class UnfusedBackward(Tracked, suite="attention", series="unfused_backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Layers(Tracked, suite="attention", series="layers"):
    def setup_cache(self) -> Cases:
        return self.measure()


class LayersBackward(Tracked, suite="attention", series="layers_backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Options(Tracked, suite="attention", series="options"):
    def setup_cache(self) -> Cases:
        return self.measure()


class OptionsBackward(Tracked, suite="attention", series="options_backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Wrapped(Tracked, suite="attention", series="wrapped"):
    def setup_cache(self) -> Cases:
        return self.measure()


class WrappedBackward(Tracked, suite="attention", series="wrapped_backward"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Cpu(Tracked, suite="attention", series="cpu"):
    def setup_cache(self) -> Cases:
        return self.measure()


class CpuDilation(Tracked, suite="attention", series="cpu_dilation"):
    def setup_cache(self) -> Cases:
        return self.measure()


class Host(Tracked, suite="attention", series="host"):
    def setup_cache(self) -> Cases:
        return self.measure()
