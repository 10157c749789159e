"""Functions that users define: from one traced expression to a value and a slope, in CUDA and in NumPy."""

from ..catalogue import Function
from .calculus import value_and_slope
from .cuda import FUNCTOR, functor_source
from .evaluate import numpy_curve
from .graph import Graph
from .printing import formula_text


def defined_function(text: str) -> Function:
    written, parameters = Graph.from_text(text)
    graph, value, slope = value_and_slope(written)
    cuda = functor_source(graph, value, slope, len(parameters))
    return Function(formula_text(written, parameters), numpy_curve(graph, value, slope), FUNCTOR, cuda, parameters)
