"""The causal convolution."""

from collections.abc import Sequence
from typing import Any, Literal

from .._core.results import Grads
from .._families.conv import ConvForward
from .._frameworks import constant, run
from .builtin import silu
from .fixed import FixedOp, activation_fields, activation_text, with_given
from .op import Op
from .options import flag, one_of


def _conv_call(
    name: str,
    /,
    activation: str | None,
    return_history: Any,
    has_buffer: bool = False,
    detach_history: Any = True,
    order: Any = "C",
    pool: str | None = None,
) -> str:
    """The text of the forward call.

    `has_buffer` says that `history_out` was given. In a call with slots, `pool` names the argument that stands for the
    pool: "history", or "history_out" if there is no history to read.
    """
    wants_history = flag(f"{name}: return_history", return_history) or has_buffer
    return ConvForward(
        name=name,
        history_length=0 if wants_history else None,
        detach_history=flag(f"{name}: detach_history", detach_history),
        order=one_of("C", "K")(f"{name}: order", order),
        pooled=pool is not None,
        reads_history=pool != "history_out",
        **activation_fields(name, activation),
    ).text


class CausalConv1d(FixedOp):
    """y[t] = activation(bias + sum over i of weight[:, i] * x[t - K + 1 + i]), for each channel on its own.

    x               [B, S, D], with any strides
    weight, bias    [D, K] or [D, 1, K], with K from 1 to 8; [D]
    activation      a unary op, or None
    cu_seqlens      [sequences + 1] offsets, rising from 0, of sequences packed into B = 1; later tokens are padding
    sequence_ids    [B, S]; a token sees only earlier tokens with its own id, and a negative id is padding
    history         [sequences, L, D] with L >= K - 1, newest last: x before each sequence, which is 0 without it
    history_out     receives each sequence's last L inputs; it may be `history` itself
    return_history  return y and that new history
    detach_history  False lets the returned history carry a gradient
    slots           [sequences] each one's row in `history` and `history_out`, which may then have any number of
                    rows; a negative slot is padding
    has_history     [sequences] bools; where false, the history counts as zeros
    rewind          [sequences] how many of the history's newest entries are dropped first
    order           "K" gives y and dx the order of x's axes in memory
    """

    name = "causal_conv1d"

    def __call__(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        activation: Op | str | None = silu,
        cu_seqlens: Any = None,
        history: Any = None,
        history_out: Any = None,
        return_history: bool = False,
        slots: Any = None,
        has_history: Any = None,
        rewind: Any = None,
        sequence_ids: Any = None,
        detach_history: bool = True,
        order: Literal["C", "K"] = "C",
        out: Any = None,
    ) -> Any:
        # A decoding step is bound by the host, so an argument that is not used must cost next to nothing.
        options: dict[str, Any] = {
            "activation": activation_text(self.name, activation),
            "return_history": return_history,
        }
        arrays, outs = {"x": x, "weight": weight}, {} if out is None else {"y": out}
        if history_out is not None:
            options["has_buffer"], outs["history_out"] = True, history_out
        if detach_history is not True or type(order) is not str or order != "C":
            options["detach_history"], options["order"] = detach_history, order
        if slots is not None:
            options["pool"] = "history_out" if history is None else "history"
            history = history_out if history is None else history
        with_given(arrays, bias=bias, cu_seqlens=cu_seqlens, history=history)
        if not (slots is None and has_history is None and rewind is None and sequence_ids is None):
            with_given(arrays, slots=slots, has_history=has_history, rewind=rewind, sequence_ids=sequence_ids)
        results = run(constant(_conv_call, self.name, options), arrays, outs)
        return (results["y"], results["history_out"]) if return_history else results["y"]

    def backward(
        self,
        dy: Any,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        activation: Op | str | None = silu,
        cu_seqlens: Any = None,
        history: Any = None,
        return_history: bool = False,
        slots: Any = None,
        has_history: Any = None,
        rewind: Any = None,
        sequence_ids: Any = None,
        detach_history: bool = True,
        order: Literal["C", "K"] = "C",
        dhistory_out: Any = None,
        wrt: Sequence[str] | None = None,
        return_output: bool = False,
        out: Grads | None = None,
    ) -> Grads:
        """The gradients of x, weight, bias and history.

        `dhistory_out` is the gradient of the returned history, if it carries one. `slots` is refused.
        """
        options: dict[str, Any] = {
            "activation": activation_text(self.name, activation),
            "return_history": return_history,
        }
        if detach_history is not True or type(order) is not str or order != "C" or slots is not None:
            options.update(detach_history=detach_history, order=order, pool=None if slots is None else "history")
        arrays = with_given({"x": x, "dy": dy, "weight": weight}, bias=bias, cu_seqlens=cu_seqlens, history=history)
        if not (has_history is None and rewind is None and sequence_ids is None and dhistory_out is None):
            with_given(
                arrays, has_history=has_history, rewind=rewind, sequence_ids=sequence_ids, dhistory_out=dhistory_out
            )
        return self._backward(constant(_conv_call, self.name, options), arrays, wrt, return_output, out)


causal_conv1d = CausalConv1d()
