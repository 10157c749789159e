"""The record of what a `forward` does to its tensors. Nothing is computed, so the weights need no memory."""

import dis
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from .._frameworks.torch import internals
from .._nn.arguments import FLOATS
from . import shapes
from .nodes import Kind, Node, is_projection, leaves, map_leaves
from .pointwise import FORMULAS
from .source import Source, Unreadable, is_plain

_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_READS_VALUES = ("item", "tolist", "numpy", "backward")
FACTS = ("device", "is_cuda", "is_cpu", "requires_grad", "numel", "stride", "is_contiguous", "is_floating_point")


def _argument(leaf: Any) -> Any:
    if isinstance(leaf, Value):
        return leaf._node
    if not (isinstance(leaf, Node) or is_plain(leaf)):
        raise Unreadable("it passes on an object that is neither a tensor nor a number")
    return leaf


class Trace:
    def __init__(self, source: Source, *, allows_copies: bool = False) -> None:
        self.source, self.nodes, self._allows_copies = source, list[Node](), allows_copies
        self._written = set[Node]()
        # Fusing may drop a cast to these, or to the dtype of an input or a weight. Any other is a rounding on purpose.
        self.dtypes = {torch.float32, torch.float64}

    def leaf(self, kind: Kind, path: str, shape: tuple[Any, ...] | None, dtype: torch.dtype | None) -> "Value":
        self.dtypes |= {dtype} if dtype and dtype in FLOATS else set()
        return Value(self, Node(kind, kind, self.source.fetch(path), shape=shape, dtype=dtype))

    def add(self, kind: Kind, name: str, target: Any, /, *args: Any, **kwargs: Any) -> "Value":
        node = Node(kind, name, self.source.new_variable(), target, *map_leaves((args, kwargs), _argument))
        if kind == "operation":
            node.shape = shapes.inferred_shape(node)
            node.dtype = shapes.known_dtype(node)
        self.nodes.append(node)
        return Value(self, node)

    def call(self, name: str, target: Any, /, *args: Any, **kwargs: Any) -> "Value":
        """Records a call of a PyTorch function, a Python operator or a tensor's method."""
        operands = leaves((args, kwargs), Value)
        if not operands or name in _READS_VALUES or "out" in kwargs:
            raise Unreadable(f"it calls {name}, which cannot be followed")
        if inspect.isfunction(target) and "inplace" in inspect.signature(target).parameters:
            kwargs = inspect.signature(target).bind(*args, **kwargs).arguments
            args = (kwargs.pop("input"),)
            if kwargs.pop("inplace", False):
                return self.in_place(name, target, *args, **kwargs)
        if name.endswith("_") and not (name == "copy_" and self._allows_copies):
            name = name[:-1]  # `elu_` and a few more are functions only
            return self.in_place(name, name if hasattr(torch.Tensor, name) else getattr(F, name, name), *args, **kwargs)
        if name == "to" and len(args) == 1 and list(kwargs) == ["dtype"]:
            args, kwargs = (*args, kwargs["dtype"]), {}
        is_arithmetic = getattr(target, "__module__", None) == "_operator"
        is_fact = name in FACTS or (is_arithmetic and all(each._node.kind == "fact" for each in operands))
        return self.add("fact" if is_fact else "operation", name, target, *args, **kwargs)

    def in_place(self, name: str, target: Any, value: "Value", /, *args: Any, **kwargs: Any) -> "Value":
        """Records an in-place step as one that makes a new tensor. Raises if anything else could see the change."""
        users = [node for node in self.nodes if value._node in node.operands and node.kind != "fact"]
        if name not in FORMULAS or not all(map(self._has_own_memory, [value._node, *users])):
            raise Unreadable("it changes a tensor in place that may be shared")
        if any(node.child is not None and self.has_hooks(node.child, node.target) for node in (value._node, *users)):
            raise Unreadable("it changes a tensor in place that a hook may have kept")
        value._node = self.call("to", "to", self.call(name, target, value, *args, **kwargs), value.dtype)._node
        self._written.add(value._node)
        return value

    def has_hooks(self, child: torch.nn.Module, path: str) -> bool:
        question = f"{self.source.constant(internals.call_may_run_hooks)}({path})"
        return self.source.require_equal(question, internals.call_may_run_hooks(child))

    def _has_own_memory(self, node: Node) -> bool:
        return node in self._written or is_projection(node) or (node.kind == "operation" and node.name in FORMULAS)


def _operator(name: str, function: Any, *, is_reflected: bool = False) -> Callable[..., "Value"]:
    def record(self: "Value", *others: Any) -> "Value":
        return self._trace.call(name, function, *((*others, self) if is_reflected else (self, *others)))

    return record


def _augmented(name: str, function: Any) -> Callable[..., "Value"]:
    def record(self: "Value", other: Any) -> "Value":
        return (self._trace.call if self._node.kind == "fact" else self._trace.in_place)(name, function, self, other)

    return record


class Value:
    """Stands for a tensor, or for a fact about one, while a `forward` is read."""

    __slots__ = ("_node", "_trace")

    def __init__(self, trace: Trace, node: Node) -> None:
        self._trace, self._node = trace, node

    @property
    def dtype(self) -> Any:
        return self._node.dtype or self._trace.add("fact", "dtype", getattr, self, "dtype")

    @property
    def shape(self) -> Any:
        node, trace = self._node, self._trace
        if node.shape is None:
            return trace.add("fact", "shape", getattr, self, "shape")
        # Each unknown size becomes a fact, once, so that two reads of it are known to be equal.
        node.shape = tuple(
            trace.add("fact", "size", "size", self, axis - len(node.shape))._node if size is None else size
            for axis, size in enumerate(node.shape)
        )
        return tuple(Value(trace, size) if isinstance(size, Node) else size for size in node.shape)

    @property
    def ndim(self) -> Any:
        return self._trace.add("fact", "dim", "dim", self) if self._node.shape is None else len(self._node.shape)

    def dim(self) -> Any:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def type_as(self, other: "Value") -> "Value":
        return self._trace.call("to", "to", self, other.dtype)

    def __getattr__(self, name: str) -> Any:
        trace = self._trace
        if self._node.kind == "fact" and name != "numel":  # `x.device.type` is not the tensor's method
            self._refuse()
        if name in _CASTS:
            return lambda: trace.call("to", "to", self, _CASTS[name])
        if not name.startswith("_") and callable(getattr(torch.Tensor, name, None)):
            return lambda *args, **kwargs: trace.call(name, name, self, *args, **kwargs)
        if name in (*FACTS, "T", "mT"):
            return trace.add("fact" if name in FACTS else "operation", name, getattr, self, name)
        raise Unreadable(f"it reads the attribute {name} of a tensor")

    def __getitem__(self, index: Any) -> "Value":
        if self._node.kind == "child" and isinstance(index, int | str):
            raise Unreadable("a child returns more than a tensor")
        return self._trace.call("getitem", operator.getitem, self, index)

    def __iter__(self) -> Iterator["Value"]:
        """Only for `a, b = value`, where the caller's bytecode tells how many items there are."""
        caller = sys._getframe(1)
        opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[opcode] != "UNPACK_SEQUENCE":
            raise Unreadable("it loops over a tensor")
        return iter([self[index] for index in range(count)])

    def __setitem__(self, index: Any, value: Any) -> None:
        raise Unreadable("it assigns to a part of a tensor")

    def _refuse(self) -> Any:
        raise Unreadable("it branches on a tensor, or on a size, dtype or device that is known only when it runs")

    __bool__ = __int__ = __float__ = __index__ = __len__ = __hash__ = __repr__ = _refuse
    __array_ufunc__ = None  # so that a NumPy scalar leaves arithmetic to this class


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    _function = getattr(operator, f"__{_name}__")
    setattr(Value, f"__{_name}__", _operator(_name, _function))
    setattr(Value, f"__r{_name}__", _operator(_name, _function, is_reflected=True))
    setattr(Value, f"__i{_name}__", _augmented(_name, _function))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
    setattr(Value, f"__{_name}__", _operator(_name, getattr(operator, _name)))
