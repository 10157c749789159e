"""An op as a module. Old pickles lack any attribute that is added, so give a new one a default on the class."""

from typing import Any

import torch
from torch import Tensor

from .._ops.builtin import get
from .._ops.op import Op
from .arguments import FLOATS


def _op(what: str, op: Op | str) -> Op:
    if not isinstance(op, Op | str):
        raise TypeError(f"{what} must be a cupy_act op or its name, got {type(op).__name__}")
    return get(op) if isinstance(op, str) else op


class Activation(torch.nn.Module):
    """An op, or the op of that name, as a module: `Activation("swiglu", limit=7)`.

    A parameter of the op may be a `torch.nn.Parameter`, which is registered under its name and trains, or a plain
    tensor, which becomes a buffer: `Activation("snake", alpha=torch.nn.Parameter(torch.ones(width)))`.
    """

    _tensor_names: tuple[str, ...] = ()

    def __init__(self, op: Op | str, **options: Any) -> None:
        super().__init__()
        op = _op("Activation: op", op)
        tensors = {name: options.pop(name) for name in op._parameters if isinstance(options.get(name), Tensor)}
        self.op = op.with_options(**options)
        unset = [name for name in op._parameters if name not in tensors and not hasattr(self, name)]
        self._tensor_names = (*tensors, *unset)
        for name in unset:  # an empty slot, so that a Parameter can be assigned to it later
            self.register_parameter(name, None)
        for name, tensor in tensors.items():
            if hasattr(self, name):
                raise ValueError(
                    f"Activation: {name} is an attribute of the module; rename that parameter of {op.name}"
                )
            if tensor.dtype not in FLOATS:
                raise TypeError(f"Activation: {name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
            if isinstance(tensor, torch.nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in self._tensor_names if (tensor := getattr(self, name)) is not None}

    def forward(self, x: Tensor, up: Tensor | None = None, **arrays: Any) -> Tensor:
        """The op of x, and of `up` if that comes apart. `arrays` go to the op: `bias`, `row_scale` and so on."""
        if self._tensor_names:
            arrays = {**self._tensors(), **arrays}
        return self.op(x, up, **arrays)

    def extra_repr(self) -> str:
        return ", ".join([repr(self.op), *(f"{name}={list(tensor.shape)}" for name, tensor in self._tensors().items())])


def op_and_tensors(layer: str, activation: Op | str | Activation) -> tuple[Op, dict[str, Tensor]]:
    """An activation's op and the tensors for its parameters. A layer fuses these, and never calls an `Activation`."""
    if not isinstance(activation, Activation):
        return _op(f"{layer}: activation", activation), {}
    if type(activation).forward is not Activation.forward:
        raise TypeError(
            f"{layer}: activation is fused, so the forward of {type(activation).__name__} would not be called; "
            "write its formula with cupy_act.define"
        )
    return activation.op, activation._tensors()
