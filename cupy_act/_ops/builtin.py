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
