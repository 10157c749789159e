"""Check, then time, cupy_act beside its peers and the memory limit; write a table and JSON.

The exit status is 1 if cupy_act failed or gave a wrong result. A missed target or a failing peer is only reported.
"""

import argparse
import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from . import warmup
from .bench import Bench
from .harness import Case, run_case
from .report import Report, describe_machine, summary
from .suites import SUITES

SLOW_PEERS = ("torch.compile", "megatron")  # They take seconds to load, and more for every shape.


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose name matches")
    parser.add_argument("--no-peers", action="store_true", help="time cupy_act alone")
    parser.add_argument("--skip-peer", action="append", default=[], metavar="NAME", help="leave one peer out")
    parser.add_argument("--quick", action="store_true", help=f"leave out {' and '.join(SLOW_PEERS)}")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="for the two files")
    parser.add_argument("--jobs", type=int, metavar="N", help="processes that compile ahead of the timing; 0: none")
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes on the CPU: tests the benchmarks themselves")
    args = parser.parse_args(argv)
    args.skip_peer = [*args.skip_peer, *(SLOW_PEERS if args.quick else ())]

    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"no suite named {', '.join(unknown)}; there are {', '.join(SUITES)}")
    try:
        re.compile(args.only)
    except re.error as error:
        parser.error(f"--only: {error}")
    return args


def select(args: argparse.Namespace, bench: Bench) -> list[Case]:
    cases = []
    for suite in (name for name in SUITES if name in (args.suites or SUITES)):
        for case in SUITES[suite](bench):
            name = f"{suite}/{case.name}"
            peers = () if args.no_peers else tuple(peer for peer in case.peers if peer.name not in args.skip_peer)
            if re.search(args.only, name):
                cases.append(replace(case, name=name, peers=peers))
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
    jobs = args.jobs if args.jobs is not None else (os.cpu_count() or 1) - 1 if on_gpu else 0
    warmup.run(bench, cases, jobs, progress)

    bandwidth = bench.measure_bandwidth() if any(case.traffic for case in cases) else None
    report = Report(args.out, describe_machine(on_gpu, args.smoke, bandwidth))
    for index, case in enumerate(cases, 1):
        record = run_case(case, bandwidth)
        report.add(record)
        progress(f"[{index}/{len(cases)}] {summary(record)}")
    print(report.table())
    progress(f"wrote {report.table_path} and {report.json_path}")
    return int(any(record["verdict"] == "FAILED" for record in report.records))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
