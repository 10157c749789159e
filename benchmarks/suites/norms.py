"""The RMS norm and Mamba-2's in bfloat16 at a model's widths, beside F.rms_norm, Liger and fla; and other layouts.

A peer's backward is given the scale of each row that its forward would have saved, where ours computes it again.
fla's kernels for these norms are not tuned at run time. Its autotuner is cut short all the same, as in `deltanet`.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import cupy_act as ca

from ..activation import Arrays
from ..bench import Bench
from ..check import check_elements, check_norm, sample_rows
from ..harness import OURS, Case, Contender, Target, Trial, at_most, share_of_limit, times_fastest_peer
from ..peers import compiled, compiler_warmup, load
from .deltanet import _evaluate, _load_fla

RMS, MAMBA, L2 = "rms_norm", "mamba2_norm", "l2_norm"
WIDTHS = (1024, 4096, 5120, 16384)
ELEMENTS = 1 << 27
DTYPE = torch.bfloat16
EPS = 1e-6

Run = Callable[[], Arrays]


def _formula(x, gate=None, weight=None):
    """The L2 norm where there is no weight."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if gate is not None:
        wide = wide * F.silu(gate.to(wide.dtype))
    if weight is None:
        return (wide * (wide.square().sum(-1, keepdim=True) + EPS).rsqrt()).to(x.dtype)
    return (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight).to(x.dtype)


def _inputs(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if name != "dy"}


@dataclass(frozen=True)
class Call:
    op: str
    width: int
    backward: bool = False
    rows: int = 0  # Or as many as make ELEMENTS.
    groups: int = 0  # Into which the width is split.
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows or ELEMENTS // self.width, self.width

    @property
    def name(self) -> str:
        layout = self.groups and f"{self.groups}groups", self.transposed and "transposed"
        size = "x".join(map(str, self.shape))
        return "/".join(filter(None, (self.op, size, "bwd" if self.backward else "fwd", *layout)))

    @property
    def traffic(self) -> int:
        """Without the weight."""
        inputs = 2 if self.op == MAMBA else 1
        return self.shape[0] * self.width * DTYPE.itemsize * (inputs * (1 + self.backward) + 1)

    def arrays(self, bench: Bench) -> Arrays:
        rows, width = bench.size(*self.shape)
        arrays = {
            name: bench.random(name, (width, rows), DTYPE).T
            if self.transposed
            else bench.random(name, (rows, width), DTYPE)
            for name in (("x", "gate") if self.op == MAMBA else ("x",))
        }
        if self.backward:
            arrays["dy"] = bench.random("dy", (rows, width), DTYPE)
        if self.op != L2:
            arrays["weight"] = bench.random("weight", (width,), DTYPE) / 4
        if self.groups:
            arrays = {name: array.unflatten(-1, (self.groups, -1)) for name, array in arrays.items()}
        # Detached, as dynamo would guard on the shared buffer behind a view.
        return {name: array.detach() for name, array in arrays.items()}

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        def exact(rows: Any) -> Arrays:
            part = {name: (array if name == "weight" else array[rows]).double() for name, array in arrays.items()}
            return _evaluate(_formula, _inputs(part), part.get("dy"))

        count = len(arrays["x"])
        sample = sample_rows(count, arrays["x"].device)
        expected = exact(sample)
        if "weight" in expected:  # This gradient sums over every row.
            step = max((1 << 24) // self.width, 1)
            expected["weight"] = sum(exact(slice(row, row + step))["weight"] for row in range(0, count, step))
        for name, value in expected.items():
            got, label = (
                results[name] if name == "weight" else results[name][sample],
                "y" if name == "y" else f"d{name}",
            )
            if peer:
                check_norm(label, got, value, DTYPE)
            else:
                check_elements(label, got, value)


def _ours(call: Call, arrays: Arrays) -> Run:
    op = {RMS: ca.rms_norm, MAMBA: ca.gated_rms_norm, L2: ca.l2_norm}[call.op]
    given = arrays | ({"gate_before_norm": True} if call.op == MAMBA else {})

    def backward() -> Arrays:
        grads = op.backward(**given)
        return {name: getattr(grads, name) for name in _inputs(arrays)}

    return backward if call.backward else lambda: {"y": op(**given)}


def _torch(call: Call, arrays: Arrays) -> Run:
    x, weight, dy = (arrays.get(name) for name in ("x", "weight", "dy"))
    if call.op == L2:
        return lambda: {"y": F.normalize(x, dim=-1)}
    shape = list(weight.shape)
    if dy is None:
        return lambda: {"y": F.rms_norm(x, shape, weight, EPS)}
    # The operators behind F.rms_norm on a GPU. Autograd would run them on a stream that the graph does not capture.
    _, scale = torch.ops.aten._fused_rms_norm(x, shape, weight, EPS)
    backward = partial(torch.ops.aten._fused_rms_norm_backward, dy, x, shape, scale, weight, [True, True])
    return lambda: dict(zip(("x", "weight"), backward(), strict=True))


def _liger(call: Call, arrays: Arrays) -> Run:
    ops, x, weight = load("liger_kernel.ops.rms_norm"), arrays["x"], arrays["weight"]
    forward = partial(ops.rms_norm_forward, x, weight, EPS, 0.0, "llama", None)
    if not call.backward:
        return lambda: {"y": forward()[0]}
    _, _, scale, block, warps, casting = forward()
    backward = partial(ops.rms_norm_backward, arrays["dy"], x, weight, scale, 0.0, casting, block, warps, False, None)
    return lambda: dict(zip(("x", "weight"), backward(), strict=True))


def _fla(call: Call, arrays: Arrays) -> Run:
    _load_fla()
    fla, shape = load("fla.modules.norm.layernorm_gated"), arrays["x"].shape
    flat = {name: array.flatten(0 if name == "weight" else 1) for name, array in arrays.items()}
    inputs = flat["x"], flat["weight"], None, EPS
    options = {"z": flat.get("gate"), "group_size": shape[-1], "norm_before_gate": False, "is_rms_norm": True}
    if not call.backward:
        return lambda: {"y": fla.layer_norm_fwd(*inputs, **options)[0].view(shape)}
    _, mean, scale = fla.layer_norm_fwd(*inputs, **options)

    def backward() -> Arrays:
        dx, dweight, _, dgate = fla.layer_norm_bwd(flat["dy"], *inputs, mean, scale, **options)
        grads = {"x": dx, "weight": dweight, "gate": dgate}
        return {name: grads[name].view(array.shape) for name, array in _inputs(arrays).items()}

    return backward


def _contender(name: str, bench: Bench, call: Call, bind: Callable[[Call, Arrays], Run], **warmup: Any) -> Contender:
    def prepare() -> Trial:
        arrays = call.arrays(bench)
        return Trial(bind(call, arrays), partial(call.check, arrays, peer=bind is not _ours))

    return Contender(name, prepare, **{"compile_key": call} | warmup)


def _peers(bench: Bench, call: Call) -> Iterator[Contender]:
    if call.transposed:

        def bind(call: Call, arrays: Arrays) -> Run:
            return partial(compiled(_evaluate, bench.smoke), _formula, _inputs(arrays), arrays.get("dy"))

        yield _contender("torch.compile", bench, call, bind, **compiler_warmup(bench, call))
        return
    if call.op != MAMBA and not (bench.smoke and call.backward):
        yield _contender("eager", bench, call, _torch)
    if call.op == RMS and not bench.smoke:  # Triton's kernels cannot run on the CPU.
        yield _contender("liger", bench, call, _liger, compile_seconds=2.0)
    if call.op != L2 and not bench.smoke:
        yield _contender("fla", bench, call, _fla, compile_seconds=2.0, preload=_load_fla)


def _timed(bench: Bench, call: Call, *targets: Target) -> Case:
    mine = _contender(OURS, bench, call, _ours, compile_seconds=0.5)
    measure = partial(bench.device_time, traffic=call.traffic)
    peers = tuple(_peers(bench, call))
    return Case(call.name, mine, measure, peers, targets, traffic=call.traffic, rounds=bench.rounds)


def cases(bench: Bench) -> Iterator[Case]:
    tie = times_fastest_peer(1.02)
    for op, width, backward in itertools.product((RMS, MAMBA), WIDTHS, (False, True)):
        yield _timed(bench, Call(op, width, backward), share_of_limit(0.93), tie)
    for backward in (False, True):
        yield _timed(bench, Call(MAMBA, 4096, backward, groups=8), share_of_limit(0.93), tie)
    for op in (RMS, MAMBA):
        yield _timed(bench, Call(op, 4096, rows=8), tie)
    yield _timed(bench, Call(L2, 1 << 26, rows=1), at_most(230))
    for width, backward in ((128, False), (4096, False), (4096, True)):
        call = Call(RMS, width, backward, transposed=True)
        yield _timed(bench, call, share_of_limit(0.85), times_fastest_peer(2))
