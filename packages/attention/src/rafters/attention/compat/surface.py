"""Which names each module of each NATTEN release has here. docs/migration.md lists the rest."""

import importlib
from collections.abc import Callable
from types import ModuleType

from rafters.attention.compat import (
    dense,
    natten_0_14,
    natten_0_17,
    natten_0_21,
    switches,
    tuning,
    utils,
)
from rafters.attention.compat.naming import RANKS, Names
from rafters.attention.unfused import ops as unfused

Modules = dict[str, Names | Callable[[], Names]]
"""By their names under `natten`, which itself is "". A function is called on that one's import."""


def _pick(module: ModuleType, patterns: str) -> Names:
    names = dict.fromkeys(pattern.format(rank) for pattern in patterns.split() for rank in RANKS)
    return {name: getattr(module, name) for name in names}


_LAYERS = "NeighborhoodAttention{}D"
_LOG = _pick(utils, "get_logger")
_TUPLES = _pick(utils, "create_dim_from_int create_causal_arg_from_bool")
_DEVICE = _pick(utils, "get_device_cc")
_TENSORS = _pick(utils, "check_additional_keys check_additional_values make_attn_tensor_from_input")
_ARGUMENTS = _pick(
    utils, "check_input_size_arg check_kernel_size_arg check_dilation_arg check_causal_arg"
)
_STEPS = _pick(unfused, "na{}d_qk na{}d_av") | natten_0_17.OLD_STEPS


def _flops(more: str = "") -> Names:
    flops = importlib.import_module("rafters.attention.compat.flops")
    names = _pick(flops, f"add_natten_handle get_flops qk_rpb_flop av_flop {more}")
    for rank in RANKS:
        names |= {f"qk_{rank}d_rpb_flop": flops.qk_rpb_flop, f"av_{rank}d_flop": flops.av_flop}
    return names


def _of_0_14() -> Modules:
    """It has no `context`, by which NAT's own models tell it from 0.17."""
    layers = _pick(natten_0_14, _LAYERS)
    abilities = "cuda half bfloat gemm tf32_gemm fp32_gemm fp64_gemm"
    names = [f"has_{ability}" for ability in abilities.split()]
    names += [f"{verb}able_{x}" for verb in ("en", "dis") for x in ("tf32", "gemm_na", "tiled_na")]
    own = {name: switches.NAMES[name] for name in names}
    none_type = {"NoneType": type(None)}
    return {
        "": layers | own,
        **{f"natten{rank}d": _pick(natten_0_14, _LAYERS.format(rank)) for rank in RANKS},
        "functional": natten_0_14.FUNCTIONS | own | _DEVICE,
        "flops": _flops,
        "utils": _TENSORS | none_type,
        "utils.tensor": _TENSORS,
        "utils.typing": none_type,
    }


def _of_0_17() -> Modules:
    layers, fused = _pick(natten_0_17, _LAYERS), _pick(natten_0_17, "na{}d")
    checks = _ARGUMENTS | _pick(utils, "check_all_args check_tiling_config get_num_na_weights")
    checks["check_backward_tiling_config"] = utils.check_tiling_config
    configs = ("FnaTileShapeType", "FnaForwardConfigType", "FnaBackwardConfigType")
    return {
        "": layers | switches.NAMES,
        **{f"{stem}{rank}d": layers for stem in ("na", "natten") for rank in RANKS},
        "functional": natten_0_17.FUNCTIONS | _STEPS,
        "experimental": {**fused, "custom_mapping": {}},  # our operators bring their own formulas
        "flex": natten_0_17.FLEX,
        "context": switches.NAMES,
        "autotuner": _pick(tuning, "autotune_fna"),
        "flops": lambda: _flops("fna_flop_count na_qk_flop_count na_av_flop_count has_fvcore"),
        "types": utils.TYPES | _TUPLES | dict.fromkeys(configs, tuple),
        "utils": checks | _TENSORS | _DEVICE,
        "utils.checks": checks,
        "utils.tensor": _TENSORS,
        "utils.misc": _DEVICE,
        "utils.log": _LOG,
    }


def _of_0_21() -> Modules:
    layers, merge = _pick(natten_0_21, _LAYERS), _pick(natten_0_21, "merge_attentions")
    calls = _pick(natten_0_21, "na{}d") | _pick(dense, "attention") | merge
    checks = _ARGUMENTS | _pick(utils, "check_stride_arg check_args_against_input")
    return {
        "": {**layers, **calls, **switches.NAMES, **tuning.CONFIG_GETTERS, "HAS_LIBNATTEN": True},
        "functional": calls | _pick(natten_0_21, "neighborhood_attention_generic") | _STEPS,
        "modules": layers | _pick(natten_0_21, "NeighborhoodAttentionGeneric"),
        "attn_merge": merge,
        "context": switches.NAMES,
        "backends": tuning.CONFIG_GETTERS,
        "backends.configs": tuning.CONFIG_GETTERS,
        "types": utils.TYPES | _pick(tuning, "KernelSchedule"),
        "version": {},
        "utils": {},
        "utils.checks": checks | {"check_all_args": utils.check_all_args_with_stride},
        "utils.device": _pick(utils, "is_cuda is_rocm is_cpu")
        | {"get_device_cc": utils.get_cc_of_device},
        "utils.tensor": _TENSORS,
        "utils.tuples": _TUPLES,
        "utils.varlen": _pick(dense, "generate_varlen_parameters"),
        "utils.log": _LOG,
    }


MODULES = {"0.14": _of_0_14(), "0.17": _of_0_17(), "0.21": _of_0_21()}
