"""Compares a result with its float64 reference."""

import torch


class WrongResultError(Exception):
    pass


def sample_rows(rows: int, device: torch.device) -> torch.Tensor:
    """The first and last rows and some between, at an odd step so that they fall on every place in a tile."""
    return torch.tensor(sorted({*range(0, rows, rows // 64 | 1), rows - 1}), device=device)


def pieces(array: torch.Tensor) -> list[slice]:
    """Runs of rows, few enough at a time to be summed in float64 without much memory."""
    step = max((1 << 25) // array[0].numel(), 1)
    return [slice(row, row + step) for row in range(0, len(array), step)]


def check_elements(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    """Every element is float32 arithmetic rounded once: what cupy_act promises."""
    relative = max(torch.finfo(got.dtype).eps, 1e-5)
    allowed = relative * expected.abs() + 1e-4 * expected.square().mean().sqrt()
    wrong = int((~(_error(name, got, expected).abs() <= allowed)).sum())  # Negated, so that NaN counts as wrong.
    if wrong:
        raise WrongResultError(f"{wrong} of {got.numel()} checked values of {name} differ from float64")


def check_norm(
    name: str, got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, allowed: float | None = None
) -> None:
    """The result is right as a whole. For peers, which may round to `dtype` between their steps.

    `allowed` is the share of the norm where the steps are coarser than `dtype`.
    """
    error = float(_error(name, got, expected).norm() / expected.norm())
    if not error <= (allowed or max(3 * torch.finfo(dtype).eps, 1e-5)):
        raise WrongResultError(f"{name} differs from float64 by {error:.2g} of its norm")


def compare(name: str, got: torch.Tensor, expected: torch.Tensor, peer: bool, dtype=torch.bfloat16) -> None:
    """`name` is "y", or that of the input whose gradient this is."""
    name = name if name == "y" else f"d{name}"
    if peer:
        check_norm(name, got, expected, dtype)
    else:
        check_elements(name, got, expected)


def _error(name: str, got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    if got.shape != expected.shape:
        raise WrongResultError(f"{name} has shape {tuple(got.shape)}, not {tuple(expected.shape)}")
    return got.double() - expected
