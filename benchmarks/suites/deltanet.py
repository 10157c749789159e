"""The ops around Gated DeltaNet in bfloat16, beside fla and torch.compile: speed, slices of a projection, memory."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

import cupy_act as ca

from ..activation import Arrays
from ..bench import Bench
from ..check import check_elements, check_norm, sample_rows
from ..harness import OURS, Case, Contender, Target, Trial, at_most, share_of_limit, times_fastest_peer
from ..peers import compiled, compiler_warmup, load

CONV, L2, GATED, DECAY = "causal_conv1d", "l2_norm", "gated_rms_norm", "decay_gate"
BATCH, TOKENS, COLUMNS, TAPS = 2, 8192, 8192, 4  # For the norms that is 2^20 heads of 128.
SEQUENCE_ENDS = (0.003, 0.06, 0.19, 0.2, 0.37, 0.61, 0.83, 1)  # Uneven, and on no tile's edge.
DTYPE = torch.bfloat16
EPS = 1e-6

Run = Callable[[], Arrays]


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _conv(x, weight, bias):
    padded = F.pad(_wide(x), (0, 0, TAPS - 1, 0))
    return F.silu(sum(padded[:, tap : tap + x.shape[1]] * weight[:, tap] for tap in range(TAPS)) + bias).to(x.dtype)


def _packed_conv(x, weight, bias, lengths):
    return torch.cat([_conv(sequence, weight, bias) for sequence in x.split(lengths, 1)], 1)


def _l2_norm(x):
    wide = _wide(x)
    return (wide * (wide.square().sum(-1, keepdim=True) + EPS).rsqrt()).to(x.dtype)


def _gated_norm(x, gate, weight):
    wide = _wide(x)
    return (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight * F.silu(_wide(gate))).to(x.dtype)


def _decay(x, a_log, dt_bias):
    steps = F.softplus(_wide(x) + dt_bias).unflatten(-1, (len(a_log), -1))
    return (-a_log.exp()[:, None] * steps).flatten(-2)


FORMULAS = {CONV: _conv, L2: _l2_norm, GATED: _gated_norm, DECAY: _decay}


def _evaluate(formula: Callable[..., Any], inputs: Arrays, dy: torch.Tensor | None) -> Arrays:
    if dy is None:
        return {"y": formula(**inputs)}
    _, pull_back = torch.func.vjp(lambda arrays: formula(**arrays), inputs)
    return pull_back(dy)[0]


def _inputs(arrays: Arrays) -> Arrays:
    """Those with a gradient."""
    return {name: array for name, array in arrays.items() if name not in ("dy", "cu_seqlens")}


@dataclass(frozen=True)
class Call:
    op: str
    backward: bool = False
    width: int = 128  # Of a head.
    packed: bool = False
    sliced: bool = False
    tokens: int = TOKENS
    all_columns: int = COLUMNS

    @property
    def name(self) -> str:
        width = self.op != CONV and str(self.width)
        parts = (self.op, width, "bwd" if self.backward else "fwd", self.packed and "packed", self.sliced and "sliced")
        return "/".join(filter(None, parts))

    @property
    def traffic(self) -> int:
        """Without the parameters, which are under a thousandth of it."""
        read = DTYPE.itemsize * (2 if self.op == GATED else 1)
        y = 4 if self.op == DECAY else DTYPE.itemsize
        return BATCH * self.tokens * self.columns * (read * (2 if self.backward else 1) + y)

    @property
    def columns(self) -> int:
        # Qwen3-Next's 32 heads, with GDN2's gates.
        return 32 * self.width if self.op == DECAY else self.all_columns

    def arrays(self, bench: Bench) -> Arrays:
        tokens, columns = (9, 2 * self.width) if bench.smoke else (self.tokens, self.columns)
        shape = (1, BATCH * tokens, columns) if self.packed else (BATCH, tokens, columns)
        names = ("x", "gate") if self.op == GATED else ("x",)
        if self.sliced:
            projection = bench.random("projection", (tokens, BATCH, 2 * columns + 64), DTYPE)
            arrays = dict(zip(names, projection.transpose(0, 1).split(columns, -1), strict=False))
        else:
            arrays = {name: bench.random(name, shape, DTYPE) for name in names}
        if self.backward:
            arrays["dy"] = bench.random("dy", shape, torch.float32 if self.op == DECAY else DTYPE)
        if self.op in (L2, GATED):
            arrays = {name: array.unflatten(-1, (-1, self.width)) for name, array in arrays.items()}
        parameters = {
            CONV: {"weight": (columns, TAPS), "bias": (columns,)},
            GATED: {"weight": (self.width,)},
            DECAY: {"a_log": (columns // self.width,), "dt_bias": (columns,)},
        }
        for name, size in parameters.get(self.op, {}).items():
            arrays[name] = bench.random(name, size, torch.float32 if self.op == DECAY else DTYPE) / 4
        if self.packed:
            offsets = sorted({0, *(math.ceil(end * shape[1]) for end in SEQUENCE_ENDS)})
            arrays["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32, device=bench.device)
        # Detached, as dynamo would guard on the shared buffer behind a view.
        return {name: array.detach() for name, array in arrays.items()}

    def _sample(self, name: str, array: torch.Tensor) -> torch.Tensor:
        """A part that can be computed on its own: some channels, the last two heads, or some tokens."""
        if self.op == CONV:
            axis = 0 if name in ("weight", "bias") else 2
            return array.index_select(axis, sample_rows(array.shape[axis], array.device))
        if self.op == DECAY:
            return array[-2:] if name == "a_log" else array[..., -2 * self.width :]
        return array if name == "weight" else array[:, sample_rows(array.shape[1], array.device)]

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        formula = FORMULAS[self.op]
        if self.packed:
            formula = partial(_packed_conv, lengths=arrays["cu_seqlens"].diff().tolist())
        inputs = {name: self._sample(name, array).double() for name, array in _inputs(arrays).items()}
        expected = _evaluate(formula, inputs, self._sample("dy", arrays["dy"]).double() if self.backward else None)
        if self.op == GATED and self.backward:  # This gradient sums over every token.
            pieces = zip(*(arrays[name].split(1024, 1) for name in ("dy", "x", "gate")), strict=True)
            expected["weight"] = sum((dy * _gated_norm(x.double(), gate, 1)).sum((0, 1, 2)) for dy, x, gate in pieces)
        for name, value in expected.items():
            got, label = self._sample(name, results[name].detach()), name if name == "y" else f"d{name}"
            if peer:
                check_norm(label, got, value, DTYPE)
            else:
                check_elements(label, got, value)


def _bind_ours(call: Call, arrays: Arrays) -> Run:
    op, names = getattr(ca, call.op), list(_inputs(arrays))

    def backward() -> Arrays:
        grads = op.backward(**arrays)
        return {name: getattr(grads, name) for name in names}

    return backward if call.backward else lambda: {"y": op(**arrays)}


@cache
def _load_fla() -> None:
    # What the warm-up's processes tune, they tune on a crowded GPU: keep their kernels but not their choices.
    os.environ["FLA_CACHE_RESULTS"] = "0"
    load("fla.modules")
    # Every configuration is still tried. Triton would spend an eighth of a second on each of some 300.
    brief = partial(load("triton.testing").do_bench, warmup=1, rep=3)
    load("triton.runtime").driver.active.get_benchmarker = lambda: brief


def _fla_conv(x, weight, bias, dy=None, cu_seqlens=None) -> Run:
    fla = load("fla.modules.causal_conv1d")
    options = {"weight": weight, "bias": bias, "activation": "silu"}
    if cu_seqlens is not None:  # Made ahead, as it reads the offsets on the host.
        chunks = load("fla.ops.utils").prepare_chunk_indices(cu_seqlens, 64)
        options |= {"cu_seqlens": cu_seqlens, "chunk_indices": chunks}
    if dy is None:
        return lambda: {"y": fla.causal_conv1d(x, **options)[0]}
    return lambda: dict(zip(("x", "weight", "bias"), fla.causal_conv1d_bwd(x, dy, None, **options), strict=False))


def _fla_l2_norm(x, dy=None) -> Run:
    fla = load("fla.modules.norm.l2norm")
    if dy is None:
        return lambda: {"y": fla.l2norm(x, EPS)}
    # What its forward would have saved; to call that would tune a second kernel.
    scale = (torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).square() + EPS).rsqrt()
    y = (x * scale[..., None]).to(x.dtype)
    return lambda: {"x": fla.l2norm_bwd(y, scale, dy, EPS)}


def _fla_gated_norm(x, gate, weight, dy=None) -> Run:
    fla = load("fla.modules.norm.fused_norm_gate")
    if dy is None:
        return lambda: {"y": fla.rms_norm_gated(x, gate, weight, None, eps=EPS)}
    scale = (torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).square() / len(weight) + EPS).rsqrt().flatten()
    rows = [array.flatten(0, -2) for array in (dy, x, gate)]

    def backward() -> Arrays:
        dx, dgate, dweight, *_ = fla.layer_norm_gated_bwd(*rows, weight, None, eps=EPS, rstd=scale, is_rms_norm=True)
        return {"x": dx.view_as(x), "gate": dgate.view_as(x), "weight": dweight}

    return backward


def _fla_decay(x, a_log, dt_bias, dy=None) -> Run:
    fla = load("fla.ops.kda.gate")
    heads = x.unflatten(-1, (len(a_log), -1))
    if dy is None:
        return lambda: {"y": fla.fused_kda_gate(heads, a_log, dt_bias).flatten(-2)}

    def backward() -> Arrays:
        dx, da_log, ddt_bias = fla.kda_gate_bwd(heads, a_log, dt_bias, dy.view_as(heads))
        return {"x": dx.flatten(-2), "a_log": da_log, "dt_bias": ddt_bias}

    return backward


def _bind_fla(call: Call, arrays: Arrays) -> Run:
    _load_fla()
    return {CONV: _fla_conv, L2: _fla_l2_norm, GATED: _fla_gated_norm, DECAY: _fla_decay}[call.op](**arrays)


def _contender(
    name: str, bench: Bench, call: Call, bind: Callable[[Call, Arrays], Run], grad: bool = False, **warmup: Any
) -> Contender:
    def prepare() -> Trial:
        arrays = call.arrays(bench)
        leaves = {key: array.detach().requires_grad_(grad) for key, array in _inputs(arrays).items()}
        return Trial(bind(call, arrays | leaves), partial(call.check, arrays, peer=bind is not _bind_ours))

    return Contender(name, prepare, **{"compile_key": call} | warmup)


def ours(bench: Bench, call: Call, grad: bool = False) -> Contender:
    return _contender(OURS, bench, call, _bind_ours, grad, compile_seconds=2.0)


def _fla(bench: Bench, call: Call, grad: bool = False) -> tuple[Contender, ...]:
    if bench.smoke:
        return ()  # Its Triton kernels cannot run on the CPU.
    return (_contender("fla", bench, call, _bind_fla, grad, compile_seconds=12.0, preload=_load_fla),)


def torch_compile(bench: Bench, call: Call) -> Contender:
    def bind(call: Call, arrays: Arrays) -> Run:
        return partial(compiled(_evaluate, bench.smoke), FORMULAS[call.op], _inputs(arrays), arrays.get("dy"))

    return _contender("torch.compile", bench, call, bind, **compiler_warmup(bench, call))


def _timed(bench: Bench, call: Call, peers: tuple[Contender, ...], *targets: Target, suffix: str = "") -> Case:
    measure = partial(bench.device_time, traffic=call.traffic)
    mine = ours(bench, call)
    return Case(call.name + suffix, mine, measure, peers, targets, traffic=call.traffic, rounds=bench.rounds)


def _speed(bench: Bench) -> Iterator[Case]:
    for packed in (False, True):
        call = Call(CONV, packed=packed)
        yield _timed(bench, call, _fla(bench, call), share_of_limit(0.88))
    call = Call(CONV, backward=True)
    yield _timed(bench, call, _fla(bench, call), share_of_limit(0.75), times_fastest_peer(0.333))
    call = replace(call, packed=True)
    yield _timed(bench, call, _fla(bench, call), share_of_limit(0.75))
    for op, width, backward in itertools.product((L2, GATED), (64, 128, 256), (False, True)):
        call = Call(op, backward, width)
        yield _timed(bench, call, _fla(bench, call), share_of_limit(0.93), times_fastest_peer(1.02))
    for backward in (False, True):
        call = Call(DECAY, backward)
        yield _timed(bench, call, _fla(bench, call), share_of_limit(0.88))


def cases(bench: Bench) -> Iterator[Case]:
    yield from _speed(bench)
    calls = [Call(op, backward) for op in FORMULAS for backward in (False, True)]
    for call in calls:  # Cases of their own, as the ratios above are to fla alone.
        yield _timed(bench, call, (torch_compile(bench, call),), suffix="/compile")
    for call in calls:
        contiguous = replace(ours(bench, call), name="contiguous", compile_seconds=0.0)
        yield _timed(bench, replace(call, sliced=True), (contiguous,), times_fastest_peer(1.05))
    for op in FORMULAS:
        call, sliced, nothing = Call(op), Call(op, sliced=True), (at_most(0),)
        yield Case(f"{sliced.name}/copied", ours(bench, sliced), bench.device_memory, targets=nothing, unit="MB")
        peers = _fla(bench, call, grad=True)
        yield Case(f"{call.name}/kept", ours(bench, call, grad=True), bench.kept_memory, peers, nothing, unit="MB")
