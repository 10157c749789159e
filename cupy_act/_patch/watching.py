"""Runs a `forward` with stand-ins for all that it can reach: its module, its arguments, its globals and its closure.

Whatever it reads becomes a guard, and whatever it does to a tensor becomes a step of the trace. It cannot change
anything. It may call only `math`, PyTorch's operations, and Python functions, which are then run in the same way.
"""

import builtins
import dis
import functools
import inspect
import math
import types
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, Parameter

from .nodes import is_linear, leaves, projects
from .pointwise import is_pointwise
from .source import Source, Unreadable, is_plain
from .trace import FACTS, Trace, Value

_PURE_BUILTINS = (
    *("abs", "all", "any", "bool", "dict", "enumerate", "float", "getattr", "hasattr", "int", "len", "list", "max"),
    *("min", "pow", "range", "reversed", "round", "slice", "str", "sum", "tuple", "zip", "Ellipsis"),
)
_REFUSED_OPCODES = {
    "STORE_GLOBAL": "it assigns to a global",
    "IMPORT_NAME": "it imports a module",
    "PUSH_EXC_INFO": "it has a with or try statement",
    **dict.fromkeys(("MATCH_SEQUENCE", "MATCH_MAPPING"), "it matches a pattern"),
}
_MISSING = object()


def _is_decidable(left: dis.Instruction, right: dis.Instruction) -> bool:
    """Whether `left is right` has its real answer on stand-ins. No object can intercept `is`, so few forms do."""
    is_setting = left.opname == "LOAD_ATTR" and left.argval not in FACTS
    return right.opname == "LOAD_CONST" and (right.argval is None or is_setting)


@functools.lru_cache(maxsize=1024)
def _survey(code: types.CodeType) -> tuple[str | None, bool]:
    """The reason why the code cannot be read, if any, and whether it may test something for None."""
    reason, asks_for_none = None, False
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        reason = reason or _REFUSED_OPCODES.get(instruction.opname)
        if instruction.opname == "IS_OP" and not _is_decidable(*instructions[index - 2 : index]):
            reason = reason or "it compares objects by identity"
        if instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars:
            reason = "it assigns to a variable outside itself"
        asks_for_none |= instruction.opname == "IS_OP" or instruction.opname.endswith("_NONE")
    for inner_reason, inner_asks in [_survey(each) for each in code.co_consts if isinstance(each, types.CodeType)]:
        reason, asks_for_none = reason or inner_reason, asks_for_none or inner_asks
    return reason, asks_for_none


@functools.cache
def _operations() -> set[int]:
    """The ids of PyTorch's functions."""
    spaces = (torch, F, torch.special)
    return {id(each) for space in spaces for each in vars(space).values() if inspect.isroutine(each)}


class Spy:
    """Stands for an object that is neither a tensor nor plain data, and tells the watcher of each use."""

    __slots__ = ("_spied",)
    _spied: tuple["Watcher", Any, str]

    def __init__(self, watcher: "Watcher", real: Any, path: str) -> None:
        object.__setattr__(self, "_spied", (watcher, real, path))

    def __getattribute__(self, name: str) -> Any:
        watcher, real, path = _spied(self)
        return watcher.attribute(real, path, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        watcher, real, path = _spied(self)
        return watcher.call(real, path, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        watcher, real, path = _spied(self)
        return watcher.item(real, path, key)

    def __len__(self) -> int:
        watcher, real, path = _spied(self)
        return watcher.source.require_equal(f"len({path})", len(real))

    def __bool__(self) -> bool:
        watcher, real, path = _spied(self)
        return watcher.source.require_equal(f"bool({path})", bool(real))

    def __iter__(self) -> Iterator[Any]:
        watcher, real, path = _spied(self)
        count, items = len(self), watcher.source.fetch(f"tuple({path})")
        return iter([watcher.watch(each, f"{items}[{index}]") for index, each in zip(range(count), real, strict=True)])

    def __setattr__(self, name: Any, value: Any = None) -> NoReturn:
        raise Unreadable(f"it assigns to {name}")

    def __eq__(self, other: object) -> NoReturn:
        raise Unreadable("it compares objects")

    def __repr__(self) -> NoReturn:
        raise Unreadable("it makes text of an object")

    __setitem__ = __delattr__ = __setattr__


def _spied(spy: Spy) -> tuple["Watcher", Any, str]:
    return object.__getattribute__(spy, "_spied")


def _real(thing: Any) -> Any:
    return tuple(map(_real, thing)) if type(thing) is tuple else _spied(thing)[1] if type(thing) is Spy else thing


class _Globals(dict[str, Any]):
    """A function's globals as stand-ins, with only those builtins that have no side effect."""

    def __init__(self, watcher: "Watcher", real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self._watcher, self._real = watcher, real

    def __missing__(self, name: str) -> Any:
        watcher = self._watcher
        if name in self._real:
            if isinstance(value := self._real[name], types.ModuleType):
                return watcher.watch(value, watcher.source.constant(value))
            return watcher.watch(value, f"{watcher.source.constant(self._real)}[{name!r}]")
        if name == "isinstance":
            return watcher.is_instance
        if name not in _PURE_BUILTINS:
            raise Unreadable("it raises an error" if name.endswith("Error") else f"it uses {name}")
        return getattr(builtins, name)


class Watcher:
    def __init__(self, source: Source, *, allows_copies: bool = False) -> None:
        self.source, self.trace = source, Trace(source, allows_copies=allows_copies)
        self._seen: dict[int, tuple[Any, str, Any]] = {}
        self._asks_for_none = self._may_get_none = False
        self._called = set[int]()  # ids of the children that are called as a whole, and so may change their own state
        self._registered = set[int]()  # ids of the parameters and buffers that were read

    def watch(self, real: Any, path: str) -> Any:
        """What the `forward` gets in the place of `real`."""
        source = self.source
        if is_plain(real):
            return source.require_equal(path, real)
        is_weight = isinstance(real, Parameter) or id(real) in self._registered
        if isinstance(real, Tensor) and not is_weight and self._called:
            raise Unreadable("it reads a tensor that a child may have just stored")
        path = source.fetch(path)
        if id(real) in self._seen:
            _, first_path, stand_in = self._seen[id(real)]
            if path != first_path:
                source.require(f"{path} is {first_path}")
            return stand_in
        if isinstance(real, Tensor):
            source.require(f"isinstance({path}, {source.constant(Tensor)})")
            source.require(f"{path}.dtype is {source.constant(real.dtype)} and {path}.shape == {tuple(real.shape)}")
            stand_in = self.trace.leaf("weight", path, tuple(real.shape), real.dtype)
        else:
            if inspect.isfunction(real) or inspect.isbuiltin(real) or isinstance(real, type | types.ModuleType):
                if path != source.constant(real):
                    source.require_same(path, real)
            elif path != "m":  # FSDP and parametrisations swap m's class; its methods get guards of their own
                source.require_same(f"type({path})", type(real))
            stand_in = Spy(self, real, path)
        self._seen[id(real)] = real, path, stand_in
        return stand_in

    def attribute(self, real: Any, path: str, name: str) -> Any:
        source = self.source
        if isinstance(real, types.ModuleType) and real.__name__.partition(".")[0] in ("torch", "math"):
            value = getattr(real, name)
            return value if is_plain(value) else self.watch(value, source.constant(value))
        member = inspect.getattr_static(type(real), name, None)
        is_method = inspect.isfunction(member) and name not in getattr(real, "__dict__", (name,))
        if is_method or (isinstance(member, property) and isinstance(real, Module)):
            source.require_same(f"type({path}).{name}", member)
            source.require(f"{name!r} not in {path}.__dict__")
            function: Any = member if is_method else member.fget
            method = functools.partial(self.run, function, self.watch(real, path))
            return method if is_method else method()
        # A reading fetches all values before its first step, so it would miss what the child's call stores.
        if id(real) in self._called and name not in (*real._parameters, *real._modules, "in_features", "out_features"):
            raise Unreadable(f"it reads {name} of a child that it has just called")
        if (value := getattr(real, name, _MISSING)) is _MISSING:
            source.require(f"not hasattr({path}, {name!r})")
            raise AttributeError(name)
        if isinstance(real, Module) and name in (*real._parameters, *real._buffers):
            self._registered.add(id(value))
        return self.watch(value, source.attribute(path, name))

    def item(self, real: Any, path: str, key: Any) -> Any:
        if not is_plain(key):
            raise Unreadable("it picks an item by something other than a number or a name")
        value, index = real[key], self.source.constant(key)
        if isinstance(real, dict) and value is not dict.get(real, key):  # ACT2FN makes a new module at each look-up
            self.source.require_same(f"dict.get({path}, {index})", dict.get(real, key))
            return self.watch(value, self.source.constant(value))
        return self.watch(value, f"{path}[{index}]")

    def is_instance(self, thing: Any, kinds: Any) -> bool:
        if type(thing) is not Value:
            return isinstance(_real(thing), _real(kinds))
        if thing._node.kind not in ("input", "weight") or _real(kinds) not in (Tensor, tuple, list, (tuple, list)):
            raise Unreadable("it branches on the type of a result")
        return _real(kinds) is Tensor

    def call(self, real: Any, path: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if isinstance(real, Module):
            return self._call_child(real, path, args, kwargs)
        if id(real) in _operations():
            return self.trace.call(real.__name__, real, *args, **kwargs)
        if inspect.isfunction(real):
            return self.run(real, *args, **kwargs)
        if real is torch.finfo or getattr(real, "__self__", None) is math:
            return real(*args, **kwargs)
        spy = self.watch(real, path)
        if inspect.ismethod(real) and not isinstance(real.__self__, type):
            return spy.__func__(spy.__self__, *args, **kwargs)
        if isinstance(real, functools.partial):
            return spy.func(*spy.args, *args, **{**{key: spy.keywords[key] for key in spy.keywords}, **kwargs})
        name = getattr(real, "__qualname__", type(real).__name__)
        raise Unreadable(f"it calls {name}, which cannot be followed")

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a copy of the function that has stand-ins for its globals, its closure and its defaults."""
        reason, asks_for_none = _survey(function.__code__)
        if reason:
            raise Unreadable(reason)
        self._asks_for_none |= asks_for_none
        self._refuse_none_test()

        def own(value: Any) -> Any:
            return value if is_plain(value) else self.watch(value, self.source.constant(value))

        cells = [
            types.CellType(self.watch(cell.cell_contents, f"{self.source.constant(cell)}.cell_contents"))
            for cell in function.__closure__ or ()
        ]
        defaults = tuple(map(own, function.__defaults__ or ()))
        names = _Globals(self, function.__globals__)
        copy = types.FunctionType(function.__code__.replace(), names, None, defaults, tuple(cells))
        copy.__kwdefaults__ = {name: own(value) for name, value in (function.__kwdefaults__ or {}).items()}
        return copy(*args, **kwargs)

    def _refuse_none_test(self) -> None:
        """A child's result is always traced as a tensor, so a test of it for None could take the wrong branch."""
        if self._asks_for_none and self._may_get_none:
            raise Unreadable("it may branch on whether a child returns None")

    def _call_child(self, child: Module, path: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """An activation's steps join the trace. Any other child stays one step, and is called as before."""
        is_projection = projects(child)
        if not is_projection and (result := self._inlined(child, path, args, kwargs)) is not None:
            return result
        value = self.trace.add("child", type(child).__name__, path, *args, **kwargs)
        value._node.child = child
        self._called.update(map(id, child.modules()))
        if is_linear(child) and (operands := value._node.operands) and operands[0].shape:
            value._node.shape = (None,) * len(operands[0].shape)
        self._may_get_none |= not (is_projection or type(child).__module__.startswith("torch.nn."))
        self._refuse_none_test()
        return value

    def _inlined(self, child: Module, path: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Value | None:
        """Traces the child's own steps if all are pointwise. Otherwise it undoes the attempt, and gives None."""
        if type(child).__call__ is not Module.__call__ or any(map(projects, child.modules())):
            return None
        if self.trace.has_hooks(child, path):
            return None
        if "forward" in vars(child):
            self.source.require(f"'forward' in {path}.__dict__")
            return None
        nodes, flags = self.trace.nodes, (self._asks_for_none, self._may_get_none)
        start, before = len(nodes), [(value, value._node) for value in leaves((args, dict(kwargs)), Value)]
        try:
            result = self.attribute(child, path, "forward")(*args, **kwargs)
        except Exception:
            result = None
        self._asks_for_none, self._may_get_none = flags
        steps = [node for node in nodes[start:] if node.kind != "fact"]
        if type(result) is Value and all(is_pointwise(node, self.trace.dtypes) for node in steps):
            return result
        # Facts about earlier tensors stay, since their shapes may now refer to them.
        nodes[start:] = [node for node in nodes[start:] if node.kind == "fact" and node.ancestors.isdisjoint(steps)]
        for value, node in before:
            value._node = node
        return None
