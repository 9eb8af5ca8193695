"""What `natten.context` offers. A switch remembers its setting, and none changes what runs."""

import enum
from collections.abc import Callable
from typing import Any

import torch

from rafters.attention.compat.naming import published


class MemoryUsagePreference(enum.Enum):
    Default = 0
    Strict = 1
    Unrestricted = 2


_ON_AT_FIRST = ("fused", "kv", "gemm", "tiled")
_AUTOTUNER = ("forward", "backward", "thorough_forward", "thorough_backward")
_settings: dict[str, Any] = dict.fromkeys(_ON_AT_FIRST, True)


def _getter(*keys: str) -> Callable[[], bool]:
    return lambda: any(map(_settings.get, keys))


def _setter(key: str) -> Callable[..., None]:
    return lambda mode=True: _settings.update({key: bool(mode)})


def _fixed(mode: bool, *keys: str) -> Callable[[], bool]:
    return lambda: _settings.update(dict.fromkeys(keys, mode)) or mode


def _always(device_index: object = None) -> bool:
    """Every dtype and the fused call work on every device."""
    return True


def _use_fused_na(
    mode: bool = True,
    kv_parallel: bool = True,
    use_flex_attention: bool = False,
    force_flex_attention: bool = False,
) -> None:
    _settings.update(fused=bool(mode), kv=bool(mode and kv_parallel))


def _use_autotuner(
    forward_pass: bool | None = None,
    backward_pass: bool | None = None,
    thorough_mode_forward: bool | None = None,
    thorough_mode_backward: bool | None = None,
    warmup_steps_forward: int | None = None,
    warmup_steps_backward: int | None = None,
    steps_forward: int | None = None,
    steps_backward: int | None = None,
) -> None:
    modes = (forward_pass, backward_pass, thorough_mode_forward, thorough_mode_backward)
    _settings.update((k, m) for k, m in zip(_AUTOTUNER, modes, strict=True) if m is not None)


def _allow_flex_compile(mode: bool = True, backprop: bool = False) -> None:
    _settings.update(flex=bool(mode), flex_backprop=bool(mode and backprop))


def _set_preference(pref: str = "default") -> None:
    known = {choice.name.lower(): choice for choice in MemoryUsagePreference}
    if pref not in known:
        raise ValueError(f"pref={pref!r} is unknown; use one of {', '.join(known)}")
    _settings["memory"] = known[pref]


def _preference() -> MemoryUsagePreference:
    return MemoryUsagePreference(_settings.get("memory", MemoryUsagePreference.Default))


def _prefers(choice: MemoryUsagePreference) -> Callable[[], bool]:
    return lambda: _preference() is choice


_ABILITIES = ("fused_na", "fna", "half", "bfloat", "gemm", "tf32_gemm", "fp32_gemm", "fp64_gemm")

NAMES: dict[str, Any] = {
    "has_cuda": torch.cuda.is_available,
    **{f"has_{ability}": _always for ability in _ABILITIES},
    "use_fused_na": _use_fused_na,
    "use_fna": _use_fused_na,
    "use_flex_attention": _use_fused_na,
    "force_flex_attention": _use_fused_na,
    "should_use_flex_attention": _getter(),
    "should_force_flex_attention": _getter(),
    "is_fused_na_enabled": _getter("fused"),
    "is_fna_enabled": _getter("fused"),
    "use_deterministic_algorithms": _setter("deterministic"),
    "are_deterministic_algorithms_enabled": _getter("deterministic"),
    "use_kv_parallelism_in_fused_na": _setter("kv"),
    "is_kv_parallelism_in_fused_na_enabled": _getter("kv"),
    "use_tf32_in_gemm_na": _setter("tf32"),
    "is_tf32_in_gemm_na_enabled": _getter("tf32"),
    "enable_tf32": _fixed(True, "tf32"),
    "disable_tf32": _fixed(False, "tf32"),
    **{f"use_{key}_na": _setter(key) for key in ("gemm", "tiled")},
    **{f"is_{key}_na_enabled": _getter(key) for key in ("gemm", "tiled")},
    **{f"enable_{key}_na": _fixed(True, key) for key in ("gemm", "tiled")},
    **{f"disable_{key}_na": _fixed(False, key) for key in ("gemm", "tiled")},
    "use_autotuner": _use_autotuner,
    "disable_autotuner": _fixed(False, *_AUTOTUNER),
    "is_autotuner_enabled": _getter("forward", "backward"),
    **{f"is_autotuner_enabled_for_{way}": _getter(way) for way in _AUTOTUNER[:2]},
    **{f"is_autotuner_thorough_for_{way}": _getter(f"thorough_{way}") for way in _AUTOTUNER[:2]},
    "allow_flex_compile": _allow_flex_compile,
    "allow_flex_compile_backprop": _setter("flex_backprop"),
    "disable_flex_compile": _fixed(False, "flex", "flex_backprop"),
    "disable_flex_compile_backprop": _fixed(False, "flex_backprop"),
    "is_flex_compile_allowed": _getter("flex"),
    "is_flex_compile_backprop_allowed": _getter("flex_backprop"),
    "MemoryUsagePreference": MemoryUsagePreference,
    "set_memory_usage_preference": _set_preference,
    "get_memory_usage_preference": _preference,
    **{f"is_memory_usage_{c.name.lower()}": _prefers(c) for c in MemoryUsagePreference},
}
published(__name__, NAMES)
