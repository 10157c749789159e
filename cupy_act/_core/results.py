"""The containers that results come back in."""

import dataclasses
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

# A parameter that is an array is the input "parameter <name>". The space keeps that apart from every other input.
PARAMETER = "parameter "

CONTAINERS: list[type] = []  # dataclasses of arrays, and of fields whose metadata says "static"
STATIC_TYPES: dict[str, type] = {}  # the frozen dataclasses that those fields hold, by name


def container(cls: T) -> T:
    """Marks a dataclass of results, for PyTorch and JAX to register as a pytree."""
    CONTAINERS.append(cls)
    return cls


def split_fields(cls: Any) -> tuple[list[str], list[str]]:
    """The names of a container's fields that hold arrays, and of its static ones."""
    fields = dataclasses.fields(cls)
    static_names = [field.name for field in fields if field.metadata.get("static")]
    return [field.name for field in fields if field.name not in static_names], static_names


def static(cls: T) -> T:
    """Marks a class that a container's static field may hold, so that an exported program can name it."""
    STATIC_TYPES[cls.__name__] = cls
    return cls


@container
@dataclasses.dataclass(eq=False, kw_only=True)
class Grads:
    """The gradients of a backward call, under their arrays' names, and the output `y`. Each is None where absent.

    `parameters` has the gradient of each parameter that was an array, under its name.
    Read it by attribute: it cannot be unpacked like a tuple. As `out=Grads(x=...)`, it gives a backward call buffers.
    """

    x: Any = None
    up: Any = None
    bias: Any = None
    up_bias: Any = None
    row_scale: Any = None
    weight: Any = None
    history: Any = None
    gate: Any = None
    a_log: Any = None
    dt_bias: Any = None
    probs: Any = None
    y: Any = None
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"parameters": {}, **state})  # older pickles lack the field


_FIELD_OF_RESULT = {("y" if f.name == "y" else f"d{f.name}"): f.name for f in dataclasses.fields(Grads)}
del _FIELD_OF_RESULT["dparameters"]


def grads_of(results: dict[str, Any]) -> Grads:
    """From a backward call's results, which are named "dx", "dbias" and so on."""
    grads = Grads()
    for name, array in results.items():
        if name in _FIELD_OF_RESULT:
            setattr(grads, _FIELD_OF_RESULT[name], array)
        else:
            grads.parameters[name.removeprefix("d" + PARAMETER)] = array
    return grads


def buffers_of(op: str, out: Grads | None) -> dict[str, Any]:
    """The buffers in `out`, under the names of the results that they receive."""
    if out is None:
        return {}
    if not isinstance(out, Grads):
        raise TypeError(f"{op}: out must be a cupy_act.Grads, got {type(out).__name__}")
    if not isinstance(out.parameters, dict):
        raise TypeError(f"{op}: out.parameters must be a dict of buffers by name, got {type(out.parameters).__name__}")
    buffers = {name: getattr(out, field) for name, field in _FIELD_OF_RESULT.items() if getattr(out, field) is not None}
    for name, buffer in out.parameters.items():
        if buffer is not None:
            buffers[f"d{PARAMETER}{name}"] = buffer
    return buffers
