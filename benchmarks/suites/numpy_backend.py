"""float32 SwiGLU on NumPy arrays: time beside the plain expression, and temporaries."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from ..activation import Arrays, Call
from ..bench import Bench
from ..harness import OURS, Case, Contender, Trial, at_most, times_fastest_peer
from ..measure import host_extra_megabytes

TIMED_SHAPES = ((16, 14336), (512, 768), (4096, 2048))
# At each of these a single float32 temporary of y's size is over the bound.
MEMORY_SHAPES = ((8448, 2048), (1, 17 << 20), (17 << 18, 4))


def _expression(arrays: Arrays) -> Arrays:
    a, u = np.split(arrays["x"], 2, axis=-1)
    y = a / (1 + np.exp(-a)) * u
    return {"y": y * arrays["row_scale"][:, None] if "row_scale" in arrays else y}


def _contender(name: str, bench: Bench, call: Call) -> Contender:
    def prepare() -> Trial:
        tensors = call.arrays(bench, "cpu")
        arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
        run = call.bind(arrays) if name == OURS else partial(_expression, arrays)
        return Trial(run, partial(call.check, tensors))

    return Contender(name, prepare)


def cases(bench: Bench) -> Iterator[Case]:
    case = partial(Case, needs_gpu=False)
    swiglu = partial(Call, "swiglu", dtype=torch.float32)
    for call in (swiglu(shape, row_scale=row_scale) for shape in TIMED_SHAPES for row_scale in (True, False)):
        ours, plain = _contender(OURS, bench, call), _contender("expression", bench, call)
        yield case(f"time/{call.name}", ours, bench.wall_time, (plain,), (times_fastest_peer(1),))
    for call in (*map(swiglu, MEMORY_SHAPES), swiglu(MEMORY_SHAPES[0], backward=True)):
        ours = _contender(OURS, bench, call)
        yield case(f"temporaries/{call.name}", ours, host_extra_megabytes, targets=(at_most(64),), unit="MB")
