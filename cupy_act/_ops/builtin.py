"""The ops that come with the package."""

from .op import Op
from .recipe import Recipe


def _op(name: str, function: str | None = None, *, gated: bool = False, **parameters: float) -> Op:
    return Op(Recipe(name, function or name, gated, dict(parameters), {}).text)


silu = _op("silu", alpha=1.0)
quick_gelu = _op("quick_gelu", "silu", alpha=1.702)
gelu = _op("gelu")
gelu_tanh = _op("gelu_tanh")
relu = _op("relu")
squared_relu = _op("squared_relu")
sigmoid = _op("sigmoid")
tanh = _op("tanh")
softplus = _op("softplus")
mish = _op("mish")
identity = _op("identity")

swiglu = silu.gated()
quick_geglu = quick_gelu.gated()
geglu = gelu.gated()
geglu_tanh = gelu_tanh.gated()
reglu = relu.gated()
squared_reglu = squared_relu.gated()
glu = sigmoid.gated()
swiglu_oai = _op("swiglu_oai", "silu", gated=True, alpha=1.702).with_options(limit=7, offset=1)
situ_glu = _op("situ_glu", "situ", gated=True, gate_cap=4.0, up_cap=25.0)

_OPS = [op for op in list(globals().values()) if isinstance(op, Op)]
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
    "relu2": squared_relu,
    "swish": silu,
}


def get(name: str) -> Op:
    """The built-in op with this name, such as "swiglu", or with Hugging Face's name for it, such as "gelu_new"."""
    if not isinstance(name, str):
        raise TypeError(f"get: name must be a string, got {type(name).__name__}")
    if name not in _BY_NAME:
        raise ValueError(f"get: name must be one of {', '.join(sorted(_BY_NAME))}; got {name!r}")
    return _BY_NAME[name]
