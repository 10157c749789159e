"""`Node`, one step of a traced `forward`, and the tests for whether a step or a module is a projection."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch

T = TypeVar("T")
# A "child" is a call of a submodule. A "fact" is about a tensor but is none, such as a size or a dtype.
Kind = Literal["input", "weight", "child", "operation", "fact"]

_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "einsum")


@dataclasses.dataclass(eq=False)
class Node:
    kind: Kind
    name: str  # of the operation, however it was spelled
    variable: str  # that holds the result in the generated code
    target: Any = None  # a function, a method's name, or a child's variable
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    shape: tuple[Any, ...] | None = None  # each size is an int, a fact, or None where it is unknown
    dtype: torch.dtype | None = None
    child: torch.nn.Module | None = None

    @functools.cached_property
    def operands(self) -> list["Node"]:
        return leaves((self.args, self.kwargs), Node)

    @functools.cached_property
    def ancestors(self) -> set["Node"]:
        return set(self.operands).union(*(operand.ancestors for operand in self.operands))


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples, lists, dicts and slices, with `change` applied to each leaf."""
    if type(tree) in (tuple, list):
        return type(tree)(map_leaves(each, change) for each in tree)
    if type(tree) is dict:
        return {key: map_leaves(each, change) for key, each in tree.items()}
    if type(tree) is slice:
        return slice(*map_leaves((tree.start, tree.stop, tree.step), change))
    return change(tree)


def leaves(tree: Any, kind: type[T]) -> list[T]:
    found: list[Any] = []
    map_leaves(tree, found.append)
    return [leaf for leaf in found if isinstance(leaf, kind)]


def is_linear(module: torch.nn.Module) -> bool:
    """Goes by attributes and not by class, so that adapters and quantised layers count too."""
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def projects(module: torch.nn.Module) -> bool:
    """Whether it is a linear layer, or one like it that holds a matrix of its own."""
    if is_linear(module):
        return True
    has_matrix = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    return has_matrix and next(module.children(), None) is None and not isinstance(module, torch.nn.Embedding)


def is_projection(node: Node) -> bool:
    if node.child is not None:
        return projects(node.child)
    return node.name in _PRODUCTS and any(
        each.kind == "weight" for operand in node.operands for each in (operand, *operand.operands)
    )
