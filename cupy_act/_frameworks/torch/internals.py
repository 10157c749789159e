"""The one door to PyTorch's private names. Each is probed, and the library works without it, if more slowly.

Where a missing name leaves a question open, `is_watched` and the functions with "may" in their names say True. The
other `is_` and `has_` functions say False.
"""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

PROBED: list[str] = []  # the tests hide each in turn
MISSING: list[str] = []


def _find(path: str, trial: Callable[[Any], object] = lambda _: None) -> Any:
    """What `path` names, or None if it has moved, or no longer takes the arguments that `trial` gives it."""
    PROBED.append(path)
    try:
        trial(found := pkgutil.resolve_name(path))
    except (ImportError, AttributeError, TypeError):
        MISSING.append(path)
        return None
    return found


def _without_arguments(function: Any) -> object:
    return function()


def _as_context(*arguments: Any) -> Callable[[Any], None]:
    def trial(manager: Any) -> None:
        with manager(*arguments):
            pass

    return trial


# Whether a call may bypass the dispatcher. Without these, every call goes through it.

_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _without_arguments)
_has_function_mode = _find("torch._C:_is_torch_function_mode_enabled", _without_arguments)
_in_torch_func = _find("torch._C:_are_functorch_transforms_active", _without_arguments)
_is_jit_tracing = _find("torch._C:_is_tracing", _without_arguments)
_PRE_DISPATCH = _find("torch._C:DispatchKey.PreDispatch")
_includes_key = _find("torch._C:_dispatch_tls_is_dispatch_key_included", lambda includes: includes(_PRE_DISPATCH))
_has_forward_level = _find("torch.autograd.forward_ad:_current_level") is not None
_can_tell = all(
    (_dispatch_modes, _has_function_mode, _in_torch_func, _is_jit_tracing, _includes_key, _has_forward_level)
)


def is_watched() -> bool:
    """Whether something may be recording or transforming operators, and would miss a direct launch."""
    return (
        not _can_tell
        or _dispatch_modes() > 0
        or _in_torch_func()
        or forward_ad._current_level >= 0
        or _is_jit_tracing()
        or (_has_function_mode() and _includes_key(_PRE_DISPATCH))
    )


is_watched._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def may_have_tangents() -> bool:
    """Whether forward mode is on. True if that cannot be told."""
    return not _has_forward_level or forward_ad._current_level >= 0


def is_in_forward_mode() -> bool:
    """Whether forward mode is on. False if that cannot be told."""
    return _has_forward_level and forward_ad._current_level >= 0


def is_in_torch_func() -> bool:
    """Whether a transform of torch.func is running. False if that cannot be told."""
    return _in_torch_func is not None and _in_torch_func()


_is_python_operator = _find("torch._ops:OpOverload") is not None


def intercept(operator: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps the function by which one of our own operators enters the dispatcher, if it has one."""
    if _is_python_operator and callable(vars(operator).get("_op")):
        operator._op = wrap(operator._op)


# An operator's own autograd kernel. Without these, `torch.library.register_autograd` writes one.

_below_autograd = _find("torch._C:_AutoDispatchBelowAutograd", _as_context())
_set_forward_mode = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled", _as_context(True))
_one_level_functions = _find("torch._functorch.utils:enable_single_level_autograd_function", _as_context())
_function_base = _find("torch._C:_FunctionBase", lambda base: base.apply)
HAS_AUTOGRAD_KERNELS = all(
    (_below_autograd, _set_forward_mode, _one_level_functions, _function_base, _in_torch_func, _has_forward_level)
)


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which doubles the cost and refuses to be an autograd kernel."""
    return super(torch.autograd.Function, function).apply if _function_base else function.apply  # type: ignore[misc,unused-ignore]


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    """A context in which operators skip their autograd kernels."""
    return _below_autograd()


@contextlib.contextmanager
def in_autograd_kernel() -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """Lets an operator's autograd kernel apply an autograd function, at the current level of torch.func alone.

    Gives the context in which that function's forward calls the operator again.
    """
    is_nested, had_grad = _in_torch_func(), torch.is_grad_enabled()

    @contextlib.contextmanager
    def redispatching() -> Iterator[None]:
        # A function's forward turns derivatives off, but torch.func's outer transforms still need theirs.
        with torch.set_grad_enabled(is_nested and had_grad), _set_forward_mode(is_nested), _below_autograd():
            yield

    with _one_level_functions():
        yield redispatching


# Functionalization, which rewrites a graph's writes as new tensors. Without these, a traced `out=` is filled by a copy.

FUNCTIONAL_MODE = _find("torch._subclasses.functional_tensor:FunctionalTensorMode")
_is_base = _find("torch._subclasses.functional_tensor:FunctionalTensor.is_base_tensor")
_has_base = _find("torch:Tensor._base") is not None
_transforms = _find("torch._C:_functorch.get_interpreter_stack", _without_arguments)
_FUNCTIONALIZE = _find("torch._C:_functorch.TransformType.Functionalize")
SEES_FUNCTIONALIZATION = all((FUNCTIONAL_MODE, _is_base, _has_base, _transforms, _FUNCTIONALIZE is not None))


def is_in_functionalize() -> bool:
    """Whether `torch.func.functionalize` is running. False if that cannot be told."""
    return SEES_FUNCTIONALIZATION and any(level.key() == _FUNCTIONALIZE for level in _transforms() or ())


def base_in_graph(tensor: Tensor) -> Tensor | None:
    """Under FUNCTIONAL_MODE: the graph's input or intermediate that `tensor` is, or views. None if it is not known."""
    if not hasattr(tensor, "is_base_tensor") or _is_base(tensor):  # a subclass comes back with its inner tensors
        return tensor
    return tensor._base if tensor._base is not None and _is_base(tensor._base) else None


_has_examples = _find("torch.fx.experimental.sym_node:SymNode.hint") is not None


def example_of(size: torch.SymInt) -> int | None:
    """A symbolic size's value in the call that is being traced, with no guard on it. None if it depends on data."""
    return size.node.hint if _has_examples else None


# Without these, saved tensors are never overwritten, which costs memory.

_keeps_graph = _find("torch._C:_autograd._get_current_graph_task_keep_graph")
_clear_saved = _find("torch._C:_FunctionBase.maybe_clear_saved_tensors")
_storage_users = _find("torch._C:_storage_Use_Count")
_has_handles = _find("torch:UntypedStorage._cdata") is not None


def release_saved_tensors(ctx: Any) -> None:
    """In a backward: drops the graph's hold on the saved tensors, unless it will be run again."""
    if _keeps_graph and _clear_saved and not _keeps_graph():
        _clear_saved(ctx)


def _storage_references(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


def has_memory_to_itself(tensor: Tensor) -> bool:
    """Whether nothing else holds its memory. False if that cannot be told."""
    if not (_storage_users and _has_handles):
        return False
    if _storage_references(tensor) > _storage_references(torch.empty(0, device="cpu")):  # Python code holds the storage
        return False
    # The two users are the tensor and this object. Memory that is borrowed from NumPy or DLPack cannot be resized.
    storage = tensor.untyped_storage()
    return _storage_users(storage._cdata) == 2 and storage.resizable()


# Without it, a layer's backward also computes the gradients that `autograd.grad` did not ask for.

_will_run = _find("torch._C:_will_engine_execute_node")


def asked_for(ctx: Any, needed: Sequence[bool]) -> list[bool]:
    """In a backward: for each input, whether it needs a gradient and this run of autograd will use it."""

    def is_used(node: Any) -> bool:
        try:
            return not _will_run or _will_run(node)
        except RuntimeError:  # which it raises for a leaf whose gradient `autograd.grad` wants
            return True

    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [is_needed and is_used(next(nodes)) for is_needed in needed]


# Without it, `MLP` does not recompute.

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_has_hook_tables = _find("torch.nn:Module", lambda module: [getattr(module(), name) for name in _HOOKS]) is not None


def may_have_hooks(module: torch.nn.Module) -> bool:
    """Whether the module has hooks of its own. True if that cannot be told. TorchDynamo traces this."""
    return not _has_hook_tables or any([len(getattr(module, name)) for name in _HOOKS])


def has_hooks(module: torch.nn.Module) -> bool:
    """`may_have_hooks`, but False if that cannot be told: for a caller that would raise."""
    return _has_hook_tables and may_have_hooks(module)


# Without these, `patch` reads no formula that is in a child module, and a patched layer does not recompute.

_global_hooks = _find("torch.nn.modules.module:_has_any_global_hook", _without_arguments)
_saving_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", lambda top: top(True))


def call_may_run_hooks(module: torch.nn.Module) -> bool:
    """`may_have_hooks`, counting the global hooks too. It is spelled out: a patched module asks at every call."""
    if not _has_hook_tables or _global_hooks is None or _global_hooks():
        return True
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def may_hook_saved_tensors() -> bool:
    """Whether checkpointing or offloading takes what autograd saves. True if that cannot be told."""
    return _saving_hooks is None or _saving_hooks(True) is not None


# Without it, `moe` copies a result that has more than one axis of tokens.

_untracked_view = _find("torch:ops.aten._unsafe_view.default")


def reshaped(fresh: Tensor, shape: Sequence[int]) -> Tensor:
    """`view` for a tensor that nothing else holds. As with `matmul`'s result, autograd does not see it as a view."""
    return fresh.view(shape).clone() if _untracked_view is None else _untracked_view(fresh, shape)


class OldVmap(NamedTuple):
    """The older vmap, which `is_grads_batched` and `jacobian(vectorize=True)` still use. Without it, they raise."""

    is_batched: Callable[[Tensor], bool]
    remove_axis: Callable[[Tensor, int, int, int], Tensor]
    add_axis: Callable[[Tensor, int, int], Tensor]


OLD_VMAP = OldVmap(
    _find("torch._C:_functorch.is_legacy_batchedtensor"),
    _find("torch:_remove_batch_dim"),
    _find("torch:_add_batch_dim"),
)

# Without it, containers are registered as plain dataclasses.
PYTREE = _find("torch.utils._pytree", lambda module: (module.register_pytree_node, module.GetAttrKey))

# What Inductor's generated code calls: the public ones take longer than a launch. CPU builds lack them.

_raw_stream = _find("torch._C:_cuda_getCurrentRawStream")
_current_device = _find("torch._C:_cuda_getDevice")
_empty_on_current_device = _find("torch._C:_dynamo.guards._empty_strided_cuda")


def _public_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def _gives(expected: object, trial: Callable[[], object]) -> bool:
    """Whether `trial` works and gives this. It probes a name that `_find` cannot try, since that would start CUDA."""
    try:
        return trial() == expected
    except (TypeError, RuntimeError):
        return False


def stream_reader(device: int) -> Callable[[int], int]:
    """From a GPU's number to the handle of torch's current stream on it."""
    return _raw_stream if _gives(_public_stream(device), lambda: _raw_stream(device)) else _public_stream


@functools.cache
def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """The quickest function that allocates on this device, from a shape, strides and a dtype."""

    def public(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def quick_if_current(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        # Only torch knows its current device: it may not have told the driver yet.
        return (_empty_on_current_device if _current_device() == device.index else public)(shape, strides, dtype)

    if device.type != "cuda" or not _gives(torch.cuda.current_device(), lambda: _current_device()):
        return public
    with torch.cuda.device(device):
        if not _gives((2,), lambda: _empty_on_current_device((0,), (2,), torch.uint8).stride()):
            return public
    return _empty_on_current_device if torch.cuda.device_count() == 1 else quick_if_current
