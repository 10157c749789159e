"""PyTorch's scaled FP8 product, its operands in the layouts that it reads, and a stand-in for it off the GPU."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.arrays import ceil_div, round_up
from ..._ops.builtin import identity
from ..._ops.formats import FP8
from ..._ops.quantized import Quantized
from ..products import is_transposed

ALIGNMENT = 16  # every size of a product is a multiple of this
BLOCK = 128
CODE = torch.float8_e4m3fn
_SCALE_ALIGNMENT = 4  # cuBLAS needs each row of a weight's block scales padded to a multiple of this

ROWS, BLOCKS, SQUARES = F.ScalingType.RowWise, F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128


class Operand(NamedTuple):
    """A dense FP8 matrix with its scales. A product sums over the last axis of both its operands."""

    data: Tensor
    scale: Tensor
    scaling: Any  # ROWS, BLOCKS or SQUARES


def operand(values: Quantized) -> Operand:
    """An activation or a gradient that an op has quantised."""
    assert isinstance(values.format, FP8)
    return Operand(values.data, values.scale, ROWS if values.format.block == "row" else BLOCKS)


def weight_operand(parts: Sequence[Tensor], format: FP8, axis: int = 0) -> Operand:
    """Quantises weights into one matrix, joined along `axis`. If there are several, each must fill whole blocks."""
    shape = list(parts[0].shape)
    shape[axis] *= len(parts)
    data = parts[0].new_empty(shape, dtype=CODE)
    if format.block == "row":
        scale = used = data.new_empty((shape[0], 1), dtype=torch.float32)
    else:
        down, along = (ceil_div(size, BLOCK) for size in shape)
        allocate = data.new_zeros if along % _SCALE_ALIGNMENT else data.new_empty
        scale = allocate((down, round_up(along, _SCALE_ALIGNMENT)), dtype=torch.float32)
        used = scale[:, :along]
    for part, *buffers in zip(parts, data.chunk(len(parts), axis), used.chunk(len(parts), axis), strict=True):
        out = Quantized(*buffers)
        if is_transposed(part):  # the kernels are fastest along an array's adjacent axis
            identity.quantize(part.mT, format=format, transposed=format, out=Quantized(None, None, transposed=out))
        else:
            identity.quantize(part, format=format, out=out)
    return Operand(data, scale, ROWS if format.block == "row" else SQUARES)


class _Card(NamedTuple):
    """Which scaled products PyTorch has on a GPU."""

    has_rows: bool
    has_blocks: bool  # then the products are cuBLAS's, which can also give float32


@functools.cache
def _card(device: torch.device) -> _Card:
    if torch.version.cuda is None:
        return _Card(False, False)
    capability, release = torch.cuda.get_device_capability(device), tuple(map(int, torch.version.cuda.split(".")))
    return _Card(has_rows=capability >= (8, 9), has_blocks=capability[0] == 9 and release >= (12, 9))


def require_product(layer: str, device: torch.device, format: FP8) -> None:
    if device.type != "cuda" or (_card(device).has_rows if format.block == "row" else _card(device).has_blocks):
        return
    needed = "sm_89 or later" if format.block == "row" else "sm_90 and a PyTorch built for CUDA 12.9 or later"
    major, minor = torch.cuda.get_device_capability(device)
    raise RuntimeError(
        f"{layer}: PyTorch has no scaled product for fp8 with block={format.block!r} on this card: it needs {needed}, "
        f"got sm_{major}{minor} and CUDA {torch.version.cuda}"
    )


def product(a: Operand, b: Operand, dtype: torch.dtype, *, is_forward: bool = False) -> Tensor:
    """a times the transpose of b."""
    # Not the older `_scaled_mm`, which misreads a weight's block scales unless a row of them is a multiple of 4 long.
    scaled_mm = F.scaled_mm if a.data.is_cuda else from_dequantized
    lacks_float32 = a.data.is_cuda and dtype == torch.float32 and not _card(a.data.device).has_blocks
    return scaled_mm(
        a.data,
        b.data.mT,
        a.scale,
        a.scaling,
        b.scale if b.scaling == BLOCKS else b.scale.mT,
        b.scaling,
        output_dtype=torch.bfloat16 if lacks_float32 else dtype,
        use_fast_accum=is_forward and a.scaling == ROWS,  # as torchao does; with blocks there is no such choice
    ).to(dtype)


def from_dequantized(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scaling_a: Any,
    scale_b: Tensor,
    scaling_b: Any,
    *,
    output_dtype: torch.dtype,
    use_fast_accum: bool,
) -> Tensor:
    """`F.scaled_mm` off the GPU. It demands the same layouts, so that a wrong one shows without a GPU."""
    assert (scaling_a, scaling_b) in ((ROWS, ROWS), (BLOCKS, BLOCKS), (BLOCKS, SQUARES))
    assert scaling_a == ROWS or not use_fast_accum
    left = _dequantized(a, scale_a, scaling_a)
    right = _dequantized(b.mT, scale_b if scaling_b == BLOCKS else scale_b.mT, scaling_b)
    with torch.autocast(a.device.type, enabled=False):
        return (left @ right.mT).to(output_dtype)


def _dequantized(data: Tensor, scale: Tensor, scaling: Any) -> Tensor:
    rows, width = data.shape
    blocks = ceil_div(width, BLOCK)
    padded = round_up(blocks, _SCALE_ALIGNMENT)
    shape, strides, (down, along) = {
        ROWS: ((rows, 1), (1, 1), (1, width)),
        BLOCKS: ((rows, blocks), (1, rows), (1, BLOCK)),
        SQUARES: ((ceil_div(rows, BLOCK), padded), (padded, 1), (BLOCK, BLOCK)),
    }[scaling]
    assert (data.dtype, data.stride(), rows % ALIGNMENT, width % ALIGNMENT) == (CODE, (width, 1), 0, 0)
    assert (scale.dtype, scale.shape, scale.stride()) == (torch.float32, shape, strides)
    return data.float() * scale.repeat_interleave(down, 0).repeat_interleave(along, 1)[:rows, :width]
