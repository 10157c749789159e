"""The Python function that stands in for a `forward`: guards on all that was read, and then the fused steps.

For Llama's MLP it is, in short:

    def fused(m, args, kwargs):
        v0 = args[0]; v1 = m.act_fn; ...
        if not (type(v1) is SiLU and ...): return STALE
        return down_proj(swiglu(gate_proj(v0), up_proj(v0)))
"""

import functools
import itertools
import keyword
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .nodes import Node

STALE = object()  # a guard has failed, so the reading says nothing about this call
UNFUSED = object()  # the guards hold, and the call is for the module's own forward

_SINGLETONS = (type(None), bool, type(...))
_ATOMS = (*_SINGLETONS, int, float, str, torch.dtype, torch.device, np.float64)


class Unreadable(Exception):
    """Its text is the reason in the report."""


def reason_for(error: Exception) -> str:
    if isinstance(error, Unreadable):
        return str(error)
    return f"reading it raised {type(error).__name__}: {' '.join(str(error).split())[:100]}"


class Reading(NamedTuple):
    run: Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]
    text: str  # the op, or the reason why there is none
    is_fused: bool


def is_plain(value: Any) -> bool:
    """Whether it is immutable data, which a guard can compare."""
    return type(value) in _ATOMS or (type(value) in (tuple, torch.Size) and all(map(is_plain, value)))


@functools.lru_cache(maxsize=256)
def _factory(text: str) -> Callable[..., Any]:
    """Layers that read alike share their code, and so the graph that `torch.compile` makes of it."""
    namespace: dict[str, Any] = {}
    exec(compile(text, "<cupy_act.patch>", "exec"), globals(), namespace)
    return namespace["bind"]


class Source:
    """A reading's source text while it is being written: each method adds a variable, a constant or a guard.

    A *path* is an expression that finds a value again at each call, starting from `m` (the module), `args` or `kwargs`.
    """

    def __init__(self) -> None:
        self._constants: dict[int, tuple[str, Any]] = {}
        self._variables: dict[str, str] = {}
        self._guards: dict[str, None] = {}
        self._numbers = itertools.count()

    def new_variable(self) -> str:
        return f"v{next(self._numbers)}"

    def constant(self, value: Any) -> str:
        """An expression for this very object: a literal, or a name that is bound to it."""
        if type(value) in (*_SINGLETONS, int, str):
            return "..." if value is ... else repr(value)
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def literal(self, tree: Any) -> str:
        """An expression for nested arguments, in which a node stands for its variable."""
        if isinstance(tree, Node):
            return tree.variable
        if type(tree) in (tuple, list):
            items = "".join(f"{self.literal(each)}, " for each in tree)
            return f"({items})" if type(tree) is tuple else f"[{items}]"
        if type(tree) is dict:
            return "{" + ", ".join(f"{self.literal(key)}: {self.literal(each)}" for key, each in tree.items()) + "}"
        if type(tree) is slice:
            return f"slice{self.literal((tree.start, tree.stop, tree.step))}"
        return self.constant(tree)

    def fetch(self, path: str) -> str:
        """A variable with the path's value."""
        if path.isidentifier():
            return path
        if path not in self._variables:
            self._variables[path] = self.new_variable()
            self._guards[f"{self._variables[path]} = {path}"] = None
        return self._variables[path]

    def attribute(self, path: str, name: str) -> str:
        owner = self.fetch(path)
        is_simple = name.isidentifier() and not keyword.iskeyword(name)
        return f"{owner}.{name}" if is_simple else f"getattr({owner}, {name!r})"

    def require(self, condition: str) -> None:
        self._guards[f"if not ({condition}): return STALE"] = None

    def decline_if(self, condition: str) -> None:
        self._guards[f"if {condition}: return UNFUSED"] = None

    def require_same(self, path: str, value: Any) -> None:
        self.require(f"{path} is {self.constant(value)}")

    def require_equal(self, path: str, value: Any) -> Any:
        """Guards that the path still has this value, which must be plain, and gives the value back."""
        if type(value) in _SINGLETONS:
            self.require_same(path, value)
        else:
            name = self.fetch(path)
            self.require(f"type({name}) is {self.constant(type(value))} and {name} == {self.constant(value)}")
        return value

    def function(self, steps: Sequence[str], *, is_guarded: bool = True) -> Callable[..., Any]:
        """Compiles the guards followed by `steps`. Without `is_guarded`, it only fetches their variables first."""
        guards = [line for line in self._guards if is_guarded or not line.startswith("if ")]
        names, values = [name for name, _ in self._constants.values()], [v for _, v in self._constants.values()]
        lines = [
            f"def bind({', '.join(names)}):",
            " def fused(m, args, kwargs):",
            "  try:",
            *(f"   {line}" for line in guards or ["pass"]),
            "  except (AttributeError, LookupError, TypeError):",
            "   return STALE",
            *(f"  {line}" for line in steps),
            " return fused",
        ]
        return _factory("\n".join(lines))(*values)
