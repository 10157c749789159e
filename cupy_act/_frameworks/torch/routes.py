"""The route chooser. A call takes the cheapest of four routes that is right for it:

direct     plain tensors                                  launched at once
recorded   plain tensors, of which one needs a gradient   the same, inside an autograd function
elsewhere  plain tensors on a device without our kernels  either of those, by PyTorch's own operations
traced     subclasses, modes, torch.func, no memory       through the registered operators

Under torch.compile a call is always traced. When the compiled graph runs, its operator asks here for the direct route.
"""

import torch

from ..._core.family import family_of
from ..constants import is_dynamo
from ..foreign import run_mixed
from ..registry import Arrays, Runner, framework_of
from . import traced
from .adapter import ADAPTER, OWN_DEVICES, NoMemory, has_memory
from .autograd import differentiate, needs_gradient
from .internals import is_watched
from .operators import out_refusal
from .whole import on_another_device

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_is_grad_enabled = torch.is_grad_enabled

direct = ADAPTER.execute


def _recorded(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """The direct route inside an autograd function."""
    if outs:
        raise ValueError(out_refusal(call, tuple(outs)))
    x = arrays["x"]
    for name in family_of(call).counts:
        if name in arrays and not x.is_cpu and ADAPTER.has_host_values(arrays[name]) and has_memory(x):
            return run_mixed(ADAPTER, run, call, arrays, outs)  # uploads the counts first, so that autograd saves those
    return differentiate(call, arrays, direct, run)


def _are_elsewhere(tensors: list[torch.Tensor]) -> bool:
    is_plain = all(type(tensor) in PLAIN_TYPES for tensor in tensors) and not is_watched()
    return is_plain and tensors[0].device.type not in (*OWN_DEVICES, "meta")


def _elsewhere(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """The portable code, on a device without our kernels.

    It does not go through an operator: inside one, a device that builds a graph, such as a TPU, can make no views.
    """
    if needs_gradient(call, arrays, outs):
        return differentiate(call, arrays, on_another_device, run)
    return on_another_device(call, arrays, outs)


def _indirect(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """For a call that cannot launch as it is. If all its arrays are tensors, it is traced or runs elsewhere.

    Otherwise this turns the other arrays into tensors, and lets `run` choose again.
    """
    if is_dynamo():  # Dynamo gets here only after a graph break, and must not trace the rest function by function
        from ..dynamo import outside_the_graph

        return outside_the_graph(run, call, arrays, outs)
    tensors = [value for value in (*arrays.values(), *outs.values()) if isinstance(value, torch.Tensor)]
    if len(tensors) == len(arrays) + len(outs):
        return (_elsewhere if _are_elsewhere(tensors) else traced.run)(call, arrays, outs)
    if all(map(has_memory, tensors)):
        are_saved = _is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return run_mixed(ADAPTER, run, call, arrays, outs, are_saved=are_saved)
    # A tracer may be on a machine without x's device, so lists and NumPy arrays go there by torch's own operations.
    on_host = {name: value for name, value in arrays.items() if framework_of(value) == "numpy"}
    if on_host:
        return run(call, arrays | {n: traced.as_tensor(call, n, v, arrays["x"]) for n, v in on_host.items()}, outs)
    if outs:
        return traced.run(call, arrays, outs)
    return run_mixed(ADAPTER, run, call, arrays, outs, are_saved=_is_grad_enabled())


def run(call: str, arrays: Arrays, outs: Arrays, recorded: Runner = _recorded, indirect: Runner = _indirect) -> Arrays:
    """Launches at once if nothing is tracing and every array is a plain tensor: just the memory at its address.

    If one needs a gradient the route is `recorded`, and in every other case `indirect`. The operators replace those
    two, to hand such a call back to the dispatcher.
    """
    if is_watched():
        return indirect(call, arrays, outs)
    route: Runner = direct
    for value in (*arrays.values(), *outs.values()) if outs else arrays.values():
        if type(value) not in PLAIN_TYPES or value.is_neg():
            return indirect(call, arrays, outs)
        if value.requires_grad and _is_grad_enabled():
            route = recorded
    try:
        return route(call, arrays, outs)
    except NoMemory:  # raised before anything is done, and cheaper than asking every tensor first
        pass
    return indirect(call, arrays, outs)
