"""Fuses a module that calls its causal convolution through a global function, as Hugging Face's models do.

Its `forward` is copied with our op in that function's place, so its own code still keeps the cache. A trace shows that
the function is a linear map and then an activation. A run on random values shows that the map is our convolution.
"""

import dis
import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._frameworks.torch.routes import PLAIN_TYPES
from .._nn.arguments import FLOATS
from .._ops.conv import causal_conv1d
from .._ops.op import Op
from .calls import Call
from .nodes import Node
from .pointwise import is_pointwise
from .probing import agree, random, run_isolated
from .rebinding import function_in, with_globals
from .regions import region_ending_at, users_of, without_unused_facts
from .shapes import is_autocast
from .source import STALE, Source, Unreadable, is_plain
from .trace import Value
from .watching import Watcher

_MOST_TAPS = 8
_LINEAR_STEPS = ("conv1d", "cat", "pad", "getitem", "unsqueeze", "copy_", "contiguous")
# The parameters after x by which a convolution function is recognised.
_WITHOUT_STATE, _WITH_STATE = ("weight", "bias", "activation"), ("conv_state", "weight", "bias", "activation")
# The plain function ignores or refuses these, but a kernel that wraps it may honour them. Such calls are not fused.
_SPECIAL_KEYWORDS = frozenset(
    {"seq_idx", "cu_seqlens", "initial_states", "return_final_states", "cache_seqlens", "conv_state_indices"}
)


def depthwise_children(module: Module) -> list[torch.nn.Conv1d]:
    convolutions = [child for child in module.children() if isinstance(child, torch.nn.Conv1d)]
    return [each for each in convolutions if each.groups == each.in_channels == each.out_channels > 1]


def _has_special_keyword(keywords: dict[str, Any]) -> bool:
    return not _SPECIAL_KEYWORDS.isdisjoint(keywords) and any(
        keywords.get(name) is not None for name in _SPECIAL_KEYWORDS
    )


def _uses(function: Any, variable: str) -> bool:
    """Whether the function's code mentions the variable. From Python 3.13 on, one instruction may name two."""
    operands = [each.argval for each in dis.get_instructions(function)]
    return any(variable in (each if isinstance(each, tuple) else (each,)) for each in operands)


def _fused(op: Op | None, x: Tensor, state: Tensor | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    history = None if state is None else state.mT
    return causal_conv1d(x.mT, weight, bias, activation=op, history=history, history_out=history, order="K").mT


class _Convolution:
    """Stands in for a model's convolution function, and passes on each call that our op would not compute alike.

    `original` is what the model calls, and `plain` the Python function beneath its wrappers.
    """

    def __init__(self, original: Any, plain: Any, names: tuple[str, ...]) -> None:
        self._original, self._plain, self._names = original, plain, names
        self._has_state = "conv_state" in names
        slots = inspect.signature(plain).parameters.values()
        defaults = {slot.name: slot.default for slot in slots if slot.default is not slot.empty}
        self._defaults = {name: value for name, value in defaults.items() if name in names}
        self._other_defaults = {name: value for name, value in defaults.items() if name not in names}
        self._ignores_keywords = any(slot.kind is slot.VAR_KEYWORD and not _uses(plain, slot.name) for slot in slots)
        self._readings: dict[tuple[Any, ...], Any] = {}
        self._casts_back = True  # whether it casts conv1d's result; if not, autocast picks the result's dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = {**self._defaults, **dict(zip(self._names, args, strict=False)), **kwargs}
        x, weight, bias = given.get(self._names[0]), given.get("weight"), given.get("bias")
        state, activation = given.get("conv_state"), given.get("activation")
        is_supported = len(args) <= len(self._names) and is_plain(activation) and self._takes_keywords(kwargs)
        if is_supported and self._takes_tensors(x, state, weight, bias):
            op = self._read_if_stale((activation, weight.shape[1], bias is None))  # type: ignore[union-attr]
            if op is not STALE and (self._casts_back or not is_autocast(x)):  # type: ignore[arg-type]
                return _fused(op, x, state, weight, bias)  # type: ignore[arg-type]
        return self._original(*args, **kwargs)

    def _takes_keywords(self, kwargs: dict[str, Any]) -> bool:
        for name, value in kwargs.items():
            if name in self._other_defaults:
                if not is_plain(value) or value != self._other_defaults[name]:
                    return False
            elif name not in self._names and not self._ignores_keywords:
                return False
        return not _has_special_keyword(kwargs)

    def _takes_tensors(self, x: Any, state: Any, weight: Any, bias: Any) -> bool:
        if type(x) is not Tensor or type(weight) not in PLAIN_TYPES or (x.ndim, weight.ndim) != (3, 2):
            return False
        if x.dtype not in FLOATS or weight.shape[1] > _MOST_TAPS or not (bias is None or type(bias) in PLAIN_TYPES):
            return False
        if not self._has_state:
            return state is None
        if type(state) is not Tensor or state.dtype is not x.dtype or state.shape[-1] < max(1, weight.shape[1] - 1):
            return False
        tensors = (x, state, weight, bias)  # autograd would have to follow the copy into the state
        return not (torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors))

    def _read_if_stale(self, key: tuple[Any, ...]) -> Any:
        """The activation's op, or None if there is no activation, or STALE if such a call cannot be fused."""
        if key not in self._readings or (op := self._readings[key](None, (), {})) is STALE:
            source = Source()
            try:
                found: Any = self.read(source, *key)
            except Exception:
                found = STALE
            # In a list, so that a remembered STALE differs from a guard that fails.
            self._readings[key] = source.function([f"return [{source.constant(found)}]"])
            return found
        return op[0]

    def read(self, source: Source, activation: Any, taps: int, lacks_bias: bool) -> Op | None:
        """The activation's op, or None if there is no activation. Raises if the function computes anything else."""
        op = self._trace_activation(source, activation, taps, lacks_bias)

        def probe(generator: torch.Generator) -> None:
            weight, bias = random(generator, 4, taps), None if lacks_bias else random(generator, 4)
            for length, kept in ((1, taps), (2, max(1, taps - 1)), (2 * taps + 1, taps + 2)):
                x, state = random(generator, 2, 4, length), random(generator, 2, 4, kept)
                own_state = state.clone() if self._has_state else None
                ours = _fused(op, x, own_state, weight, bias)
                theirs = self._plain(x, *([state] if self._has_state else []), weight, bias, activation)
                if not agree(ours.mT, theirs.mT) or not (own_state is None or torch.equal(own_state, state)):
                    raise Unreadable(f"{self._plain.__name__} is not the causal convolution")

        run_isolated(probe)
        return op

    def _trace_activation(self, source: Source, activation: Any, taps: int, lacks_bias: bool) -> Op | None:
        watcher = Watcher(source, allows_copies=True)
        trace = watcher.trace
        shapes = [(None,) * 3] * (1 + self._has_state) + [(None, taps)] + [(None,)] * (not lacks_bias)
        tensors = [Value(trace, Node("input", "input", "", shape=shape, dtype=torch.float32)) for shape in shapes]
        result = watcher.run(self._plain, *tensors, *[None] * lacks_bias, activation)._node
        nodes = without_unused_facts(trace.nodes, [result])
        steps = [node for node in nodes if node.kind != "fact" and node.name not in _LINEAR_STEPS]
        self._casts_back &= any(s.name == "to" and "conv1d" in {each.name for each in s.ancestors} for s in steps)
        if all(step.name == "to" and is_pointwise(step, trace.dtypes) for step in steps):
            return None
        if is_pointwise(result, trace.dtypes):
            region = region_ending_at(result, trace, nodes, users_of(nodes, [result]))
            are_casts = all(s in region.steps or (s.name == "to" and is_pointwise(s, trace.dtypes)) for s in steps)
            if are_casts and not region.parameters and not region.op.is_gated:
                return region.op
        raise Unreadable(f"{self._plain.__name__} is more than a convolution and an activation")


@functools.lru_cache(maxsize=256)
def _convolution(original: Any, plain: Any) -> _Convolution | None:
    """A stand-in, or None if the function does not look like a convolution. All its callers share the readings."""
    names = tuple(inspect.signature(plain).parameters)
    for rest in (_WITHOUT_STATE, _WITH_STATE):
        if names[1 : len(rest) + 1] == rest and "conv1d" in plain.__code__.co_names:
            stand_in = _Convolution(original, plain, names[: len(rest) + 1])
            stand_in.read(Source(), None, 4, False)  # if a typical call is unreadable, `patch` should report it
            return stand_in
    return None


def _ours_or_original(original: Any, ours: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The original also runs once the `kernels` package has put its kernel in, by setting the wrapper's `forward`."""
    return (original if _has_special_keyword(kwargs) or "forward" in vars(original) else ours)(*args, **kwargs)


def read(source: Source, module: Module, call: Call) -> tuple[list[str], str]:
    forward, visited = type(module).forward, set[Any]()
    if all(each.dilation != (1,) or each.kernel_size[0] > _MOST_TAPS for each in depthwise_children(module)):
        raise Unreadable(f"its convolution has a dilation, or more than {_MOST_TAPS} taps")

    def substitute(names: dict[str, Any], name: str) -> Any:
        """Our replacement for a global that is a convolution or a helper that calls one, and None for any other."""
        original = names[name]
        if (function := function_in(original)) is None or function in visited:
            return None
        plain = inspect.unwrap(function)
        if not inspect.isfunction(plain):
            return None
        ours: Any = _convolution(original, plain)
        if ours is None and plain.__globals__ is names:
            visited.add(function)
            ours = with_globals(function, substitute)
            visited.remove(function)
            ours = ours and functools.partial(_ours_or_original, original, ours)
        if ours is not None:
            source.require_same(f"{source.constant(names)}[{name!r}]", original)
        return ours

    if (copy := with_globals(forward, substitute)) is None:
        raise Unreadable("its forward does not call its convolution through a function that can be read")
    return [f"return {source.constant(copy)}(m, *args, **kwargs)"], "causal_conv1d"
