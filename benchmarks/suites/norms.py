"""The RMS norm and Mamba-2's in bfloat16 at a model's widths, beside F.rms_norm, Liger and fla; and other layouts.

A peer's backward is given the scale of each row that its forward would have saved, where ours computes it again.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import cupy_act as ca

from ..activation import Arrays, Run, bind_op, path
from ..bench import Bench
from ..cases import contender, timed, torch_compile
from ..check import compare, pieces, sample_rows
from ..harness import Case, Contender, Target, at_most, share_of_limit, times_fastest_peer
from ..peers import load, load_fla
from .deltanet import DTYPE, EPS, L2, evaluate, l2_norm

RMS, MAMBA = "rms_norm", "mamba2_norm"
WIDTHS = (1024, 4096, 5120, 16384)
ELEMENTS = 1 << 27


def _rms_norm(x, weight, gate=None):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if gate is not None:
        wide = wide * F.silu(gate.to(wide.dtype))
    return (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight).to(x.dtype)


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
        return path(self.op, "x".join(map(str, self.shape)), "bwd" if self.backward else "fwd", *layout)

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
        return arrays

    def bind(self, arrays: Arrays) -> Run:
        if self.op == MAMBA:
            return bind_op(ca.gated_rms_norm, arrays, gate_before_norm=True)
        return bind_op(getattr(ca, self.op), arrays)

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        def exact(rows: torch.Tensor | slice) -> Arrays:
            part = {name: (array if name == "weight" else array[rows]).double() for name, array in arrays.items()}
            return evaluate(l2_norm if self.op == L2 else _rms_norm, **part)

        sample = sample_rows(len(arrays["x"]), arrays["x"].device)
        for name, expected in exact(sample).items():
            if name == "weight":  # This gradient sums over every row.
                compare(name, results[name], sum(exact(rows)[name] for rows in pieces(arrays["x"])), peer)
            else:
                compare(name, results[name][sample], expected, peer)


def _torch(call: Call, arrays: Arrays) -> Run:
    x, weight, dy = (arrays.get(name) for name in ("x", "weight", "dy"))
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
    load_fla()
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
        return {name: grads[name].view(array.shape) for name, array in arrays.items() if name != "dy"}

    return backward


def _peers(bench: Bench, call: Call) -> Iterator[Contender]:
    if call.transposed:
        yield torch_compile(bench, call, evaluate, _rms_norm)
        return
    if call.op == RMS and not (bench.smoke and call.backward):
        yield contender("eager", bench, call, partial(_torch, call))
    if call.op == RMS and not bench.smoke:  # Triton's kernels cannot run on the CPU.
        yield contender("liger", bench, call, partial(_liger, call), compile_seconds=2.0)
    if not bench.smoke:
        yield contender("fla", bench, call, partial(_fla, call), compile_seconds=2.0, preload=load_fla)


def cases(bench: Bench) -> Iterator[Case]:
    def case(call: Call, *targets: Target) -> Case:
        return timed(bench, call, *targets, rivals=_peers(bench, call))

    tie = times_fastest_peer(1.02)
    for op, width, backward in itertools.product((RMS, MAMBA), WIDTHS, (False, True)):
        yield case(Call(op, width, backward), share_of_limit(0.93), tie)
    for backward in (False, True):
        yield case(Call(MAMBA, 4096, backward, groups=8), share_of_limit(0.93), tie)
    yield from (case(Call(op, 4096, rows=8), tie) for op in (RMS, MAMBA))
    yield timed(bench, Call(L2, 1 << 26, rows=1), at_most(230))
    for width, backward in ((128, False), (4096, False), (4096, True)):
        yield case(Call(RMS, width, backward, transposed=True), share_of_limit(0.85), times_fastest_peer(2))
