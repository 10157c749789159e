"""The catalogue in plain PyTorch, independent of cupy_act. Gradients come from autograd."""

import torch
import torch.nn.functional as F

from .check import pieces

UNARY = {
    "silu": F.silu,
    "quick_gelu": lambda a: a * torch.sigmoid(1.702 * a),
    "gelu": F.gelu,
    "gelu_tanh": lambda a: F.gelu(a, approximate="tanh"),
    "relu": F.relu,
    "squared_relu": lambda a: F.relu(a).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": F.softplus,
    "mish": F.mish,
    "identity": torch.clone,
}


def _clamp(a, u, limit):
    # By hand, as the gradient must pass at the bound itself, and `torch.clamp` differs there between releases.
    return torch.where(a <= limit, a, limit), torch.where(u.abs() <= limit, u, limit * u.detach().sign())


def _gate(name):
    return lambda a, u: UNARY[name](a) * u


def _swiglu_oai(a, u):
    a, u = _clamp(a, u, 7.0)
    return UNARY["quick_gelu"](a) * (u + 1)


GATED = {
    "swiglu": _gate("silu"),
    "quick_geglu": _gate("quick_gelu"),
    "swiglu_oai": _swiglu_oai,
    "geglu": _gate("gelu"),
    "geglu_tanh": _gate("gelu_tanh"),
    "reglu": _gate("relu"),
    "squared_reglu": _gate("squared_relu"),
    "glu": _gate("sigmoid"),
    "situ_glu": lambda a, u: 4 * torch.tanh(a / 4) * torch.sigmoid(a) * 25 * torch.tanh(u / 25),
    **{f"{name}.gated": _gate(name) for name in ("tanh", "softplus", "mish", "identity")},
}


def forward(op, x, up=None, bias=None, row_scale=None, limit=None, interleave=None):
    if bias is not None:
        x = x + bias
    if op in UNARY:
        y = UNARY[op](x)
    else:
        if up is None:
            x, up = (half.flatten(1) for half in x.unflatten(1, (-1, 2, interleave or x.shape[1] // 2)).unbind(2))
        y = GATED[op](*(_clamp(x, up, limit) if limit else (x, up)))
    return y if row_scale is None else y * row_scale[:, None]


def results(op, arrays, rows, **options):
    """y in float64 for some rows; or, when `arrays` has dy, their gradients under the inputs' names."""
    inputs = {name: (array if name == "bias" else array[rows]).double() for name, array in arrays.items()}
    dy = inputs.pop("dy", None)
    if dy is None:
        return {"y": forward(op, **inputs, **options)}
    leaves = [array.requires_grad_() for array in inputs.values()]
    return dict(zip(inputs, torch.autograd.grad(forward(op, **inputs, **options), leaves, dy), strict=True))


def bias_gradient(op, arrays, **options):
    """dbias needs every row."""
    return sum(results(op, arrays, rows, **options)["bias"] for rows in pieces(arrays["x"]))
