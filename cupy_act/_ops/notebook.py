"""An op as mathematics and as a picture."""

import ast
import re
from typing import Any

import numpy as np

from .._core.functions import function_of
from .._families.activation import ActivationBackward
from .._frameworks import run
from .recipe import Recipe

_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: r"\cdot", ast.BitAnd: r"\land", ast.BitOr: r"\lor"}
_RELATIONS = {ast.Lt: "<", ast.LtE: r"\le", ast.Gt: ">", ast.GtE: r"\ge", ast.Eq: "=", ast.NotEq: r"\ne"}
_TIGHTNESS = {ast.BitOr: 0, ast.BitAnd: 1, ast.Add: 3, ast.Sub: 3, ast.Mult: 4, ast.Div: 5, ast.Pow: 6}
_GREEK = ("alpha", "beta", "gamma", "delta", "epsilon", "theta", "mu", "pi", "sigma", "tau", "omega", "Phi")
_FUNCTIONS = {"sigmoid": r"\sigma", "Phi": r"\Phi", "minimum": r"\min", "maximum": r"\max"}
_ATOM = 7


def _name(name: str) -> str:
    if name in _GREEK:
        return f"\\{name}"
    if (letter := name[:-2]) in _GREEK and name[-2] == "_" and name[-1].isalnum():
        return f"\\{letter}_{name[-1]}"
    if numbered := re.fullmatch(r"([A-Za-z])_?(\d+)", name):
        return f"{numbered[1]}_{{{numbered[2]}}}"
    escaped = name.replace("_", r"\_")
    return escaped if len(name) == 1 else rf"\mathrm{{{escaped}}}"


def _call(name: str, arguments: list[str]) -> str:
    if name == "sqrt":
        return rf"\sqrt{{{arguments[0]}}}"
    if name == "abs":
        return rf"\left|{arguments[0]}\right|"
    if name == "where":
        condition, taken, other = arguments
        return rf"\begin{{cases}} {taken} & \text{{if }} {condition} \\ {other} & \text{{otherwise}} \end{{cases}}"
    return _FUNCTIONS.get(name, rf"\operatorname{{{name}}}") + rf"\left({', '.join(arguments)}\right)"


def _latex(node: Any, context: int = 0) -> str:
    """The LaTeX for a node of Python's syntax tree, in brackets if it binds less tightly than `context` asks."""
    tightness = _ATOM
    if isinstance(node, ast.Name):
        text = _name(node.id)
    elif isinstance(node, ast.Constant):
        text = re.sub(r"e\+?(-?)0*(\d+)", r" \\cdot 10^{\1\2}", format(node.value, ".7g"))
        tightness = 4 if "cdot" in text else _ATOM
    elif isinstance(node, ast.Call):
        text = _call(ast.unparse(node.func), [_latex(argument) for argument in node.args])
        tightness = 3 if text.startswith(r"\begin") else _ATOM
    elif isinstance(node, ast.UnaryOp):
        text, tightness = ("-" if isinstance(node.op, ast.USub) else r"\lnot ") + _latex(node.operand, 4), 3
    elif isinstance(node, ast.Compare):
        text, tightness = f"{_latex(node.left)} {_RELATIONS[type(node.ops[0])]} {_latex(node.comparators[0])}", 2
    else:
        kind, tightness = type(node.op), _TIGHTNESS[type(node.op)]
        if kind is ast.Div:
            text = rf"\frac{{{_latex(node.left)}}}{{{_latex(node.right)}}}"
        elif kind is ast.Pow:
            text = f"{{{_latex(node.left, _ATOM)}}}^{{{_latex(node.right)}}}"
        else:
            text = f"{_latex(node.left, tightness)} {_SIGNS[kind]} {_latex(node.right, tightness + (tightness == 3))}"
    return text if tightness >= context else rf"\left({text}\right)"


def latex(recipe: Recipe) -> str:
    statements: Any = ast.parse(function_of(recipe.function).formula).body
    heading = recipe.heading.replace("up", _name("up"))
    lines = [f"{heading} &= {_latex(statements[0].value)}"]
    lines += [f"{_latex(term.targets[0])} &= {_latex(term.value)}" for term in statements[1:]]
    if recipe.gated:
        lines.insert(0, f"y &= {_latex(ast.parse(recipe.gated_formula, mode='eval').body)}")
    numbers = {**recipe.parameters, **{key: recipe.options.get(key) for key in ("limit", "offset")}}
    lines += [f"{_name(key)} &= {value:g}" for key, value in numbers.items() if value is not None]
    return r"$$\begin{aligned}" + r" \\ ".join(lines) + r"\end{aligned}$$"


def plot(recipe: Recipe, low: float, high: float, axes: Any) -> Any:
    if axes is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError(f"{recipe.name}: plot needs matplotlib: pip install matplotlib") from error
        axes = pyplot.subplots(figsize=(4.5, 3))[1]
    x = np.linspace(low, high, 801)
    formula, takes_up = recipe.formula({}), recipe.takes_up
    fields = {key: formula[key] for key in ("name", "function", "parameters")}  # f alone, without the op's options
    arrays = {"x": x, "dy": np.ones_like(x), **({"up": np.ones_like(x)} if takes_up else {})}
    lines = run(ActivationBackward(**fields, gated=takes_up, wrt=("x",), return_output=True).text, arrays, {})
    axes.plot(x, lines["y"], label="f(x, 1)" if takes_up else "f")
    axes.plot(x, lines["dx"], label="f'", linestyle="--")
    axes.set_title(recipe.name, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    return axes
