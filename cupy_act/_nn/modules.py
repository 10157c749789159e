"""The modules of `cupy_act.nn`. Pickles store their attributes, so add one only with a default on the class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.results import PARAMETER
from .._ops.builtin import get, swiglu
from .._ops.op import Op
from .._ops.options import flag, whole_number
from .experts import experts
from .products import groups

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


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
        for name in unset:  # so that one can be assigned later
            self.register_parameter(name, None)
        for name, tensor in tensors.items():
            if hasattr(self, name):
                raise ValueError(
                    f"Activation: {name} is an attribute of the module; rename that parameter of {op.name}"
                )
            if tensor.dtype not in _FLOATS:
                raise TypeError(f"Activation: {name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
            if isinstance(tensor, torch.nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in self._tensor_names if (tensor := getattr(self, name)) is not None}

    def forward(self, x: Tensor, up: Tensor | None = None, **arrays: Any) -> Tensor:
        """`arrays` are the op's: `bias`, `row_scale`, `group_sizes` and so on."""
        if self._tensor_names:
            arrays = {**self._tensors(), **arrays}
        return self.op(x, up, **arrays)

    def extra_repr(self) -> str:
        return ", ".join([repr(self.op), *(f"{name}={list(tensor.shape)}" for name, tensor in self._tensors().items())])


def _op_and_tensors(activation: Op | Activation) -> tuple[Op, dict[str, Tensor]]:
    return (activation.op, activation._tensors()) if isinstance(activation, Activation) else (activation, {})


class GroupedMLP(torch.nn.Module):
    """One MLP per expert, on rows that are sorted by expert: probs * down(activation(first projection)).

    Weights are `[experts, out, in]`. The first projection is `gate_up_proj`; or `gate_proj` and `up_proj` with
    `packed=False`; or `up_proj` alone for a unary activation. The second is `down_proj`. With `bias=True` each has a
    `[experts, out]` bias, such as `down_proj_bias`. `recompute=True` keeps the activation's input for backward but not
    its output. The tensors of an `Activation` train with the layer, as `activation.<name>`.
    """

    gate_up_proj: torch.nn.Parameter
    gate_proj: torch.nn.Parameter
    up_proj: torch.nn.Parameter
    down_proj: torch.nn.Parameter
    gate_up_proj_bias: torch.nn.Parameter | None
    gate_proj_bias: torch.nn.Parameter | None
    up_proj_bias: torch.nn.Parameter | None
    down_proj_bias: torch.nn.Parameter | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: Op | str | Activation = swiglu,
        bias: bool = False,
        packed: bool = True,
        recompute: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_experts = whole_number("GroupedMLP: num_experts", num_experts)
        self.hidden_size = whole_number("GroupedMLP: hidden_size", hidden_size)
        self.intermediate_size = whole_number("GroupedMLP: intermediate_size", intermediate_size)
        self.activation = (
            activation if isinstance(activation, Activation) else _op("GroupedMLP: activation", activation)
        )
        if isinstance(activation, Activation) and type(activation).forward is not Activation.forward:
            raise TypeError(
                f"GroupedMLP: activation is fused, so the forward of {type(activation).__name__} would not be called; "
                "write its formula with cupy_act.define"
            )
        op, own = _op_and_tensors(self.activation)
        self.packed = flag("GroupedMLP: packed", packed)
        self.recompute = flag("GroupedMLP: recompute", recompute)
        has_bias = flag("GroupedMLP: bias", bias)
        if dtype is not None and dtype not in _FLOATS:
            raise TypeError(f"GroupedMLP: dtype must be one of {_FLOATS}, got {dtype!r}")

        first, width = ["up_proj"], self.intermediate_size
        if op.is_gated:
            first, width = (["gate_up_proj"], 2 * width) if packed else (["gate_proj", "up_proj"], width)
        if op.with_options(out_dtype=None, padding="zero") != op:
            raise ValueError(f"GroupedMLP: activation must not set out_dtype or padding, got {op!r}")
        # A call without rows refuses the options and the shapes that do not fit.
        stand_ins: dict[str, Any] = {name: np.empty(tensor.shape, np.float32) for name, tensor in own.items()}
        sizes = np.zeros(self.num_experts, np.int32) if own else None
        op(*[np.empty((0, width), np.float32) for _ in first], group_sizes=sizes, **stand_ins)

        # Each projection's name, then what the computation calls its weight and its bias.
        self._roles = [(first[0], "weight", "bias"), *[(name, "up_weight", "up_bias") for name in first[1:]]]
        self._roles.append(("down_proj", "down", "down_bias"))
        shapes = dict.fromkeys(first, (width, self.hidden_size))
        shapes["down_proj"] = (self.hidden_size, self.intermediate_size)

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty((self.num_experts, *shape), device=device, dtype=dtype))

        for name, shape in shapes.items():
            self.register_parameter(name, parameter(*shape))
            self.register_parameter(f"{name}_bias", parameter(shape[0]) if has_bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises each expert as `torch.nn.Linear` would be."""
        for name, _, _ in self._roles:
            weight, bias = getattr(self, name), getattr(self, f"{name}_bias")
            bound = weight.shape[-1] ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                torch.nn.init.uniform_(bias, -bound, bound)

    def forward(self, x: Tensor, group_sizes: Tensor | Sequence[int], probs: Tensor | None = None) -> Tensor:
        """x is `[rows, hidden_size]`, and so is the result. `probs` has one value per row.

        Expert e has the next `group_sizes[e]` rows. Rows past the last expert's are never read, and give 0.
        """
        self._check_rows(x, probs)
        sizes = self._checked_sizes(group_sizes, x)
        dtype = _working_dtype(x)
        tensors = {"x": x}
        for name, weight_role, bias_role in self._roles:
            tensors[weight_role] = weight = getattr(self, name)
            _require_device(name, weight, x)
            if _working_dtype(weight) != dtype:
                raise TypeError(f"GroupedMLP: x must have {name}'s dtype, {weight.dtype}, got {x.dtype}")
            bias = getattr(self, f"{name}_bias")
            if bias is not None:
                _require_device(f"{name}_bias", bias, x)
                tensors[bias_role] = bias
        op, own = _op_and_tensors(self.activation)
        for name, tensor in own.items():
            _require_device(f"activation.{name}", tensor, x)
            tensors[PARAMETER + name] = tensor

        tensors["sizes"], tensors["ends"] = groups(sizes, x.shape[0], x.device)
        for role in ("x", "weight", "up_weight", "down"):
            if role in tensors:
                tensors[role] = tensors[role].to(dtype)
        if probs is not None:
            # Its gradient is a sum of two parts, which must not each be rounded to 16 bits.
            tensors["probs"] = probs if probs.dtype == torch.float64 else probs.float()
        return experts(op, tensors, self.recompute)

    def _check_rows(self, x: Tensor, probs: Tensor | None) -> None:
        _require_floats("x", x)
        if x.dim() != 2 or x.shape[1] != self.hidden_size:
            raise ValueError(f"GroupedMLP: x must have shape (rows, {self.hidden_size}), got {tuple(x.shape)}")
        if probs is not None:
            _require_floats("probs", probs)
            _require_device("probs", probs, x)
            rows = x.shape[0]
            if probs.shape[:1] != (rows,) or probs.shape[1:] not in ((), (1,)):
                raise ValueError(
                    f"GroupedMLP: probs must have shape ({rows},) or ({rows}, 1), got {tuple(probs.shape)}"
                )

    def _checked_sizes(self, sizes: Any, x: Tensor) -> Tensor:
        if isinstance(sizes, list | tuple | np.ndarray):
            try:
                sizes = torch.tensor(sizes.copy() if isinstance(sizes, np.ndarray) else sizes, device="cpu")
            except (TypeError, ValueError, RuntimeError) as error:
                raise TypeError(f"GroupedMLP: group_sizes must hold integers: {error}") from error
        if not isinstance(sizes, Tensor):
            raise TypeError(f"GroupedMLP: group_sizes must be a tensor or a list, got {type(sizes).__name__}")
        if sizes.shape != (self.num_experts,):
            raise ValueError(f"GroupedMLP: group_sizes must have shape ({self.num_experts},), got {tuple(sizes.shape)}")
        if sizes.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"GroupedMLP: group_sizes must be int32 or int64, got {sizes.dtype}")
        if sizes.device.type != "cpu":
            _require_device("group_sizes", sizes, x)
        return sizes

    def extra_repr(self) -> str:
        op, _ = _op_and_tensors(self.activation)
        return (
            f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}, activation={op!r}, "
            f"bias={self.down_proj_bias is not None}, packed={self.packed}, recompute={self.recompute}"
        )


def _working_dtype(tensor: Tensor) -> torch.dtype:
    """What autocast makes of a matrix product's operand."""
    kind = tensor.device.type
    if kind in ("cpu", "cuda") and tensor.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def _require_floats(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.dtype not in _FLOATS:
        came = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"GroupedMLP: {name} must be a tensor of float16, bfloat16, float32 or float64, got {came}")


def _require_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"GroupedMLP: {name} must be on x's device, {x.device}, got {tensor.device}")
