"""The layer's forward and backward, on plain tensors. Each array is quantised by the kernel that computes it.

Backward quantises the weights again. Kept from forward, they would cost more memory than FP8 saves.
"""

import dataclasses
import functools
import json
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.results import PARAMETER
from ..._ops.builtin import identity
from ..._ops.formats import FP8
from ..._ops.op import Op
from ..arguments import BIAS_OF, Tensors
from ..products import is_transposed
from .product import ALIGNMENT, BLOCK, BLOCKS, ROWS, Operand, operand, product, require_product, weight_operand


@dataclasses.dataclass(frozen=True)
class Settings:
    """What is constant in a call. Exported programs hold these fields as JSON: add one only with a default."""

    layer: str  # for errors
    op_text: str
    block: int | str
    pow2: bool
    amax_floor: float
    dtype_name: str  # of the activations
    names: list[str]  # of the tensors: x, the weights and biases as in `mlp`, and the op's parameters
    trained: list[str]  # the names that need a gradient; forward keeps only what theirs need
    joins: bool  # whether one product serves gate_proj and up_proj
    recompute: bool

    @functools.cached_property
    def op(self) -> Op:
        return Op(self.op_text)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    @functools.cached_property
    def format(self) -> FP8:
        """Of the activations and their gradients."""
        by_row = FP8(block="row", pow2=self.pow2, amax_floor=self.amax_floor)
        return by_row if self.block == "row" else dataclasses.replace(by_row, block=BLOCK, scale_layout="column_major")

    @functools.cached_property
    def weight_format(self) -> FP8:
        if self.block == "row":
            return self.format
        return dataclasses.replace(self.format, block=(BLOCK, BLOCK), scale_layout="row_major")

    @functools.cached_property
    def first(self) -> dict[str, list[str]]:
        """For each input of the activation, the projections that make it."""
        names: list[str] = [name for name in ("gate_up_proj", "gate_proj", "up_proj") if name in self.names]
        return {"x": names} if self.joins else {own: [name] for own, name in zip(BIAS_OF, names, strict=False)}

    @functools.cached_property
    def kept(self) -> list[str]:
        """What forward keeps: the activation's inputs, and the transposed copies of each product's input."""
        reaches_the_activation = any(not name.startswith("down_proj") for name in self.trained)
        kept = [f"activation.{own}" for own in self.first] if reaches_the_activation else []
        if any(names[0] in self.trained for names in self.first.values()):
            kept += ["x.data", "x.scale"]
        if "down_proj" in self.trained and not (self.recompute and reaches_the_activation):
            kept += ["hidden.data", "hidden.scale"]
        return kept

    def gradient_names(self, wanted: list[str]) -> list[str]:
        """The names of backward's results. With `joins`, gate_proj's gradient has up_proj's below it."""
        return [name for name in wanted if not (self.joins and name.startswith("up_proj"))]


@functools.lru_cache(maxsize=1024)
def settings_of(text: str) -> Settings:
    return Settings(**json.loads(text))


def padded_rows(tokens: Any) -> Any:
    """Rounded up to ALIGNMENT, because the products that give the weights' gradients sum over the tokens."""
    return torch.sym_max((tokens + ALIGNMENT - 1) // ALIGNMENT, 1) * ALIGNMENT


def _as_rows(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    filler = padded_rows(len(rows)) - len(rows)
    return F.pad(rows, (0, 0, 0, filler)) if filler else rows


def _shaped(rows: Tensor, shape: torch.Size) -> Tensor:
    """Drops the filler rows. Detached, because a view that an autograd function returns cannot be changed in place."""
    return rows[: shape[:-1].numel()].view(shape).detach()


def _joined_biases(biases: list[Tensor]) -> Tensor:
    """With `out`, autocast leaves `cat` alone. On the CPU it would refuse 16-bit tensors of the other dtype."""
    return torch.cat(biases, out=biases[0].new_empty(len(biases) * len(biases[0])))


def _op_keywords(settings: Settings, tensors: Tensors, shape: torch.Size, rows: Tensor) -> dict[str, Any]:
    """The op's keywords apart from x and up. It adds the first biases, so it sums their gradients unquantised."""
    arguments = {name.removeprefix(PARAMETER): each for name, each in tensors.items() if name.startswith(PARAMETER)}
    for own, names in settings.first.items():
        if biases := [tensors[f"{name}_bias"] for name in names if f"{name}_bias" in tensors]:
            arguments[BIAS_OF[own]] = _joined_biases(biases) if len(biases) > 1 else biases[0]
    if settings.trained and (tokens := shape[:-1].numel()) < len(rows):
        # The activation of a filler row need not be 0, and would reach the transposed copy's scales.
        arguments["row_mask"] = torch.arange(len(rows), device=rows.device) < tokens
    return arguments


def forward(settings: Settings, tensors: Tensors) -> list[Tensor]:
    """y, and then the tensors that `settings.kept` names."""
    x, format, found = tensors["x"], settings.format, {}
    require_product(settings.layer, x.device, format)

    def quantize_and_keep(name: str, op: Op, **arguments: Any) -> Operand:
        values = op.quantize(**arguments, format=format, transposed=format if f"{name}.data" in settings.kept else None)
        if values.transposed is not None:
            found[f"{name}.data"] = values.transposed.data
            # Flat: up to 128 tokens, one of its axes would have size 1, for which torch.compile compiles again.
            found[f"{name}.scale"] = values.transposed.scale.mT.view(-1)
        return operand(values)

    def projected(rows: Operand, names: list[str]) -> Tensor:
        weight = weight_operand([tensors[name] for name in names], settings.weight_format)
        return product(rows, weight, settings.dtype, is_forward=True)

    rows = quantize_and_keep("x", identity, x=_as_rows(x))
    inputs = {own: projected(rows, names) for own, names in settings.first.items()}
    found |= {f"activation.{own}": inputs[own] for own in inputs if f"activation.{own}" in settings.kept}
    rows = quantize_and_keep("hidden", settings.op, **inputs, **_op_keywords(settings, tensors, x.shape, rows.data))
    del inputs  # unless they are kept, their memory is free for the next product
    y = projected(rows, ["down_proj"])
    if "down_proj_bias" in tensors:  # not in place: selective checkpointing may have saved the product
        y = torch.add(y, tensors["down_proj_bias"], out=torch.empty_like(y))
    return [_shaped(y, x.shape), *[found[name] for name in settings.kept]]


def backward(settings: Settings, dy: Tensor, saved: Tensors, wanted: list[str], x_dtype: torch.dtype) -> list[Tensor]:
    """The gradients that `settings.gradient_names` lists. It takes what forward kept out of `saved`, to free it."""
    format, op, found = settings.format, settings.op, {}
    inputs: dict[str, Any] = {
        own: saved.pop(f"activation.{own}") for own in settings.first if f"activation.{own}" in saved
    }
    rows = _as_rows(dy)
    arguments = _op_keywords(settings, saved, dy.shape, rows)

    def take_kept(name: str) -> Operand:
        data, flat = saved.pop(f"{name}.data"), saved.pop(f"{name}.scale")
        if format.block == "row":
            return Operand(data, flat.view(-1, 1), ROWS)
        return Operand(data, flat.view(-1, len(data)).mT, BLOCKS)

    def input_gradient(gradient: Operand, names: list[str], dtype: torch.dtype) -> Tensor:
        return product(gradient, weight_operand([saved[name].mT for name in names], settings.weight_format, 1), dtype)

    def weight_gradient(name: str, gradient: Operand, rows: Operand) -> Tensor:
        if is_transposed(weight := saved[name]):  # the gradient gets its layout, or autograd would copy it
            return product(rows, gradient, weight.dtype).mT
        return product(gradient, rows, weight.dtype)

    if "down_proj_bias" in wanted:
        found["down_proj_bias"] = rows.sum(0, dtype=saved["down_proj_bias"].dtype)
    if set(wanted) <= {"down_proj_bias"}:
        return list(found.values())
    dy_rows: Any = identity.quantize(rows, format=format, transposed=format if "down_proj" in wanted else None)
    if "down_proj" in wanted:
        if "hidden.data" in saved:
            hidden = take_kept("hidden")
        else:
            hidden = operand(op.quantize(**inputs, **arguments, format=format, transposed=format).transposed)  # type: ignore[arg-type]
        found["down_proj"] = weight_gradient("down_proj", operand(dy_rows.transposed), hidden)
        del hidden

    trained = [own for own, names in settings.first.items() if not set(names).isdisjoint(wanted)]
    biases = {BIAS_OF[own]: f"{names[0]}_bias" for own, names in settings.first.items()}
    biases = {own: name for own, name in biases.items() if name in settings.gradient_names(wanted)}
    parameters = [name.removeprefix(PARAMETER) for name in wanted if name.startswith(PARAMETER)]
    if wrt := (*(inputs if "x" in wanted else trained), *biases, *parameters):
        dhidden = input_gradient(operand(dy_rows), ["down_proj"], settings.dtype)
        del dy_rows
        transposed = format if trained else None
        grads = op.backward(dhidden, **inputs, **arguments, wrt=wrt, format=format, transposed=transposed)
        del dhidden, inputs
        found |= {name: getattr(grads, own) for own, name in biases.items()}
        found |= {PARAMETER + name: grads.parameters[name] for name in parameters}

    if "x" in wanted:
        parts = (input_gradient(operand(getattr(grads, own)), names, x_dtype) for own, names in settings.first.items())
        found["x"] = _shaped(functools.reduce(Tensor.add_, parts), dy.shape)
    if trained:
        x = take_kept("x")
        for own in trained:
            name = settings.first[own][0]
            found[name] = weight_gradient(name, operand(getattr(grads, own).transposed), x)
    return [found[name] for name in settings.gradient_names(wanted)]
