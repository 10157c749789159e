"""Fills the compilers' disk caches from several processes, all of which end before any timing starts."""

import contextlib
import gc
import multiprocessing
import os
import random
import time
from collections.abc import Callable, MutableSequence

import torch

from .bench import Bench
from .harness import OURS, Case, Contender

WORKER_BYTES = 14 << 30  # enough for a whole layer
SECONDS_WORTH_A_WORKER = 1


def _to_compile(cases: list[Case]) -> list[Contender]:
    """Sorted by name, so that a worker's share needs few of the peers' slow imports."""
    timed = (contender for case in cases for contender in (case.ours, *case.peers))
    contenders = (each for contender in timed for each in (contender, *contender.helpers) if each.compile_seconds)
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


def become_worker() -> None:
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    torch.set_num_threads(1)
    gc.freeze()  # Collections then skip, and so do not copy, what came with the fork.


def compile_without_tuning() -> None:
    """Triton's autotuner then launches each configuration once, and saves no choice: the GPU is crowded.

    Each process takes them in an order of its own, so that it finds on disk most of those that the others took.
    """
    from triton.runtime.autotuner import Autotuner

    def shuffled(tuner: Autotuner, arguments: dict) -> list:
        configurations = list(prune(tuner, arguments))
        random.Random().shuffle(configurations)
        return configurations

    def launch_once(tuner: Autotuner, launch: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
        launch()
        return [0.0] * len(quantiles)

    prune, Autotuner.prune_configs, Autotuner.do_bench = Autotuner.prune_configs, shuffled, launch_once
    Autotuner.check_disk_cache = lambda tuner, key, configurations, tune: tune()


def end(workers: list[multiprocessing.Process]) -> None:
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.join(10)


def work(bench: Bench, cases: list[Case], index: int, workers: int, taken: MutableSequence[int]) -> None:
    become_worker()
    if not bench.smoke:
        memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        torch.cuda.set_per_process_memory_fraction(min(WORKER_BYTES / memory, 1.0))
        with contextlib.suppress(ImportError):
            compile_without_tuning()
    everything, mine = _to_compile(cases), share(cases, index, workers)
    # The costs are guesses, so whoever is done helps with what needs no further import.
    loaded = {OURS, *(contender.name for contender in mine)}
    for contender in (*mine, *(each for each in reversed(everything) if each.name in loaded)):
        if not taken[place := everything.index(contender)]:
            taken[place] = 1  # No lock: a race only compiles something twice.
            with contextlib.suppress(Exception):  # The timed run meets the same error and reports it.
                contender.prepare().run()
            torch.cuda.empty_cache()  # All workers share the card.
    if not bench.smoke:
        torch.cuda.synchronize()


def run(bench: Bench, cases: list[Case], jobs: int, seconds: float, progress: Callable[[str], None]) -> None:
    """The workers are forked, to spare each the import of PyTorch. So this process must not have used CUDA yet."""
    contenders = _to_compile(cases)
    jobs = min(jobs, int(sum(contender.compile_seconds for contender in contenders) / SECONDS_WORTH_A_WORKER))
    if jobs < 1:
        return
    progress(f"compiling {len(contenders)} calls in {jobs} processes")
    deadline = time.monotonic() + seconds
    fork = multiprocessing.get_context("fork")
    taken = fork.RawArray("b", len(contenders))
    workers = [fork.Process(target=work, args=(bench, cases, index, jobs, taken)) for index in range(jobs)]
    for worker in workers:
        worker.start()
    try:
        slow = (each for case in cases for each in (case.ours, *case.peers) if each.preload)
        for contender in {(each.name, each.compile_seconds): each for each in slow}.values():
            with contextlib.suppress(Exception):  # As in `work`.
                contender.preload()
                progress(f"loaded {contender.name}")
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))
    finally:
        end(workers)
    progress(f"{sum(worker.exitcode == 0 for worker in workers)} of {jobs} processes finished their share")
