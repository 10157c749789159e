"""Runs cases in several processes: they compile side by side, and take turns on the GPU to check and to time.

One process would spend longer on tracing a torch.compile graph than on timing it, even with every kernel cached.
"""

import contextlib
import fcntl
import multiprocessing
import random
import signal
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest import mock

from cupy_act._cuda.gpu import gpu

from .bench import Bench
from .cases import preload
from .harness import OURS, Case, judge, run_contenders
from .warmup import become_worker, end

INDUCTOR_LAUNCH = "torch._inductor.runtime.triton_heuristics.CachingAutotuner.run"
TURN_SECONDS = 15  # A process that holds the GPU for longer is ended, which frees the lock.


def _silence_rehearsals(bench: Bench) -> None:
    card = gpu(0)
    launch = card.launch
    card.launch = lambda *arguments: None if bench.rehearsing else launch(*arguments)


def rehearse(bench: Bench, case: Case) -> None:
    """Compile a case but launch nothing, as another process may be timing. Inductor then tunes in our own turn."""
    for contender in (case.ours, *case.peers):
        # The turn meets the same error and reports it.
        with contextlib.suppress(Exception), bench.rehearsal(), contextlib.ExitStack() as stack:
            run = contender.prepare().run
            if contender.name == "torch.compile":
                stack.enter_context(mock.patch(INDUCTOR_LAUNCH, lambda *arguments, **keywords: None))
            run()


def _take_turn(bench: Bench, case: Case, lock: Path) -> dict[str, Any]:
    with lock.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        signal.alarm(TURN_SECONDS)
        # The first process to get here measures the limit for all.
        if not (bandwidth := file.read()):
            file.write(bandwidth := repr(bench.measure_bandwidth()))
        results = run_contenders(case)
        signal.alarm(0)
    return judge(case, results, float(bandwidth))


def _work(bench: Bench, cases: list[Case], pipe: Connection, lock: Path) -> None:
    become_worker()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    with contextlib.suppress(Exception):  # As in `rehearse`.
        if not bench.smoke:
            _silence_rehearsals(bench)
        preload(bench)
    while True:
        pipe.send(None)
        case = cases[pipe.recv()]
        rehearse(bench, case)
        pipe.send((_take_turn(bench, case, lock), bench.card))
        bench.release()  # Raises after a fault on the GPU, so that a broken process takes no further case.


def run(bench: Bench, cases: list[Case], jobs: int, seconds: float) -> Iterator[tuple[dict[str, Any], str | None]]:
    """The record and card of each case that ends in time. This process forks, so it must not have used CUDA yet."""
    deadline = time.monotonic() + seconds
    # Shuffled, so that the largest cases do not hold their memory at the same time.
    waiting = random.Random(0).sample(range(len(cases)), len(cases))
    fork = multiprocessing.get_context("fork")
    held: dict[Connection, Case | None] = {}
    with contextlib.ExitStack() as stack:
        lock = Path(stack.enter_context(tempfile.NamedTemporaryFile()).name)
        stack.callback(end, workers := [])
        for _ in range(min(jobs, len(cases))):
            pipe, far_end = fork.Pipe()
            worker = fork.Process(target=_work, args=(bench, cases, far_end, lock))
            worker.start()
            far_end.close()
            workers.append(worker)
            held[stack.enter_context(pipe)] = None
        while held and (waiting or any(held.values())) and (left := deadline - time.monotonic()) > 0:
            for pipe in wait(list(held), left):
                try:
                    if message := pipe.recv():
                        held[pipe] = None
                        yield message
                    elif waiting:
                        pipe.send(waiting[-1])
                        held[pipe] = cases[waiting.pop()]
                except (EOFError, OSError):
                    if case := held.pop(pipe):
                        died = {"status": "failed", "error": "its process crashed, or hung and was ended"}
                        yield judge(case, {OURS: died}, None), None
