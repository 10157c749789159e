"""What all backward calls share: a gradient is described like its input."""

from collections.abc import Sequence

from .._core.arrays import Spec, Specs
from .._core.family import Axes, Family


def gradient_specs(
    family: Family, inputs: Specs, differentiable: Sequence[str], wrt: Sequence[str] | None, y: Spec | None
) -> dict[str, Spec]:
    present = [name for name in differentiable if name in inputs]
    for name in wrt or ():
        if name not in present:
            raise ValueError(f"{family.name}: wrt must name arrays that have a gradient, {present} here, got {name!r}")
    results = {f"d{name}": inputs[name] for name in present if wrt is None or name in wrt}
    return results if y is None else {**results, "y": y}


def gradient_axes(forward: Axes) -> Axes:
    return Axes(
        {**forward.labels, **{f"d{name}": labels for name, labels in forward.labels.items()}},
        forward.whole,
        {**forward.shapes, **{f"d{name}": shape for name, shape in forward.shapes.items()}},
        forward.batched | {f"d{name}" for name in forward.batched},
    )
