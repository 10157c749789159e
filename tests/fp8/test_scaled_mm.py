"""A real consumer takes the data and the scales as they are."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import cupy_act as ca
from tests.fp8.checks import COLUMN_MAJOR, ROW, SQUARE, TENSOR

# Each e4m3 operand is off by 2.7% in the root mean square, so a product by 3.8%.
FP8_ERROR = 0.05


def product(a, w):
    return torch._scaled_mm(a.data, w.data.t(), a.scale, w.scale.t(), out_dtype=torch.bfloat16).double()


def needs_the_product(format):
    capability, cuda = torch.cuda.get_device_capability(), tuple(map(int, torch.version.cuda.split(".")))
    if capability < (8, 9) or (format == COLUMN_MAJOR and (capability[0] != 9 or cuda < (12, 9))):
        pytest.skip("torch._scaled_mm lacks this scaling on this card or CUDA release")


def worst_row_error(got, exact):
    return ((got - exact).norm(dim=1) / exact.norm(dim=1)).max().item()


@pytest.mark.gpu
@pytest.mark.parametrize("format", [TENSOR, ROW, COLUMN_MAJOR], ids=["tensor", "row", "blocks"])
@pytest.mark.parametrize("rows", [256, 144])
def test_the_product_matches(format, rows):
    needs_the_product(format)
    random = torch.Generator().manual_seed(0)
    x, weight = torch.randn(rows, 2048, generator=random), torch.randn(384, 1024, generator=random)
    # Rows and blocks differ in size, so that a scale read from the wrong place shows.
    probs = 0.1 + torch.rand(rows, generator=random)
    weight *= (0.5 + torch.rand(384, 8, generator=random)).repeat_interleave(128, 1)
    x, weight = x.bfloat16(), weight.bfloat16()

    a = ca.swiglu.quantize(x.cuda(), row_scale=probs.cuda(), format=format)
    w = ca.identity.quantize(weight.cuda(), format=format)
    got = product(a, w).cpu()

    gate, up = x.double().chunk(2, 1)
    exact = (gate * gate.sigmoid() * up * probs[:, None]) @ weight.double().t()
    assert (got - exact).norm() / exact.norm() < FP8_ERROR
    # Against the values that were stored, only bfloat16's rounding and the tensor cores' short sums are left.
    assert worst_row_error(got, a.dequantize().cpu().double() @ w.dequantize().cpu().double().t()) < 2**-7


def in_uneven_squares(rows, columns, seed):
    """Each square of 128 has a size of its own, so that a scale read from the wrong place shows."""
    random = torch.Generator().manual_seed(seed)
    sizes = 0.25 + 2 * torch.rand(rows // 128, columns // 128, generator=random)
    return (torch.randn(rows, columns, generator=random) * sizes.kron(torch.ones(128, 128))).bfloat16()


def padded_product(a, w):
    """The manual's way for squares whose number is no multiple of 4."""
    scale_a, scale_w = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    padded = F.pad(w.scale, (0, -w.scale.shape[1] % 4))
    return F.scaled_mm(a.data, w.data.t(), a.scale, scale_a, padded.t(), scale_w, output_dtype=torch.bfloat16).double()


def assert_product(a, w, exact, product=product):
    got = product(a, w).cpu()
    assert (got - exact).norm() / exact.norm() < FP8_ERROR
    assert worst_row_error(got, a.dequantize().cpu().double() @ w.dequantize().cpu().double().t()) < 2**-7


@pytest.mark.gpu
@pytest.mark.parametrize(("outputs", "inputs", "multiply"), [(512, 1024, product), (384, 640, padded_product)])
def test_square_scales_serve_a_weight_in_both_directions(outputs, inputs, multiply):
    needs_the_product(COLUMN_MAJOR)
    weight = in_uneven_squares(outputs, inputs, 0)
    w = ca.identity.quantize(weight.cuda(), format=SQUARE, transposed=SQUARE)
    for q, matrix in ((w, weight), (w.transposed, weight.t())):
        x = in_uneven_squares(256, matrix.shape[1], 1)
        a = ca.identity.quantize(x.cuda(), format=COLUMN_MAJOR)
        assert_product(a, q, x.double() @ matrix.double().t(), multiply)


@pytest.mark.gpu
def test_five_square_scales_are_refused_or_read_rightly():
    """Dense ones would be taken without a word, and read wrongly."""
    needs_the_product(COLUMN_MAJOR)
    x, weight = in_uneven_squares(256, 640, 1), in_uneven_squares(384, 640, 0)
    a, w = ca.identity.quantize(x.cuda(), format=COLUMN_MAJOR), ca.identity.quantize(weight.cuda(), format=SQUARE)
    try:
        assert_product(a, w, x.double() @ weight.double().t())
    except RuntimeError as error:
        assert "Invalid scaling configuration" in str(error)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [TENSOR, ROW, COLUMN_MAJOR], ids=["tensor", "row", "blocks"])
def test_the_transposed_copies_give_a_weight_s_gradient(format):
    needs_the_product(format)
    x, hidden, dy = (in_uneven_squares(640, width, seed) for seed, width in enumerate((256, 768, 384)))
    dhidden = ca.swiglu.backward(dy.cuda(), hidden.cuda(), format=format, transposed=format).x
    saved = ca.identity.quantize(x.cuda(), format=format, transposed=format)
    hidden = hidden.double().requires_grad_()
    gate, up = hidden.chunk(2, 1)
    (exact,) = torch.autograd.grad(gate * gate.sigmoid() * up, hidden, dy.double())
    assert_product(dhidden.transposed, saved.transposed, exact.t() @ x.double())


@pytest.mark.bridge
def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fp8_matmul.py"), run_name="__main__")
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert errors
    assert all(0 < error < FP8_ERROR for error in errors)
