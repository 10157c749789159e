"""Check, then time, cupy_act beside its peers and the memory limit; write a table and JSON.

The exit status is 1 if cupy_act failed or gave a wrong result, or if the sweep ran out of time. A missed target or a
failing peer is only reported.
"""

import argparse
import gc
import json
import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from . import crew, warmup
from .bench import Bench
from .harness import Case, run_case
from .report import Report, summary
from .suites import SUITES

MOST_JOBS = 15  # Each holds a CUDA context and a case's arrays.
SLOW_PEERS = ("torch.compile", "megatron", "torchao")  # They take seconds to load, and more for every shape.


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose name matches")
    parser.add_argument("--no-peers", action="store_true", help="time cupy_act alone")
    parser.add_argument("--skip-peer", action="append", default=[], metavar="NAME", help="leave one peer out")
    parser.add_argument("--quick", action="store_true", help=f"leave out {', '.join(SLOW_PEERS)}")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="for the two files")
    parser.add_argument("--jobs", type=int, metavar="N", help="processes that compile ahead of the timing; 0: none")
    parser.add_argument("--update", type=Path, metavar="JSON", help="put the results into this file; its others stay")
    parser.add_argument("--warmup-seconds", type=float, default=300, metavar="S", help="for compiling ahead (300)")
    parser.add_argument("--sweep-seconds", type=float, default=100, metavar="S", help="for the whole sweep (100)")
    parser.add_argument("--missing", action="store_true", help="run what the --update file lacks or has a failure for")
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes on the CPU: tests the benchmarks themselves")
    args = parser.parse_args(argv)
    args.skip_peer = [*args.skip_peer, *(SLOW_PEERS if args.quick else ())]

    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"no suite named {', '.join(unknown)}; there are {', '.join(SUITES)}")
    if args.missing and not args.update:
        parser.error("--missing needs --update")
    try:
        re.compile(args.only)
    except re.error as error:
        parser.error(f"--only: {error}")
    return args


def select(args: argparse.Namespace, bench: Bench) -> list[Case]:
    cases, done = [], set()
    if args.missing and args.update.exists():
        for record in json.loads(args.update.read_text())["cases"]:
            if all(result["status"] != "failed" for result in record["contenders"].values()):
                done.add(record["name"])
    for suite in (name for name in SUITES if name in (args.suites or SUITES)):
        for case in SUITES[suite](bench):
            name = f"{suite}/{case.name}"
            kept = (peer for peer in case.peers if {peer.name, peer.name.split(" + ")[0]}.isdisjoint(args.skip_peer))
            if re.search(args.only, name) and name not in done:
                cases.append(replace(case, name=name, peers=() if args.no_peers else tuple(kept)))
    return cases


def main(argv: list[str]) -> int:
    started = time.perf_counter()
    args = parse(argv)
    bench = Bench(smoke=args.smoke)
    cases = select(args, bench)
    if not cases:
        sys.exit(f"No case matches {args.only!r}; --list shows them all.")
    if args.list:
        print("\n".join(case.name for case in cases))
        return 0

    def progress(message: str) -> None:
        print(f"{time.perf_counter() - started:5.1f}s {message}", file=sys.stderr, flush=True)

    on_gpu = not args.smoke and any(case.needs_gpu for case in cases)
    if on_gpu and not torch.cuda.device_count():  # Unlike is_available(), it leaves CUDA fit for a fork.
        sys.exit(
            "PyTorch sees no GPU. Without one, run `python -m benchmarks numpy` or `python -m benchmarks --smoke`."
        )
    jobs = args.jobs if args.jobs is not None else min(os.cpu_count() or 1, MOST_JOBS + 1) - 1 if on_gpu else 0
    report, count = Report(args.out, [case.name for case in cases], args.smoke, args.update), len(cases)

    def add(record: dict, card: str | None) -> None:
        report.add(record, card)
        progress(f"[{len(report.fresh)}/{count}] {summary(record)}")

    theirs = [case for case in cases if case.crew and jobs]
    mine = [case for case in cases if not (case.crew and jobs)]
    try:
        for record, card in crew.run(bench, theirs, jobs, args.sweep_seconds):
            add(record, card)
        report.save()
        warmup.run(bench, mine, jobs, args.warmup_seconds, progress)
        bandwidth = bench.measure_bandwidth() if any(case.traffic for case in mine) else None
        gc.freeze()  # Else every full collection walks all that the peers imported.
        cases.clear()
        while mine:  # A case that has run is let go, and with it the layers and models that it built.
            case = mine.pop(0)
            add(run_case(case, bandwidth), bench.card if on_gpu else None)
            if on_gpu and mine and mine[0].name.split("/")[0] != case.name.split("/")[0]:
                del case
                bench.release()
    finally:
        gc.unfreeze()
        report.save()
    print(report.table())
    progress(f"wrote {report.table_path} and {report.json_path}")
    if not report.can_update:
        progress(f"left {args.update} as it was: it is from another card")
    if left := count - len(report.fresh):
        progress(f"{left} cases of the sweep did not run; --update with --missing adds them")
    return int(left > 0 or any(record["verdict"] == "FAILED" for record in report.fresh.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
