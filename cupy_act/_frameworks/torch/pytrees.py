"""The containers of results as pytrees, so that vmap, export and the hooks of DDP and FSDP see their tensors."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import torch

from ..._core.results import CONTAINERS, STATIC_TYPES, split_fields
from .internals import PYTREE

Context = tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]  # the fields that hold a tensor, and the static ones


def _dump(context: Context) -> str:
    static = {name: [type(value).__name__, dataclasses.asdict(value)] for name, value in context[1]}
    return json.dumps([context[0], static])


def _load(text: str) -> Context:
    names, static = json.loads(text)
    return tuple(names), tuple((name, STATIC_TYPES[kind](**fields)) for name, (kind, fields) in static.items())


def _is_present(field: Any) -> bool:
    """Whether a field belongs in the tree.

    To torch, None is a leaf, and vmap refuses it. An empty dict would not match the trees in stored programs.
    """
    return field is not None and not (isinstance(field, dict) and not field)


def _register(container: Any) -> None:
    array_fields, static_fields = split_fields(container)
    required = [field.name for field in dataclasses.fields(container) if not field.kw_only]

    def flatten(value: Any) -> tuple[list[Any], Context]:
        names = tuple([name for name in array_fields if _is_present(getattr(value, name))])
        static = tuple([(name, getattr(value, name)) for name in static_fields if getattr(value, name) is not None])
        return [getattr(value, name) for name in names], (names, static)

    def flatten_with_keys(value: Any) -> tuple[list[tuple[Any, Any]], Context]:
        leaves, context = flatten(value)
        return [(PYTREE.GetAttrKey(name), leaf) for name, leaf in zip(context[0], leaves, strict=True)], context

    def unflatten(leaves: Iterable[Any], context: Context) -> Any:
        return container(
            **{**dict.fromkeys(required), **dict(zip(context[0], leaves, strict=True)), **dict(context[1])}
        )

    PYTREE.register_pytree_node(
        container,
        flatten,
        unflatten,
        serialized_type_name=f"cupy_act.{container.__name__}",
        to_dumpable_context=_dump,
        from_dumpable_context=_load,
        flatten_with_keys_fn=flatten_with_keys,
    )


if PYTREE:
    for _container in CONTAINERS:
        _register(_container)
else:
    for _container in (*CONTAINERS, *STATIC_TYPES.values()):
        torch.export.register_dataclass(_container, serialized_type_name=f"cupy_act.{_container.__name__}")
