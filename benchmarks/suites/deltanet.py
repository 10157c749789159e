"""The ops around Gated DeltaNet in bfloat16, beside fla and torch.compile: speed, slices of a projection, memory."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import cupy_act as ca

from ..activation import Arrays, Run, bind_op, path
from ..bench import Bench
from ..cases import contender, ours, timed, torch_compile, workspace
from ..check import compare, sample_rows
from ..harness import OURS, Case, Contender, at_most, share_of_limit, times_fastest_peer
from ..peers import load, load_fla

CONV, L2, GATED, DECAY = "causal_conv1d", "l2_norm", "gated_rms_norm", "decay_gate"
BATCH, TOKENS, COLUMNS, TAPS = 2, 8192, 8192, 4  # For the norms that is 2^20 heads of 128.
SEQUENCE_ENDS = (0.003, 0.06, 0.19, 0.2, 0.37, 0.61, 0.83, 1)  # Uneven, and on no tile's edge.
DTYPE = torch.bfloat16
EPS = 1e-6


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _conv(x, weight, bias):
    padded = F.pad(_wide(x), (0, 0, TAPS - 1, 0))
    return F.silu(sum(padded[:, tap : tap + x.shape[1]] * weight[:, tap] for tap in range(TAPS)) + bias).to(x.dtype)


def _packed_conv(x, weight, bias, lengths):
    return torch.cat([_conv(sequence, weight, bias) for sequence in x.split(lengths, 1)], 1)


def l2_norm(x):
    wide = _wide(x)
    return (wide * (wide.square().sum(-1, keepdim=True) + EPS).rsqrt()).to(x.dtype)


def _gated_norm(x, gate, weight):
    wide = _wide(x)
    return (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight * F.silu(_wide(gate))).to(x.dtype)


def _decay(x, a_log, dt_bias):
    steps = F.softplus(_wide(x) + dt_bias).unflatten(-1, (len(a_log), -1))
    return (-a_log.exp()[:, None] * steps).flatten(-2)


FORMULAS = {CONV: _conv, L2: l2_norm, GATED: _gated_norm, DECAY: _decay}


def evaluate(formula: Callable[..., Any], /, dy: torch.Tensor | None = None, **inputs: torch.Tensor) -> Arrays:
    """y; or with a dy, the inputs' gradients."""
    if dy is None:
        return {"y": formula(**inputs)}
    _, pull_back = torch.func.vjp(lambda arrays: formula(**arrays), inputs)
    return pull_back(dy)[0]


def some_channels(name: str, array: torch.Tensor) -> torch.Tensor:
    """Of any array of the convolution."""
    axis = 0 if name in ("weight", "bias") else 2
    return array.index_select(axis, sample_rows(array.shape[axis], array.device))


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
        width, direction = self.op != CONV and self.width, "bwd" if self.backward else "fwd"
        return path(self.op, width, direction, self.packed and "packed", self.sliced and "sliced")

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
        return arrays

    def bind(self, arrays: Arrays) -> Run:
        return bind_op(getattr(ca, self.op), arrays)

    def _sample(self, name: str, array: torch.Tensor) -> torch.Tensor:
        """A part that can be computed on its own: some channels, the last two heads, or some tokens."""
        if self.op == CONV:
            return some_channels(name, array)
        if self.op == DECAY:
            return array[-2:] if name == "a_log" else array[..., -2 * self.width :]
        return array if name == "weight" else array[:, sample_rows(array.shape[1], array.device)]

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        formula = FORMULAS[self.op]
        if self.packed:
            formula = partial(_packed_conv, lengths=arrays["cu_seqlens"].diff().tolist())
        part = {name: self._sample(name, array).double() for name, array in arrays.items() if name != "cu_seqlens"}
        expected = evaluate(formula, **part)
        if self.op == GATED and self.backward:  # This gradient sums over every token.
            pieces = zip(*(arrays[name].split(1024, 1) for name in ("dy", "x", "gate")), strict=True)
            expected["weight"] = sum((dy * _gated_norm(x.double(), gate, 1)).sum((0, 1, 2)) for dy, x, gate in pieces)
        for name, value in expected.items():
            compare(name, self._sample(name, results[name].detach()), value, peer)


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


def _recorded(bind: Callable[[Arrays], Run], arrays: Arrays) -> Run:
    """On inputs that need their gradients, so that autograd keeps what backward would use."""
    return bind({name: array.detach().requires_grad_() for name, array in arrays.items()})


def _fla(bench: Bench, call: Call, recorded: bool = False) -> tuple[Contender, ...]:
    def bind(arrays: Arrays) -> Run:
        load_fla()
        return {CONV: _fla_conv, L2: _fla_l2_norm, GATED: _fla_gated_norm, DECAY: _fla_decay}[call.op](**arrays)

    binding = partial(_recorded, bind) if recorded else bind
    peer = contender("fla", bench, call, binding, compile_seconds=12.0, preload=load_fla)
    return () if bench.smoke else (peer,)  # Its Triton kernels cannot run on the CPU.


def compiled_peer(bench: Bench, call: Call) -> Contender:
    return torch_compile(bench, call, evaluate, FORMULAS[call.op])


def cases(bench: Bench) -> Iterator[Case]:
    def beside_fla(call: Call, share: float, *ratio: float) -> Case:
        return timed(bench, call, share_of_limit(share), *map(times_fastest_peer, ratio), rivals=_fla(bench, call))

    yield from (beside_fla(Call(CONV, packed=packed), 0.88) for packed in (False, True))
    yield beside_fla(Call(CONV, backward=True), 0.75, 0.333)
    yield beside_fla(Call(CONV, backward=True, packed=True), 0.75)
    # fla tunes anew for each width, which takes seconds.
    for (op, width), backward in itertools.product(((L2, 128), (L2, 256), (GATED, 64), (GATED, 128)), (False, True)):
        yield beside_fla(Call(op, backward, width), 0.93, 1.02)
    yield from (beside_fla(Call(DECAY, backward), 0.88) for backward in (False, True))

    for call in itertools.starmap(Call, itertools.product(FORMULAS, (False, True))):
        # A case of its own, as the ratios above are to fla alone.
        yield timed(bench, call, rivals=[compiled_peer(bench, call)], name="{}/compile")
        contiguous = replace(ours(bench, call), name="contiguous", compile_seconds=0.0)
        yield timed(bench, replace(call, sliced=True), times_fastest_peer(1.05), rivals=[contiguous])
    for call in map(Call, FORMULAS):
        yield workspace(bench, f"{call.name}/sliced/copied", ours(bench, replace(call, sliced=True)), 0)
        mine, rivals = contender(OURS, bench, call, partial(_recorded, call.bind)), _fla(bench, call, recorded=True)
        yield Case(f"{call.name}/kept", mine, bench.kept_memory, rivals, (at_most(0),), unit="MB")
