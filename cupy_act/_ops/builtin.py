"""The ops that come with the package."""

from .._core.catalogue import UNARY_OPS
from .op import Op
from .recipe import Recipe


def _op(name: str, function: str, /, *, gated: bool, **parameters: float | None) -> Op:
    return Op(Recipe(name, function, gated, dict(parameters), {}).text)


_UNARY = {name: _op(name, name, gated=False, **defaults) for name, defaults in UNARY_OPS.items()}

silu = _UNARY["silu"]
quick_gelu = _op("quick_gelu", "silu", gated=False, alpha=1.702)
gelu = _UNARY["gelu"]
gelu_tanh = _UNARY["gelu_tanh"]
relu = _UNARY["relu"]
squared_relu = _UNARY["squared_relu"]
sigmoid = _UNARY["sigmoid"]
tanh = _UNARY["tanh"]
softplus = _UNARY["softplus"]
mish = _UNARY["mish"]
identity = _UNARY["identity"]
leaky_relu = _UNARY["leaky_relu"]
relu6 = _UNARY["relu6"]
hardswish = _UNARY["hardswish"]
laplace = _UNARY["laplace"]
gelu_10 = _UNARY["gelu_10"]
sqrtsoftplus = _UNARY["sqrtsoftplus"]
snake = _UNARY["snake"]
xielu = _UNARY["xielu"]

swiglu = silu.gated()
quick_geglu = quick_gelu.gated()
geglu = gelu.gated()
geglu_tanh = gelu_tanh.gated()
reglu = relu.gated()
squared_reglu = squared_relu.gated()
glu = sigmoid.gated()
swiglu_oai = _op("swiglu_oai", "silu", gated=True, alpha=1.702).with_options(limit=7, offset=1)
situ_glu = _op("situ_glu", "situ", gated=True, gate_cap=4.0, up_cap=25.0)

_OPS = [*_UNARY.values(), quick_gelu, swiglu_oai, situ_glu]
_BY_NAME = {op.name: op for op in _OPS + [op.gated() for op in _OPS if not op.is_gated]}

# Hugging Face's other names for the same functions. Its gelu_fast is the tanh form, not quick_gelu.
_BY_NAME |= {
    "gelu_accurate": gelu_tanh,
    "gelu_fast": gelu_tanh,
    "gelu_new": gelu_tanh,
    "gelu_python": gelu,
    "gelu_python_tanh": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "linear": identity,
    "prelu": leaky_relu.with_options(slope=0.25),  # torch.nn.PReLU's initial slope
    "relu2": squared_relu,
    "swish": silu,
}
UNARY_NAMES = tuple(sorted(name for name, op in _BY_NAME.items() if not op.is_gated))


def get(name: str) -> Op:
    """The built-in op with this name, such as "swiglu", or with Hugging Face's name for it, such as "gelu_new"."""
    if not isinstance(name, str):
        raise TypeError(f"get: name must be a string, got {type(name).__name__}")
    if name not in _BY_NAME:
        raise ValueError(f"get: name must be one of {', '.join(sorted(_BY_NAME))}; got {name!r}")
    return _BY_NAME[name]
