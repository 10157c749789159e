"""Large shapes through autograd, torch.compile and jax.jit: a bridge may add no kernel, no copy and no memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from .. import autograd, peers, xla
from ..activation import ALIGNED_SHAPES, Call
from ..autograd import Forward, check_step, leaves_of
from ..bench import Bench
from ..harness import OURS, Case, Contender, Target, Trial, at_most, times_fastest_peer

WIDE = Call("swiglu", ALIGNED_SHAPES[0], backward=True, bias=True)
DENSE = Call("swiglu", ALIGNED_SHAPES[3], backward=True, separate=True, row_scale=False)


def _bare(bench: Bench, call: Call) -> Contender:
    """The forward kernel and, for a backward `call`, the explicit backward after it."""

    def prepare() -> Trial:
        arrays = call.arrays(bench)
        forward = replace(call, backward=False).bind({name: array for name, array in arrays.items() if name != "dy"})
        backward = call.bind(arrays) if call.backward else dict
        return Trial(lambda: forward() | backward(), partial(check_step, call, arrays))

    return Contender("bare", prepare, compile_seconds=0.5, compile_key=call)


def _recorded(bench: Bench, call: Call, forward: Forward) -> Contender:
    """A forward call that autograd records."""

    def prepare() -> Trial:
        arrays = call.arrays(bench)
        leaves = leaves_of(arrays)
        return Trial(lambda: {"y": forward(**leaves)}, lambda results: call.check(arrays, {"y": results["y"].detach()}))

    return Contender(OURS, prepare)


def cases(bench: Bench) -> Iterator[Case]:
    def timed(name: str, ours: Contender, rival: Contender, target: Target) -> Case:
        return Case(name, ours, bench.kernel_time, (rival,), (target,), rounds=bench.rounds)

    def beside_bare(way: str, call: Call, ours: Contender) -> Case:
        name = f"{way}/{call.name.replace('bwd', 'fwd+bwd')}"
        return timed(name, ours, _bare(bench, call), times_fastest_peer(1.02))

    def compiled(**arrays):
        return peers.compiled(autograd.swiglu, bench.smoke)(**arrays)

    for call in (WIDE, DENSE):
        yield beside_bare("autograd", call, autograd.step(OURS, bench, call, lambda: autograd.swiglu))
        ours = autograd.step(OURS, bench, call, lambda: compiled, **peers.compiler_warmup(bench, ("compiled", call)))
        yield beside_bare("compiled", call, ours)
    forward = replace(WIDE, backward=False)
    for call in (forward, WIDE, DENSE):
        yield beside_bare("jax.jit", call, xla.jitted(OURS, bench, call, autograd.swiglu))
    grad = partial(xla.jitted, bench=bench, call=WIDE, with_y=False)
    ours, fusion = grad(OURS, forward=autograd.swiglu), grad("xla", forward=partial(xla.plain_gated, "swiglu"))
    yield timed(f"jax.grad/{WIDE.name}", ours, fusion, times_fastest_peer(0.5))

    kept = partial(Case, targets=(at_most(0),), unit="MB")
    yield kept("kept/autograd", _recorded(bench, forward, autograd.swiglu), bench.kept_memory)
    yield kept("kept/compiled", _recorded(bench, forward, compiled), bench.kept_memory)
    yield kept("kept/jax.vjp", xla.residuals(bench, forward, autograd.swiglu), lambda run: run()["megabytes"])
