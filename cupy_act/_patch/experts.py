"""Fuses a module with Hugging Face's experts interface: its whole `forward` becomes `moe`.

The activation is read from `_apply_gate`. The loop over the experts depends on data, so no trace can follow it. Instead
a copy of the module with tiny weights is run beside `moe`, on inputs of many magnitudes, and the two must agree.
"""

import copy
import dis
import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from .._frameworks.constants import is_dynamo
from .._frameworks.torch import internals
from .._frameworks.torch.routes import PLAIN_TYPES
from .._nn import decoding
from .._nn.activation import Activation
from .._nn.arguments import FLOATS
from .._nn.functions import routed_experts
from .._nn.products import waits_for_gpu
from .._ops.op import Op
from .calls import Call
from .matching import described
from .nodes import Node
from .pointwise import is_pointwise
from .probing import agree, of_many_magnitudes, random, run_isolated
from .regions import packing_of, parameter_fits, region_ending_at, users_of, with_packing, without_unused_facts
from .source import UNFUSED, Source, Unreadable, is_plain
from .trace import Value
from .watching import Watcher

_INTERFACE = ("has_gate", "has_bias", "is_transposed", "config")
# Values of `config._experts_implementation`. The stock ones compute the same, and generation switches among them.
_STOCK = ("grouped_mm", "batched_mm", "auto")
_OWN_LOOP = ("eager", None)
_DISPATCHERS = "transformers.integrations."  # defines the `forward` that picks the implementation
_PROBE_WIDTH = 8  # `grouped_mm` needs rows of a multiple of 16 bytes


def has_interface(module: Module) -> bool:
    return all(name in vars(module) for name in _INTERFACE)


class _BorrowingActivation(Activation):
    """An `Activation` with the patched module's tensors. It is made at each call, so it skips `Module.__init__`."""

    def __init__(self, op: Op, tensors: dict[str, Tensor]) -> None:
        vars(self).update(op=op, tensors=tensors)

    def _tensors(self) -> dict[str, Tensor]:
        return vars(self)["tensors"]


class _Experts:
    """Calls `moe` on a module's weights, or gives UNFUSED for a call that `moe` would not compute alike."""

    def __init__(self, op: Op, names: list[str], is_transposed: bool, half: int | None) -> None:
        self._op, self.names, self._is_transposed, self._half = op, names, is_transposed, half

    def __call__(self, module: Any, parameters: dict[str, Tensor], x: Tensor, ids: Tensor, probs: Tensor) -> Any:
        weights = {}
        for name in self.names:
            weight = getattr(module, name)
            if type(weight) not in PLAIN_TYPES or weight.dtype not in FLOATS:
                return UNFUSED
            weights[name] = weight.mT if self._is_transposed and weight.ndim == 3 else weight
        down = weights["down_proj"]
        experts, _, width = down.shape
        if experts != module.num_experts or (self._half is not None and self._half != width):
            return UNFUSED
        if type(x) is not Tensor or probs is None:
            return UNFUSED
        if parameters and (is_dynamo() or not all(parameter_fits(each, x, width) for each in parameters.values())):
            return UNFUSED
        rows = x if x.dtype is down.dtype else x.to(down.dtype)
        is_training = torch.is_grad_enabled()
        # Where `grouped_mm` waits for the GPU, Hugging Face's way of decoding is quicker, and fits in a CUDA graph.
        waits = not is_training and waits_for_gpu(rows) and x.shape[0] <= decoding.MOST_TOKENS
        if waits and module.config._experts_implementation in ("batched_mm", "auto"):
            return UNFUSED
        recompute = is_training and not is_dynamo() and not internals.may_hook_saved_tensors()
        activation = _BorrowingActivation(self._op, parameters) if parameters else self._op
        y = routed_experts("moe", rows, ids, probs, activation, recompute, weights)
        return y if y.dtype is x.dtype else y.to(x.dtype)


def _is_half_of(size: Node, whole: Node) -> bool:
    return size.name == "floordiv" and size.args == ((whole.shape or ())[-1], 2)


def _read_gate(watcher: Watcher, spy: Any) -> tuple[Op, dict[str, Node], int | None]:
    """The activation's op, its parameters, and the column at which the code splits gate from up, if that is fixed."""
    trace, is_gated = watcher.trace, spy.has_gate
    projected = Value(trace, Node("input", "input", "", shape=(None, None)))
    result = spy._apply_gate(projected) if is_gated else spy.act_fn(projected)
    if type(result) is not Value or not is_pointwise(result._node, trace.dtypes):
        raise Unreadable("its gate is not pointwise, or has a hook")
    nodes = without_unused_facts(trace.nodes, [result._node])
    region = region_ending_at(result._node, trace, nodes, users_of(nodes, [result._node]))
    packing = packing_of(region)
    region = with_packing(region, packing)
    half = packing.half if packing else None
    if isinstance(half, Node) and _is_half_of(half, region.inputs[0]):
        half = None
    is_whole = all(node in region.steps or node.kind == "fact" for node in nodes) and not isinstance(half, Node)
    if not is_whole or [each.kind for each in region.inputs] != ["input"] or is_gated != bool(packing):
        raise Unreadable("its gate is not a pointwise formula of the first projection's halves")
    return region.op, region.parameters, half if isinstance(half, int) else None


def _tiny_copy(module: Module, width: int, generator: torch.Generator) -> Any:
    """A copy for the probe, with small random vectors and without matrices, which the caller adds."""
    tiny: Any = object.__new__(parametrize.type_before_parametrizations(module))
    Module.__init__(tiny)
    blank = set(vars(tiny)) - {"training"}
    for name, value in vars(module).items():
        if name not in (*blank, "forward"):
            is_own_method = inspect.ismethod(value) and value.__self__ is module
            vars(tiny)[name] = value.__func__.__get__(tiny) if is_own_method else value
    for name, child in module.named_children():
        tiny.add_module(name, child if name == "parametrizations" else _tiny_copy(child, width, generator))
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if tensor.dim() < 2:
            vars(tiny)[name] = 0.5 + random(generator, *(tensor.shape if tensor.numel() == 1 else [width])).abs()
    return tiny


def _names_in(code: types.CodeType) -> set[str]:
    """The attributes and globals that the code mentions. Raises if it assigns to one, which `moe` would not do."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            raise Unreadable(f"it assigns to {instruction.argval}")
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)))


def _guard_own_code(module: Any, spy: Any, known: set[str]) -> None:
    """Guards each plain setting that the module's methods mention, since the probe tries only the present values.

    Any other attribute, such as a dropout layer or a list, could act in a way that the probe misses, so it raises.
    """
    classes = [each for each in type(module).__mro__ if each not in Module.__mro__]
    names, pending = {"forward"}, ["forward"]
    for name in pending:  # grows by the names that each method mentions; `_apply_gate` is traced instead
        for method in [vars(each).get(name) for each in classes if name != "_apply_gate"]:
            if inspect.isfunction(method):
                pending += (new := _names_in(inspect.unwrap(method).__code__) - names)
                names |= new
    for name in sorted(names - known - {"forward"}):  # a patched module's `forward` attribute is our own object
        if "config" in names and is_plain(vars(module.config).get(name, module)):
            getattr(spy.config, name)  # reading through the spy adds a guard
        if name != "config" and hasattr(module, name) and not inspect.isroutine(value := getattr(module, name)):
            if not is_plain(value):
                raise Unreadable(f"its forward also uses {name}")
            getattr(spy, name)


def _gradients(run: Any, x: Tensor, ids: Tensor, probs: Tensor, weights: list[Tensor]) -> list[Tensor]:
    leaves = [each.requires_grad_() for each in (x, probs, *weights)]
    with torch.enable_grad():
        found = torch.autograd.grad(run(x, ids, probs), leaves, x.detach().cos(), materialize_grads=True)
    return [each.flatten() for each in found]


def _probe(
    module: Any, experts: _Experts, parameters_of: Any, width: int, has_own_code: bool, generator: torch.Generator
) -> None:
    """Raises unless `experts` agrees with the module's own `forward` on a tiny copy."""
    tiny, count, hidden = _tiny_copy(module, width, generator), module.num_experts, _PROBE_WIDTH
    for name in experts.names:
        sizes = [hidden, width] if name.startswith("down") else [width * (1 + module.has_gate), hidden]
        sizes = sizes[:1] if name.endswith("_bias") else sizes[::-1] if module.is_transposed else sizes
        vars(tiny)[name] = random(generator, count, *sizes)
    if module.config._experts_implementation in _STOCK:  # `grouped_mm` would loop over all the experts
        tiny.config = copy.copy(module.config)
        tiny.config._experts_implementation_internal = "batched_mm"
    x = of_many_magnitudes(hidden, generator)
    ids = torch.stack([torch.arange(len(x)) % 2, torch.full((len(x),), count - 1)], 1).clamp(max=count - 1)
    probs = random(generator, *ids.shape).sigmoid()
    ours = functools.partial(experts, tiny, parameters_of(tiny, (), {}))
    theirs, state = functools.partial(type(tiny).forward, tiny), torch.get_rng_state()
    if not agree(ours(x, ids, probs), theirs(x, ids, probs)):
        raise Unreadable("its forward computes something other than its gate between two projections")
    if has_own_code:
        if not torch.equal(state, torch.get_rng_state()):  # a slight dropout may have hit nothing
            raise Unreadable("its forward draws random numbers")
        tensors = (random(generator, *x.shape), ids, probs, [vars(tiny)[name] for name in experts.names])
        if not all(map(agree, _gradients(ours, *tensors), _gradients(theirs, *tensors))):
            raise Unreadable("its forward changes a gradient")


def _by_position(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """All the arguments by position. Empty unless the keywords are exactly the names that `args` leaves open."""
    rest = names[len(args) :]
    return (*args, *[kwargs[name] for name in rest]) if set(rest) == set(kwargs) else ()


def read(source: Source, module: Any, call: Call) -> tuple[list[str], str]:
    watcher, forward = Watcher(source), type(module).forward
    spy = watcher.watch(module, "m")
    implementation = module.config._experts_implementation
    if implementation in _STOCK:
        source.require(f"m.config._experts_implementation in {_STOCK}")
    elif source.require_equal("m.config._experts_implementation", implementation) not in _OWN_LOOP:
        raise Unreadable(f"it runs the kernels of {implementation!r}")
    if getattr(spy, "has_post_expert_norm", False):
        raise Unreadable("it has a norm after each expert")

    names = ["gate_up_proj" if spy.has_gate else "up_proj", "down_proj"]
    names += [f"{name}_bias" for name in names] if spy.has_bias else []
    if any(getattr(module, name).dtype not in FLOATS for name in names):
        raise Unreadable("its weights are quantised")
    has_own_code = implementation not in _STOCK or not forward.__globals__["__name__"].startswith(_DISPATCHERS)
    if has_own_code:
        _guard_own_code(module, spy, {*names, "act_fn", "num_experts"})
    op, parameters, half = _read_gate(watcher, spy)
    experts = _Experts(op, names, spy.is_transposed, half)
    values = source.literal(parameters)
    parameters_of = source.function([f"return {values}"], is_guarded=False)
    run_isolated(functools.partial(_probe, module, experts, parameters_of, half or _PROBE_WIDTH, has_own_code))

    arguments = tuple(inspect.signature(forward).parameters)[1:]
    steps = [
        f"if kwargs: args = {source.constant(_by_position)}({source.constant(arguments)}, args, kwargs)",
        f"return {source.constant(experts)}(m, {values}, *args) if len(args) == 3 else UNFUSED",
    ]
    return steps, f"moe with {described(op)}"
