"""A real consumer takes the data and the scales as they are."""

import runpy
from pathlib import Path

import pytest
import torch

import cupy_act as ca
from tests.fp8.checks import COLUMN_MAJOR, ROW, TENSOR

# Each e4m3 operand is off by 2.7% in the root mean square, so a product by 3.8%.
FP8_ERROR = 0.05


def product(a, w):
    return torch._scaled_mm(a.data, w.data.t(), a.scale, w.scale.t(), out_dtype=torch.bfloat16).double()


def worst_row_error(got, exact):
    return ((got - exact).norm(dim=1) / exact.norm(dim=1)).max().item()


@pytest.mark.gpu
@pytest.mark.parametrize("format", [TENSOR, ROW, COLUMN_MAJOR], ids=["tensor", "row", "blocks"])
@pytest.mark.parametrize("rows", [256, 144])
def test_the_product_matches(format, rows):
    capability, cuda = torch.cuda.get_device_capability(), tuple(map(int, torch.version.cuda.split(".")))
    if capability < (8, 9) or (format == COLUMN_MAJOR and (capability[0] != 9 or cuda < (12, 9))):
        pytest.skip("torch._scaled_mm lacks this scaling on this card or CUDA release")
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


@pytest.mark.bridge
def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fp8_matmul.py"), run_name="__main__")
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert errors
    assert all(0 < error < FP8_ERROR for error in errors)
