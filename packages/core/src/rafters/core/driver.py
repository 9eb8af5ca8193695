"""What every call of the CUDA driver needs."""

import functools
from typing import Any


def checked(status: Any, value: Any = None) -> Any:
    if status:
        raise RuntimeError(f"the CUDA driver reported {status.name}")
    return value


def enter_context(device: int) -> None:
    from cuda.bindings import driver

    checked(*driver.cuCtxSetCurrent(_primary_context(device)))


@functools.cache
def _primary_context(device: int) -> Any:
    from cuda.bindings import driver

    return checked(*driver.cuDevicePrimaryCtxRetain(device))
