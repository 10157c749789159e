"""From a job, which is one call of a kernel, to its contenders and its cases."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import torch

from . import peers
from .activation import Arrays, Call, Run
from .bench import Bench
from .harness import OURS, Case, Contender, Target, Trial, at_most


class Job(Protocol):
    """Hashable: equal jobs compile the same kernels."""

    name: str
    traffic: int  # Bytes, with each input read once and each result written once.

    def arrays(self, bench: Bench) -> Arrays:
        """The inputs, under the names of the op's arguments."""

    def bind(self, arrays: Arrays) -> Run:
        """This call of cupy_act, on those arrays."""

    def check(self, arrays: Arrays, results: Arrays, peer: bool = False) -> None:
        """Raise if the results are wrong. A peer may round between its steps."""


def contender(name: str, bench: Bench, job: Job, bind: Callable[[Arrays], Run], **warmup: Any) -> Contender:
    def prepare() -> Trial:
        # Detached, as dynamo would guard on the shared buffer behind a view, whose size differs between processes.
        arrays = {key: each.detach() if torch.is_tensor(each) else each for key, each in job.arrays(bench).items()}
        return Trial(bind(arrays), partial(job.check, arrays, peer=name != OURS))

    return Contender(name, prepare, **{"compile_key": job} | warmup)


def preload(bench: Bench) -> None:
    """Makes the context, imports CuPy, and loads the kernels that the checks run."""
    tiny = Call("swiglu", (8, 64), backward=True, bias=True)
    arrays = tiny.arrays(bench)
    tiny.check(arrays, tiny.bind(arrays)())


def ours(bench: Bench, job: Job) -> Contender:
    return contender(OURS, bench, job, job.bind, compile_seconds=0.5, preload=partial(preload, bench))


def torch_compile(bench: Bench, job: Job, formula: Callable[..., Any], *leading: Any, **options: Any) -> Contender:
    """`formula` takes the job's arrays by name."""

    def bind(arrays: Arrays) -> Run:
        return partial(peers.compiled(formula, bench.smoke), *leading, **arrays, **options)

    return contender("torch.compile", bench, job, bind, **peers.compiler_warmup(bench, job))


def gpu_time(
    bench: Bench, name: str, mine: Contender, traffic: int, *targets: Target, rivals: Iterable[Contender] = ()
) -> Case:
    measure = partial(bench.device_time, traffic=traffic)
    return Case(name, mine, measure, tuple(rivals), targets, traffic=traffic or None, rounds=bench.rounds)


def timed(bench: Bench, job: Job, *targets: Target, rivals: Iterable[Contender] = (), name: str = "{}") -> Case:
    """The job's own name takes the place of "{}"."""
    return gpu_time(bench, name.format(job.name), ours(bench, job), job.traffic, *targets, rivals=rivals)


def workspace(bench: Bench, name: str, mine: Contender, megabytes: float) -> Case:
    """The peak of memory that a call takes beyond its results."""
    return Case(name, mine, bench.device_memory, targets=(at_most(megabytes),), unit="MB")
