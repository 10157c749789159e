"""What an op says about itself in `repr`, `help` and `inspect.signature`."""

import inspect
from typing import Any

from .._core.functions import function_of
from .recipe import recipe_of

_ARGUMENTS = """\
x            any rank and strides, last axis W; float16, bfloat16, float32 or float64
bias         [W], or [E, W] with a row per expert; added to x
row_scale    one value per row, a rank-0 array or a number
row_mask     one value per row; rows with 0 are ignored and give 0
group_sizes  [E] rows of each expert, which follow one another; later rows are padding
row_counts   [E] live rows in each slab of an x of shape [E, T, W]
out          filled and returned; it may be an input
out_dtype    of the result; the default is x's
padding      "keep" leaves the rows of `out` that are not live as they were
save_input   "e4m3" makes autograd keep x as FP8
"""
_ORDER = """\
order        "K" keeps the order of x's axes in memory, in y and dx; "C" makes them row-major
"""
_GATED_ARGUMENTS = """\
up, up_bias             the linear half and its bias; without `up`, x is [..., 2H] and holds both halves
interleave, gate_first  x has k gate columns, then k up columns, and so on; or the ups first
offset                  added to u last
"""
_CLAMP = """\
limit, clamp_at         f(min(a, limit)) * clip(u, -limit, limit), with the clamp
                        "after_bias", "before_bias" or, for the gate, "after_activation"
"""
_CLAMP_OF_TWO_INPUTS = """\
limit, clamp_at         f(min(a, limit), clip(u, -limit, limit)), with the clamp "after_bias" or "before_bias"
"""
_PARAMETERS = """
{names}: a number, or at a call an array, whose gradient is in Grads.parameters.
Its shape is () or [1], [H] with a value per column of y, or [E, 1] or [E, H] with a row per expert.
"""


def describe(text: str, /) -> str:
    recipe = recipe_of(text)
    settings = ", ".join(f"{key}={value!r}" for key, value in {**recipe.parameters, **recipe.options}.items())
    return f"<cupy_act.{recipe.name}({settings})>"


def _signature(op: Any) -> inspect.Signature:
    recipe = recipe_of(op._text)
    _, *fixed, _ = inspect.signature(type(op).__call__).parameters.values()
    unused = () if recipe.gated else ("up", "up_bias")
    parameters = [p.replace(annotation=p.empty) for p in fixed if p.name not in unused]
    options = [inspect.Parameter(k, inspect.Parameter.KEYWORD_ONLY, default=v) for k, v in recipe.settings.items()]
    return inspect.Signature(parameters + options)


def _manual(op: Any) -> str:
    recipe = recipe_of(op._text)
    formula, arguments = "f(x + bias)", _ARGUMENTS + _ORDER * ("order" in recipe.defaults)
    if recipe.gated:
        formula = f"{recipe.gated_formula}, where a and u are the gate and the up, after their bias"
        arguments += _GATED_ARGUMENTS + (_CLAMP_OF_TWO_INPUTS if recipe.takes_up else _CLAMP)
    if recipe.parameters:
        arguments += _PARAMETERS.format(names=", ".join(recipe.parameters))
    return (
        f"{recipe.name}{_signature(op)}\n\n"
        f"    y = row_scale * {formula}\n"
        f"    {recipe.heading} = {function_of(recipe.function).formula}\n\n"
        f"{arguments}\n"
        f"{recipe.name}.backward(dy, <the same arguments>) gives the gradients,\n"
        f"{recipe.name}.quantize(<the same arguments>, format=FP8()) gives y as FP8 or FP4."
    )


class InstanceSignature:
    """Makes `inspect.signature(op)` show that op's own parameters and options."""

    def __get__(self, op: Any, owner: type) -> inspect.Signature | None:
        return None if op is None else _signature(op)


class InstanceDoc:
    """Gives each op a `__doc__` of its own, with its formula, and leaves the class its docstring."""

    def __init__(self, class_doc: str | None) -> None:
        self._class_doc = class_doc

    def __get__(self, op: Any, owner: type) -> str | None:
        return self._class_doc if op is None else _manual(op)
