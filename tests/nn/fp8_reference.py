"""The FP8 layer in plain PyTorch: each product's operands are rounded as the recipe says, and multiplied in float64."""

import torch
import torch.nn.functional as F


def rounded(values, fp8, down=1):
    """To e4m3, with a scale for each `down` rows by a block's columns."""
    rows, width = values.shape
    down, along = (1, max(width, 1)) if fp8.block == "row" else (down, 128)
    padded = F.pad(values.float(), (0, -width % along, 0, -rows % down))
    blocks = padded.view(len(padded) // down, down, padded.shape[1] // along, along)
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=fp8.amax_floor) / 448
    scale = scale.double().log2().ceil().exp2().float() if fp8.pow2 else scale
    codes = (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (codes.double() * scale).view(padded.shape)[:rows, :width]


class Linear(torch.autograd.Function):
    """On float64 arrays. What a product gives is rounded to `dtype`, but for the weight's gradient."""

    @staticmethod
    def forward(ctx, x, weight, fp8, dtype):
        ctx.save_for_backward(x, weight)
        ctx.fp8, ctx.dtype = fp8, dtype
        return (rounded(x, fp8) @ rounded(weight, fp8, 128).T).to(dtype).double()

    @staticmethod
    def backward(ctx, dy):
        (x, weight), fp8 = ctx.saved_tensors, ctx.fp8
        dx = rounded(dy, fp8) @ rounded(weight.T, fp8, 128).T
        return dx.to(ctx.dtype).double(), rounded(dy.T, fp8) @ rounded(x.T, fp8).T, None, None


def layer(arrays, formula, fp8, dtype):
    """`arrays` has x and a `state_dict`. Without `fp8`, nothing is rounded."""

    def project(rows, name):
        weight = arrays[f"{name}.weight"]
        y = rows @ weight.T if fp8 is None else Linear.apply(rows, weight, fp8, dtype)
        return y + arrays.get(f"{name}.bias", 0)

    x = arrays["x"].reshape(-1, arrays["x"].shape[-1])
    first = [project(x, name) for name in ("gate_up_proj", "gate_proj", "up_proj") if f"{name}.weight" in arrays]
    parameters = {name.partition(".")[2]: array for name, array in arrays.items() if name.startswith("activation.")}
    return project(formula(torch.cat(first, 1), **parameters), "down_proj").view(arrays["x"].shape)
