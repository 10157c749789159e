"""`patch` and `unpatch`. PyTorch is imported only when one of them is called.

To *read* a module is to run its `forward` on stand-ins for tensors, and to record what it does. The result is a
*reading*: a generated function that checks all that the `forward` looked at (the *guards*), and then calls our ops.
"""

from collections.abc import Iterable
from typing import Any

from .report import KINDS, Report


def patch(model: Any, *, only: str | Iterable[str] = KINDS) -> Report:
    """Makes a `torch.nn.Module` use the fused ops, in place. What it computes stays the same, up to rounding.

    Each module's formula is read from its `forward`. One that cannot be read is left as it is.
    `only` names the kinds of module to fuse, among "mlp", "experts", "norm" and "conv".

    The report's `fused` and `skipped` map a module's qualified name to its op, or to the reason why it was left.
    """
    kinds = tuple(only) if isinstance(only, Iterable) and not isinstance(only, str) else (only,)
    for kind in kinds:
        if not isinstance(kind, str):
            raise TypeError(f"patch: only must hold strings, got {type(kind).__name__}")
        if kind not in KINDS:
            raise ValueError(f"patch: only must pick among {', '.join(KINDS)}; got {kind!r}")
    from .model import patch_model

    return patch_model(model, kinds)


def unpatch(model: Any) -> None:
    """Gives every module of `model` its own `forward` back."""
    from .model import unpatch_model

    unpatch_model(model)
