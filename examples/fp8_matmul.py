"""An MLP's down projection in FP8: `torch._scaled_mm` takes the activation's data and scales without a copy."""

import torch

import cupy_act as ca


def formats_for(device):
    """The formats that `torch._scaled_mm` takes on this device."""
    formats = {"per tensor": ca.FP8(block="tensor")}
    if device == "cuda":
        formats["per row"] = ca.FP8(block="row")
        if torch.cuda.get_device_capability()[0] == 9 and tuple(map(int, torch.version.cuda.split("."))) >= (12, 9):
            formats["blocks of 128"] = ca.FP8(block=128, scale_layout="column_major")
    return formats


def down_projection(x, probs, weight, format):
    hidden = ca.swiglu.quantize(x, row_scale=probs, format=format)
    w = ca.identity.quantize(weight, format=format)  # [out, in], as in a Linear; a server would do this once
    return torch._scaled_mm(hidden.data, w.data.t(), hidden.scale, w.scale.t(), out_dtype=torch.bfloat16)


def main():
    device = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9) else "cpu"
    torch.manual_seed(0)
    x = torch.randn(256, 2 * 512, dtype=torch.bfloat16, device=device)
    probs = torch.rand(256, device=device)
    weight = torch.randn(128, 512, dtype=torch.bfloat16, device=device)

    exact = ca.swiglu(x, row_scale=probs).float() @ weight.float().t()
    for name, format in formats_for(device).items():
        error = (down_projection(x, probs, weight, format).float() - exact).norm() / exact.norm()
        print(f"{name}: relative error {error:.4f}")


if __name__ == "__main__":
    main()
