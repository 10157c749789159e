"""Draws catalogue.png: python docs/draw_catalogue.py"""

from pathlib import Path

from matplotlib import pyplot

import cupy_act as ca

NAMES = "silu quick_gelu gelu gelu_tanh mish situ_glu relu squared_relu softplus sigmoid tanh identity"


def draw():
    figure, grid = pyplot.subplots(3, 4, figsize=(11, 6.5), sharex=True, layout="constrained")
    for name, axes in zip(NAMES.split(), grid.flat, strict=True):
        ca.get(name).plot(-4, 4, ax=axes)
    return figure


if __name__ == "__main__":
    draw().savefig(Path(__file__).with_name("catalogue.png"), dpi=90)
