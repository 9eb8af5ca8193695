"""The CUDA driver's API, through ctypes: importing `cuda.bindings` would take a first call 50 ms.

An argument that is not a C `int` must be a ctypes object, or bytes for a pointer to them.
"""

import functools
from ctypes import CDLL, byref, c_char_p, c_void_p
from typing import Any

_COOPERATIVE_LAUNCH_TOO_LARGE, _INVALID_CLUSTER_SIZE = 720, 912


class TooFewSmsError(RuntimeError):
    """Blocks that must be resident together are more than the current context holds."""


@functools.cache
def driver() -> Any:
    return CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        driver().cuGetErrorName(status, byref(name := c_char_p()))
        lacks_sms = status in (_COOPERATIVE_LAUNCH_TOO_LARGE, _INVALID_CLUSTER_SIZE)
        kind = TooFewSmsError if lacks_sms else RuntimeError
        raise kind(f"the CUDA driver reported {(name.value or b'an error').decode()}")


def result_of(function: Any, *arguments: Any) -> c_void_p:
    """For a function that returns a handle or a number through its first parameter."""
    check(function(byref(result := c_void_p()), *arguments))
    return result


def ensure_context(device: int) -> None:
    """Only a thread that has none gets one: the caller's may be a green context."""
    if not result_of(driver().cuCtxGetCurrent):
        check(driver().cuCtxSetCurrent(_primary_context(device)))


def retry(function: Any, device: int, *arguments: Any) -> None:
    """For a call that has failed, which may have been for want of a context."""
    ensure_context(device)
    check(function(*arguments))


@functools.cache
def _primary_context(device: int) -> c_void_p:
    return result_of(driver().cuDevicePrimaryCtxRetain, device)
