"""Draws catalogue.png: python docs/draw_catalogue.py"""

from pathlib import Path

from matplotlib import pyplot

import cupy_act as ca

NAMES = """
    silu quick_gelu gelu gelu_tanh gelu_10
    mish hardswish situ_glu xielu snake
    relu leaky_relu relu6 squared_relu identity
    softplus sqrtsoftplus sigmoid laplace tanh
"""
REACH = {"gelu_10": 12, "relu6": 8}  # far enough to show their caps


def draw():
    figure, grid = pyplot.subplots(4, 5, figsize=(12, 8), layout="constrained")
    for name, axes in zip(NAMES.split(), grid.flat, strict=True):
        ca.get(name).plot(-4, REACH.get(name, 4), ax=axes)
    return figure


if __name__ == "__main__":
    draw().savefig(Path(__file__).with_name("catalogue.png"), dpi=90)
