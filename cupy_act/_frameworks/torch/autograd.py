"""The one autograd function, for every family and both routes."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.autograd.function import _SingleLevelFunction

from ..._core.dtypes import name_of
from ..._core.family import family_of
from .. import dispatch
from ..registry import Arrays, Runner


class Route:
    """All that autograd needs to know of a call with these inputs, worked out once."""

    def __init__(self, call: str, names: tuple[str, ...], for_training: bool) -> None:
        family = family_of(call)
        if for_training and not family.is_gradient:
            family.backward((), "float32")  # raises now if there is no gradient
            family = family.for_training()
        self.family, self.call, self.names = family, family.text, names
        self.results = family.result_names(names)
        self.stand_ins = [(names.index(n), f"saved_{n}") for n in names if f"saved_{n}" in self.results]
        # Stand-ins stay in the graph, or a second derivative through them would silently be zero.
        in_graph = {"y", *(name for _, name in self.stand_ins)}
        self.constant_results = [] if family.is_gradient else [name for name in self.results if name not in in_graph]
        self._backward_calls: dict[Any, str] = {}

    def backward_call(self, needed: tuple[bool, ...], x_dtype: torch.dtype) -> str:
        call = self._backward_calls.get((needed, x_dtype))
        if call is None:
            wrt = tuple(name for name, is_needed in zip(self.names, needed, strict=True) if is_needed)
            call = self._backward_calls[needed, x_dtype] = self.family.backward(wrt, name_of(x_dtype)).text
        return call


route_of = functools.lru_cache(maxsize=1024)(Route)


class CupyAct(_SingleLevelFunction):
    """The base class of `torch.autograd.Function`, without its Python `apply`: that halves the cost of a call,
    and is the only kind that can serve as an operator's autograd kernel under torch.func."""

    @staticmethod
    def forward(ctx: Any, route: Route, run: Runner, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = run(route.call, dict(zip(route.names, tensors, strict=True)), {})
        ctx.route, ctx.x_dtype = route, tensors[0].dtype
        if not route.family.is_gradient:
            saved = list(tensors)
            for position, name in route.stand_ins:
                saved[position] = results[name]
                if getattr(tensors[position], "activation_offloading", False):  # Megatron's offloading hook reads it
                    results[name].activation_offloading = True
            ctx.save_for_backward(*saved)
        if route.constant_results or route.stand_ins:
            ctx.mark_non_differentiable(*(results[name] for name in route.constant_results))
            ctx.set_materialize_grads(False)
        return tuple([results[name] for name in route.results])

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        route: Route = ctx.route
        call = route.backward_call(ctx.needs_input_grad[2:], ctx.x_dtype)
        arrays = dict(zip(route.names, ctx.saved_tensors, strict=True))
        arrays["dy"] = incoming[route.results.index("y")]
        if arrays["dy"] is None:
            return (None,) * len(ctx.needs_input_grad)
        gradients = dispatch.run(call, arrays, {})
        return None, None, *[gradients.get("d" + name) for name in route.names]

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> NoReturn:
        raise TypeError(f"{ctx.route.family.name}: forward-mode derivatives are not supported")


def differentiate(route: Route, run: Runner, tensors: Sequence[torch.Tensor]) -> Arrays:
    results = CupyAct.apply(route, run, *tensors)  # type: ignore[attr-defined,unused-ignore]
    return dict(zip(route.results, results, strict=True))
