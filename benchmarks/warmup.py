"""Fills the compilers' disk caches from several processes, all of which end before any timing starts."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from .bench import Bench
from .harness import Case, Contender

WORKER_BYTES = 4 << 30
CONTEXT_BYTES = 1 << 30
SECONDS_WORTH_A_WORKER = 4
TIMEOUT_SECONDS = 120


def _to_compile(cases: list[Case]) -> list[Contender]:
    """Sorted by name, so that a worker's share needs few of the peers' slow imports."""
    contenders = (contender for case in cases for contender in (case.ours, *case.peers) if contender.compile_seconds)
    distinct = {(contender.name, contender.compile_key): contender for contender in contenders}
    return sorted(distinct.values(), key=lambda contender: contender.name)


def share(cases: list[Case], index: int, workers: int) -> list[Contender]:
    """One worker's run of the contenders; all runs cost about the same."""
    contenders = _to_compile(cases)
    total = sum(contender.compile_seconds for contender in contenders)
    mine, before = [], 0.0
    for contender in contenders:
        if int(before * workers / total) == index:
            mine.append(contender)
        before += contender.compile_seconds
    return mine


def work(bench: Bench, cases: list[Case], index: int, workers: int) -> None:
    if not bench.smoke:
        memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        torch.cuda.set_per_process_memory_fraction(min(WORKER_BYTES / memory, 1.0))
    for contender in share(cases, index, workers):
        with contextlib.suppress(Exception):  # The timed run meets the same error and reports it.
            contender.prepare().run()
    if not bench.smoke:
        torch.cuda.synchronize()


def run(bench: Bench, cases: list[Case], jobs: int, argv: list[str], progress: Callable[[str], None]) -> None:
    contenders = _to_compile(cases)
    jobs = min(jobs, int(sum(contender.compile_seconds for contender in contenders) / SECONDS_WORTH_A_WORKER))
    if jobs > 0 and not bench.smoke:
        jobs = min(jobs, torch.cuda.mem_get_info()[0] // (WORKER_BYTES + CONTEXT_BYTES))
    if jobs < 1:
        return
    progress(f"compiling {len(contenders)} calls in {jobs} processes")
    deadline = time.monotonic() + TIMEOUT_SECONDS
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", __package__, *argv, "--worker", str(index), str(jobs)],
            cwd=Path(__file__).parent.parent,
            env=os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for index in range(jobs)
    ]
    try:
        for name, preload in {contender.name: contender.preload for contender in contenders}.items():
            if preload:
                with contextlib.suppress(Exception):  # As in `work`.
                    preload()
                    progress(f"loaded {name}")
        for worker in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(max(deadline - time.monotonic(), 0))
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    progress(f"{sum(worker.returncode == 0 for worker in workers)} of {jobs} processes finished their share")
