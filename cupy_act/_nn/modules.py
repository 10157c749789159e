"""The layers as modules. Old pickles lack any attribute that is added, so give a new one a default on the class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._frameworks.torch import internals
from .._ops.builtin import swiglu
from .._ops.formats import FP8
from .._ops.options import flag, whole_number
from .activation import Activation, op_and_tensors
from .arguments import FLOATS, require_floats, require_fusable
from .fp8 import checked_format
from .functions import AnyActivation, dense_in_fp8, dense_tail, routed_experts, sorted_experts


class _Layer(torch.nn.Module):
    _name: str  # for errors

    def _configure(
        self,
        sizes: tuple[int, int],
        activation: AnyActivation,
        packed: bool,
        recompute: bool,
        dtype: Any,
        experts: int = 0,
    ) -> dict[str, tuple[int, int]]:
        """Checks and sets what all the layers have, and gives each projection's `[out, in]`."""
        name = self._name
        self.hidden_size = whole_number(f"{name}: hidden_size", sizes[0])
        self.intermediate_size = width = whole_number(f"{name}: intermediate_size", sizes[1])
        op, own = op_and_tensors(name, activation)
        self.activation = activation if isinstance(activation, Activation) else op
        self.packed, self.recompute = flag(f"{name}: packed", packed), flag(f"{name}: recompute", recompute)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"{name}: dtype must be one of {FLOATS}, got {dtype!r}")

        first = ["up_proj"]
        if op.is_gated:
            first, width = (["gate_up_proj"], 2 * width) if packed else (["gate_proj", "up_proj"], width)
        require_fusable(name, op)
        # Calling the op on zero rows costs nothing, and raises here if its options or tensors do not fit the sizes.
        stand_ins: dict[str, Any] = {key: np.empty(tensor.shape, np.float32) for key, tensor in own.items()}
        counts = np.zeros(experts, np.int32) if own and experts else None
        op(*[np.empty((0, width), np.float32) for _ in first], group_sizes=counts, **stand_ins)
        return {
            **dict.fromkeys(first, (width, self.hidden_size)),
            "down_proj": (self.hidden_size, self.intermediate_size),
        }

    def _options(self) -> str:
        op, _ = op_and_tensors(self._name, self.activation)
        return f"{self.hidden_size}, {self.intermediate_size}, activation={op!r}"


def _is_plain_linear(module: torch.nn.Module) -> bool:
    """Accelerate's hooks are in no table: they replace the instance's `forward`."""
    is_linear = type(module) is torch.nn.Linear and "forward" not in module.__dict__
    return is_linear and not internals.may_have_hooks(module)


class MLP(_Layer):
    """A dense MLP, down_proj(activation(first projection of x)), for x `[..., hidden_size]`.

    The projections are `torch.nn.Linear` children. The first is `gate_proj` and `up_proj`; or `gate_up_proj` with
    `packed=True`; or `up_proj` alone for a unary activation.

    activation  an op, its name, or an `Activation`, whose tensors train with the layer as `activation.<name>`
    recompute   saves memory: backward computes the activation's output again, so that it need not be kept
    fp8         `FP8(block=128)` or `FP8(block="row")`: every product runs in FP8, in backward too. The weights keep
                their dtype
    """

    _name = "MLP"
    fp8: FP8 | None = None
    gate_up_proj: torch.nn.Linear
    gate_proj: torch.nn.Linear
    up_proj: torch.nn.Linear
    down_proj: torch.nn.Linear

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: AnyActivation = swiglu,
        bias: bool = False,
        packed: bool = False,
        recompute: bool = False,
        fp8: FP8 | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shapes = self._configure((hidden_size, intermediate_size), activation, packed, recompute, dtype)
        if fp8 is not None:
            self.fp8 = checked_format("MLP", fp8, op_and_tensors("MLP", activation)[0], *shapes["down_proj"])
        self._first = tuple(shapes)[:-1]
        for name, (outputs, inputs) in shapes.items():
            self.add_module(name, torch.nn.Linear(inputs, outputs, flag("MLP: bias", bias), device, dtype))

    def forward(self, x: Tensor) -> Tensor:
        if self.fp8 is not None:
            return dense_in_fp8("MLP", x, self.activation, self.recompute, self.fp8, self._weights())
        op, parameters = op_and_tensors("MLP", self.activation)
        require_floats("MLP", "x", x)
        if not x.dim() or x.shape[-1] != self.hidden_size:
            raise ValueError(f"MLP: x must have shape (..., {self.hidden_size}), got {tuple(x.shape)}")
        inputs, down = [getattr(self, name)(x) for name in self._first], self.down_proj
        # Recomputing bypasses the call of down_proj, so it is dropped where that has an adapter or a hook.
        if self.recompute and _is_plain_linear(down):
            return dense_tail(op, inputs, parameters, down.weight, down.bias, recompute=True)
        return down(op(*inputs, **parameters))  # type: ignore[arg-type]

    def _weights(self) -> dict[str, Tensor | None]:
        weights: dict[str, Tensor | None] = {}
        for name in (*self._first, "down_proj"):
            module = getattr(self, name)
            is_linear = type(module).forward is torch.nn.Linear.forward and "forward" not in module.__dict__
            if not is_linear or internals.has_hooks(module):
                raise TypeError(
                    f"MLP: with fp8 the projections are not called, so {name} must be a torch.nn.Linear "
                    "without an adapter or a hook"
                )
            weights[name], weights[f"{name}_bias"] = module.weight, module.bias
        return weights

    def extra_repr(self) -> str:
        return f"{self._options()}, recompute={self.recompute}" + (f", fp8={self.fp8}" if self.fp8 else "")


class _Experts(_Layer):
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
        activation: AnyActivation = swiglu,
        bias: bool = False,
        packed: bool = True,
        recompute: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_experts = experts = whole_number(f"{self._name}: num_experts", num_experts)
        shapes = self._configure((hidden_size, intermediate_size), activation, packed, recompute, dtype, experts)
        has_bias = flag(f"{self._name}: bias", bias)
        self._roles = [(name,) for name in shapes]  # tuples, because older pickles hold more items after the name

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty((experts, *shape), device=device, dtype=dtype))

        for name, shape in shapes.items():
            self.register_parameter(name, parameter(*shape))
            self.register_parameter(f"{name}_bias", parameter(shape[0]) if has_bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises each expert as `torch.nn.Linear` would be."""
        for name, *_ in self._roles:
            weight, bias = getattr(self, name), getattr(self, f"{name}_bias")
            bound = weight.shape[-1] ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                torch.nn.init.uniform_(bias, -bound, bound)

    def _weights(self) -> dict[str, Tensor | None]:
        return {name: getattr(self, name) for role in self._roles for name in (role[0], f"{role[0]}_bias")}

    def extra_repr(self) -> str:
        flags = f"bias={self.down_proj_bias is not None}, packed={self.packed}, recompute={self.recompute}"
        return f"{self.num_experts}, {self._options()}, {flags}"


class GroupedMLP(_Experts):
    """One MLP per expert, on rows that are sorted by expert: probs * down_proj(activation(first projection of x)).

    Weights are `[experts, out, in]`. The first projection is `gate_up_proj`; or `gate_proj` and `up_proj` with
    `packed=False`; or `up_proj` alone for a unary activation.

    activation  an op, its name, or an `Activation`, whose tensors train with the layer as `activation.<name>`
    bias        gives each projection a bias `[experts, out]`, such as `down_proj_bias`
    recompute   saves memory: backward computes the activation's output again, so that it need not be kept
    """

    _name = "GroupedMLP"

    def forward(self, x: Tensor, group_sizes: Tensor | Sequence[int], probs: Tensor | None = None) -> Tensor:
        """x is `[rows, hidden_size]`, and so is the result. `probs` has one value per row.

        Expert e has the next `group_sizes[e]` rows. Rows past the last expert's are never read, and give 0.
        """
        return sorted_experts(self._name, x, group_sizes, probs, self.activation, self.recompute, self._weights())


class MoE(_Experts):
    """A mixture of experts, which is given its router's choices. It has `GroupedMLP`'s arguments and `state_dict`."""

    _name = "MoE"

    def forward(self, x: Tensor, expert_ids: Tensor, probs: Tensor | None) -> Tensor:
        """For each token of x `[..., hidden_size]`, the sum of probs * the expert's MLP over the experts that it chose.

        `expert_ids` and `probs` are `[..., K]`. An id outside 0 to `num_experts` - 1 is dropped. `probs=None` means 1.
        """
        return routed_experts(self._name, x, expert_ids, probs, self.activation, self.recompute, self._weights())
