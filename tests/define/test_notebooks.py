"""What an op shows in a notebook, and the example notebook. Their packages are imported on use."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import cupy_act as ca
from tests.support.cases import STAR_RELU, SUBJECTS

ROOT = Path(__file__).parents[2]


@pytest.fixture
def pyplot():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")


@pytest.mark.parametrize(
    ("formula", "latex"),
    [
        (lambda x: x - (x - 1), r"x - \left(x - 1\right)"),
        (lambda x: (x + 1) * -x, r"\left(x + 1\right) \cdot \left(-x\right)"),
        (lambda x: (-x) ** 2, r"{\left(-x\right)}^{2}"),
        (lambda x: (x / 2) ** 1e-5, r"{\left(\frac{x}{2}\right)}^{1 \cdot 10^{-5}}"),
        (lambda x: ca.math.sqrt(abs(x)), r"\sqrt{\left|x\right|}"),
        (
            lambda x: ca.math.where((x > 0) & (x <= 6), x, 0),
            r"\begin{cases} x & \text{if } x > 0 \land x \le 6 \\ 0 & \text{otherwise} \end{cases}",
        ),
    ],
)
def test_latex(formula, latex):
    assert ca.define("own", formula)._repr_latex_() == rf"$$\begin{{aligned}}f(x) &= {latex}\end{{aligned}}$$"


def test_latex_shows_options_and_the_gate():
    shown = STAR_RELU.op.gated().with_options(s=2, limit=7)._repr_latex_()
    assert all(part in shown for part in ("y &=", "{clip}", "s &= 2", "b &= -0.4472", r"\mathrm{limit} &= 7"))


def test_a_named_term_avoids_the_parameters_names():
    op = ca.define("own", lambda x, t_1: (term := ca.math.exp(x + t_1)) * term, t_1=0)
    assert "f(x) = t_2 * t_2; t_2 = exp(x + t_1)" in op.__doc__


@pytest.mark.parametrize("name", SUBJECTS)
def test_every_op_has_latex_that_parses_a_plot_and_source(name, pyplot):
    from matplotlib.mathtext import MathTextParser

    subject = SUBJECTS[name]
    # This parser knows no environments, so two cases go on one line.
    shown = re.sub(r"\\begin{cases}(.*?)\\\\(.*?)\\end{cases}", r"\1;\2", subject.op._repr_latex_())
    lines = re.fullmatch(r"\$\$\\begin{aligned}(.*)\\end{aligned}\$\$", shown)[1].split(r" \\ ")
    assert all(MathTextParser("path").parse(f"${line.replace('&', '')}$").width for line in lines)
    for line, function in zip(subject.op.plot(-2, 3).lines, subject.function.bind({}), strict=True):
        assert line.get_xdata()[[0, -1]].tolist() == [-2, 3]
        np.testing.assert_allclose(line.get_ydata(), function(line.get_xdata()), rtol=1e-13, atol=1e-15)
    assert "Curve<T> operator()(" in subject.op.cuda_source()


def test_plot_draws_on_the_given_axes_with_the_options(pyplot):
    axes = pyplot.subplots()[1]
    assert STAR_RELU.op.with_options(s=2, b=1).plot(0, 3, ax=axes) is axes
    assert [line.get_ydata()[-1] for line in axes.lines] == [19, 12]


def test_plot_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        ca.silu.plot()


def test_value_and_slope_share_their_terms_in_the_source():
    assert ca.define("own", lambda x: x * ca.math.exp(x) + ca.math.exp(x)).cuda_source().count("exp(") == 1
    assert ca.define("own", lambda x: x * ca.math.sigmoid(x)).cuda_source().count("logistic(") == 1


def test_the_catalogues_picture_shows_every_function(pyplot):
    figure = runpy.run_path(str(ROOT / "docs/draw_catalogue.py"))["draw"]()
    unary = {op.name for op in vars(ca).values() if isinstance(op, ca.Op) and not op.is_gated}
    assert {axes.get_title() for axes in figure.axes} == unary | {"situ_glu"}


def test_the_example_notebook_runs():
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/define_an_activation.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": ROOT}}).execute()
    shown = {kind for cell in cells for output in cell.outputs for kind in output.get("data", ())}
    assert {"text/latex", "image/png"} <= shown
