"""Every use of PyTorch's private interfaces. The public twins cost microseconds or do not exist."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

_F = TypeVar("_F")

_C: Any = torch._C
_has_function_mode = _C._is_torch_function_mode_enabled

is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled


def current_device_getter() -> Callable[[], int]:
    getter: Callable[[], int] = _C._cuda_getDevice
    return getter


def current_stream_getter() -> Callable[[int], int]:
    """From a device's index to its current raw stream."""
    getter: Callable[[int], int] = _C._cuda_getCurrentRawStream
    return getter


def cuda_allocator() -> Callable[..., torch.Tensor]:
    """From shape, strides and dtype to an empty tensor on the current GPU, as Inductor does it."""
    allocate: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cuda
    return allocate


def tensor_guard(x: torch.Tensor, *, exact: bool) -> Callable[[Any], bool]:
    """One C call that tells whether another tensor has this class, rank, dtype, device,
    `requires_grad` and dispatch keys. The keys include the thread's: dispatch modes, tracing,
    `torch.func` transforms, inference mode, and whether autocast is on. If `exact`, it also
    compares the shape and the strides."""
    sizes, strides = ([[n if exact else None for n in own]] for own in (x.shape, x.stride()))
    guard = _C._dynamo.guards.TensorGuards(
        x, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    check: Callable[[Any], bool] = guard.check
    return check


def escapes_guards() -> object:
    """Truthy if a function mode or forward-mode differentiation is active on this thread."""
    return _has_function_mode() or forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return bool(_C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_intercepted() -> bool:
    """Whether a transform, a mode or a tracer on this thread must see operator calls."""
    has_mode = _C._len_torch_dispatch_stack() or _has_function_mode()
    return bool(has_mode or _C._is_tracing() or is_transformed())


def is_graph_retained() -> bool:
    """In a backward: whether another may use the same saved tensors."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


@contextmanager
def jit_trace_paused() -> Iterator[None]:
    """`torch.jit.trace` records nothing inside, and sizes are ints again."""
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)


def add_to_jit_trace(
    name: str, tensors: Sequence[Any], options: Sequence[Any], results: Sequence[torch.Tensor]
) -> None:
    """Records a call of an operator. The tracer itself cannot record a `bool[]`, and would make a
    constant of an option that was computed from sizes, which it passes around as a 0-d tensor."""
    graph = _C._get_tracing_state().graph()

    def value_of(x: Any) -> Any:
        return _C._get_value_trace(x) if isinstance(x, torch.Tensor) else graph.insertConstant(x)

    def option_of(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return graph.insert(
                "aten::Float" if x.is_floating_point() else "aten::Int", [value_of(x)]
            )
        if not isinstance(x, tuple):
            return value_of(x)
        items = [option_of(item) for item in x]
        node = graph.insertNode(graph.create("prim::ListConstruct", items, 1))
        return node.output().setType(_C.ListType(items[0].type()))

    inputs = [*map(value_of, tensors), *map(option_of, options)]
    node = graph.insertNode(graph.create(name, inputs, len(results)))
    for value, result in zip(node.outputs(), results, strict=True):
        value.inferTypeFrom(result)
        _C._set_value_trace(result, value)


def float32_matmul_precision_getter(library: str) -> Callable[[], str]:
    """What the global switches let "cuda" or "mkldnn" use: "none", "ieee", "tf32" or "bf16"."""
    return partial(_C._get_fp32_precision_getter, library, "matmul")


def constant_when_traced(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without its import of the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def plain_function(name: str, forward: Any, backward: Any) -> Callable[..., Any]:
    """The `apply` of a new `autograd.Function`, less the Python that PyTorch puts around both
    directions to handle `torch.func` transforms and `vjp`."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    if isinstance(backward, FunctionType):  # others would not bind as a method
        function._backward_cls.apply = backward
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply
