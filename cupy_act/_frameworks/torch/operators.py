"""The operators behind every op, and how a call is packed into them. Exported programs store these schemas.

`call` is a family's text, and `names` names the tensors, joined by commas.

cupy_act::call      gives every result as a new tensor
cupy_act::write<N>  fills the caller's buffers, whose names follow the inputs', and gives the other results. The
                    compiler works in place only if an operator returns no list, so there is one for each N, and those
                    of its N results that a call does not have are empty
cupy_act::update    `write1`, where the last buffer is a view of the last tensor in `outs`, at an offset from its start
cupy_act::dual      `call`, where torch.compile traces forward mode
cupy_act::snapshot  a copy that the compiler cannot drop

`call` takes buffers too, with "out:" before their names. It leaves them as they are, and gives filled copies.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..._core.family import family_of
from ..constants import constant, is_dynamo
from ..registry import Arrays, Runner
from .buffers import need_copies, refuse_overlaps

OUT = "out:"
_RESULT_COUNTS = (0, 1, 2, 4, 8)

LIBRARY = torch.library.Library("cupy_act", "DEF")


def _define(name: str, signature: str) -> Any:
    LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.cupy_act, name).default


CALL = _define("call", "(str call, str names, Tensor[] tensors) -> Tensor[]")
DUAL = _define("dual", "(str call, str names, Tensor[] tensors) -> Tensor[]")
SNAPSHOT = _define("snapshot", "(Tensor tensor) -> Tensor")
UPDATE = _define(
    "update",
    "(str call, str names, Tensor[] tensors, Tensor(a!)[] outs, SymInt[] size, SymInt[] stride, SymInt offset)"
    " -> Tensor",
)
WRITES = {
    count: _define(
        f"write{count}",
        f"(str call, str names, Tensor[] tensors, Tensor(a!)[] outs) -> ({', '.join(['Tensor'] * count)})",
    )
    for count in _RESULT_COUNTS
}


class Names(NamedTuple):
    inputs: tuple[str, ...]
    outs: tuple[str, ...]
    results: tuple[str, ...]  # all of them, in the family's order
    new: tuple[str, ...]  # those without a buffer


@functools.lru_cache(maxsize=1024)
def names_of(call: str, names: str) -> Names:
    """Parses an operator's `names`."""
    inputs = tuple(name for name in names.split(",") if not name.startswith(OUT))
    outs = tuple(name.removeprefix(OUT) for name in names.split(",")[len(inputs) :])
    results = family_of(call).result_names(inputs)
    return Names(inputs, outs, results, tuple(name for name in results if name not in outs))


def _packing(call: str, /, inputs: tuple[str, ...], outs: tuple[str, ...]) -> tuple[Any, ...]:
    """The operator's `names`, the N of `write<N>` if there is one, and the names of the new results."""
    names = ",".join([*inputs, *(OUT + name for name in outs)])
    new = names_of(call, names).new
    return names, min((count for count in _RESULT_COUNTS if count >= len(new)), default=None), *new


def invoke(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """Runs a call through the dispatcher. TorchDynamo traces this."""
    names, count, *new = constant(_packing, call, {"inputs": tuple(arrays), "outs": tuple(outs)})
    if not outs:
        return dict(zip(new, CALL(call, names, list(arrays.values())), strict=True))
    if count is None or need_copies(list(outs.values())):
        return invoke_and_copy(call, arrays, outs)
    values = WRITES[count](call, names, list(arrays.values()), list(outs.values()))
    if not is_dynamo():  # the kernel marks only the plain tensors inside a subclass or a wrapper of torch.func
        increment_version(tuple(outs.values()))
    return {**outs, **dict(zip(new, values if count > 1 else [values], strict=False))}


def invoke_dual(call: str, arrays: Arrays) -> Arrays:
    """`invoke` by the operator `dual`. TorchDynamo traces this."""
    names, _, *new = constant(_packing, call, {"inputs": tuple(arrays), "outs": ()})
    return dict(zip(new, DUAL(call, names, list(arrays.values())), strict=True))


def _result_names(call: str, /, names: str) -> tuple[str, ...]:
    return names_of(call, names).results


def invoke_and_copy(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """`invoke` by `call`, which writes nothing, and then a copy into each buffer. TorchDynamo traces this."""
    names = constant(_packing, call, {"inputs": tuple(arrays), "outs": tuple(outs)})[0]
    values = CALL(call, names, [*arrays.values(), *outs.values()])
    results = dict(zip(constant(_result_names, call, {"names": names}), values, strict=True))
    if not is_dynamo():
        refuse_overlaps(call, outs)
    for name, out in outs.items():
        out.copy_(results[name])  # it has the buffer's dtype, so nothing is converted
    return results | outs


def update_kernel(call: str, names: str, tensors: Sequence[Tensor], outs: Sequence[Tensor], *view: Any) -> Any:
    """Makes the last buffer from its base, and calls `write1`."""
    (*others, base), (size, stride, offset) = outs, view
    return WRITES[1](call, names, tensors, [*others, base.as_strided(size, stride, base.storage_offset() + offset)])


def as_kernel(operator: Any, run: Runner) -> Callable[..., Any]:
    """Wraps `run` so that it takes the operator's arguments and gives its results: the inverse of `invoke`."""
    count = next((count for count, write in WRITES.items() if write is operator), 0)

    def call_kernel(call: str, names: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs, outs, results, _ = names_of(call, names)
        if not outs:
            values = run(call, dict(zip(inputs, tensors)), {})  # noqa: B905 - the keyword would cost every compiled call
        else:
            buffers = {name: out.clone() for name, out in zip(outs, tensors[len(inputs) :], strict=True)}
            values = run(call, dict(zip(inputs, tensors, strict=False)), buffers)
        return [values[name] for name in results]

    def write_kernel(call: str, names: str, tensors: Sequence[Tensor], buffers: Sequence[Tensor]) -> Any:
        inputs, outs, _, new = names_of(call, names)
        values = run(call, dict(zip(inputs, tensors, strict=True)), dict(zip(outs, buffers, strict=True)))
        results = [values[name] for name in new] + [tensors[0].new_empty(0) for _ in range(count - len(new))]
        return None if count == 0 else results[0] if count == 1 else tuple(results)

    return call_kernel if operator in (CALL, DUAL) else write_kernel


def out_refusal(call: str, /, outs: tuple[str, ...]) -> str:
    """The message for buffers in a call that needs a derivative."""
    family = family_of(call)
    keyword = family.out_keyword(outs)
    return f"{family.name}: {keyword} cannot be used where a gradient is needed; drop it, or use torch.no_grad()"
