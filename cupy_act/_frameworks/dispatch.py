"""The way from an op into x's framework."""

from .registry import RUNNERS, Arrays, runner_of


def run(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    """Runs the call with this text on `arrays`, and gives its results by name.

    `outs` has the caller's buffers for some of the results. Those are filled, and the others are allocated.
    """
    x = arrays["x"]
    return (RUNNERS.get(type(x)) or runner_of(x))(call, arrays, outs)


def _run_traced(call: str, arrays: Arrays, outs: Arrays) -> Arrays:
    from .torch import traced

    return traced.run(call, arrays, outs)


run._torchdynamo_inline = _run_traced  # type: ignore[attr-defined]  # what Dynamo traces in `run`'s place
