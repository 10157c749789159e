"""From an expression to an op: a built-in one where it is the same function, and otherwise a defined one."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from .._core.catalogue import CATALOGUE, UNARY_OPS
from .._core.expressions.graph import MAX_OPERATIONS, UP, Graph, X
from .._core.expressions.parsing import parse
from .._core.functions import function_of
from .._ops.builtin import get
from .._ops.op import Op
from .._ops.recipe import Recipe, recipe_of
from .algebra import normal_form
from .source import Unreadable

_LARGEST_BUILT_IN = 48  # nodes; a longer formula is not searched for
# The built-in functions that are searched for. Those with several parameters are, in practice, used with tensors.
_FUNCTIONS = {name: parameters for name, parameters in UNARY_OPS.items() if len(parameters) < 2}
_CLAMPED_UP = "minimum(maximum(u, -limit), limit)"


def constant_operands(graph: Graph, *kinds: str) -> list[float]:
    """The constants that are an operand of one of these kinds of operation."""
    operands = [each for node in graph.nodes if node[0] in kinds for each in node[1:]]
    return sorted({value for each in operands if (value := graph.value(each)) is not None})


def candidate_functions(graph: Graph) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each built-in function with its default parameter, and then with each constant factor of the graph instead."""
    for name, parameters in _FUNCTIONS.items():
        yield name, {key: value or 0.0 for key, value in parameters.items()}
    for (name, parameters), value in itertools.product(_FUNCTIONS.items(), constant_operands(graph, "mul")):
        yield from [(name, {key: value}) for key in parameters]


def add_function(graph: Graph, name: str, parameters: dict[str, float], x: int) -> int:
    """Adds a built-in function of the node x to the graph, and gives the result's node."""
    values = {key: graph.add("constant", value) for key, value in parameters.items()}
    return parse(graph, CATALOGUE[name].formula, {"x": x, **values})


def _candidate_options(graph: Graph) -> Iterator[dict[str, Any]]:
    """The clamps and offsets of a gated op that the graph's constants suggest."""
    clamps: list[dict[str, Any]] = [{}]
    for limit in constant_operands(graph, "minimum"):
        clamps += [{"limit": limit}, {"limit": limit, "clamp_at": "after_activation"}] if limit > 0 else []
    for clamp, offset in itertools.product(clamps, [0.0, *constant_operands(graph, "add")]):
        yield {**clamp, "offset": offset}


def _gated_form(name: str, parameters: dict[str, float], options: dict[str, Any], leaves: Any) -> Any:
    """The normal form of a built-in gated op. `leaves` are the inputs that serve as its gate and its up."""
    graph = Graph()
    names = {key: graph.add("constant", options.get(key, 0.0)) for key in ("limit", "offset")}
    gate, names["u"] = (graph.add(*leaf) for leaf in leaves)
    if "limit" in options and "clamp_at" not in options:
        gate = graph("minimum", gate, names["limit"])
    gate = add_function(graph, name, parameters, gate)
    if "clamp_at" in options:
        gate = graph("minimum", gate, names["limit"])
    up = parse(graph, f"{_CLAMPED_UP if 'limit' in options else 'u'} + offset", names)
    return normal_form(graph, graph("mul", gate, up))


def _built_in(graph: Graph) -> tuple[Op, bool] | None:
    form = normal_form(graph, len(graph.nodes) - 1)
    for name, parameters in candidate_functions(graph):
        if not graph.has(UP):
            trial = Graph()
            if normal_form(trial, add_function(trial, name, parameters, trial.add(*X))) == form:
                return get(name).with_options(**parameters), False
            continue
        for options, leaves in itertools.product(_candidate_options(graph), [(X, UP), (UP, X)]):
            if _gated_form(name, parameters, options, leaves) == form:
                return get(name).gated().with_options(**parameters, **options), leaves[0] == UP
    return None


@functools.lru_cache(maxsize=256)
def _op_of(text: str) -> tuple[Op, bool]:
    graph, names = Graph.from_text(text)
    if not names and len(graph.nodes) <= _LARGEST_BUILT_IN and (found := _built_in(graph)):
        return found
    return Op(Recipe("formula", text, graph.has(UP), dict.fromkeys(names, 0.0), {}).text), False


def op_of(formula: Graph, root: int, parameters: list[str]) -> tuple[Op, bool]:
    """The op, and whether it takes the formula's two inputs the other way round."""
    graph = Graph()
    graph.include(formula, [root])
    if len(graph.nodes) > MAX_OPERATIONS:
        raise Unreadable(f"its formula has more than {MAX_OPERATIONS} operations")
    return _op_of(graph.text(parameters))


def described(op: Op) -> str:
    """The op as the report shows it: its name, and the settings that are not its defaults."""
    recipe = recipe_of(op._text)
    settings = {key: value for key, value in recipe.options.items() if key not in ("order", "out_dtype")}
    if recipe.is_defined:
        name = f"define({function_of(recipe.function).formula})"
    else:
        name, defaults = op.name, UNARY_OPS[recipe.function]
        settings = {key: value for key, value in recipe.parameters.items() if value != defaults[key]} | settings
    listed = ", ".join(f"{key}={value!r}" for key, value in settings.items())
    return f"{name}({listed})" if listed else name
