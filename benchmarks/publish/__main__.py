"""Draw docs/benchmark.png and rewrite the figures in README.md and docs/performance.md from a results file."""

import argparse
import json
import re
import sys
from pathlib import Path

from ..report import by_suite, suite_table
from . import chart, sections

ROOT = Path(__file__).parents[2]
PAGES = ("README.md", "docs/performance.md")
MARKED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON that `python -m benchmarks` wrote")
    parser.add_argument("--root", type=Path, default=ROOT, metavar="DIR", help="the checkout to write into")
    parser.add_argument("--show", metavar="SUITE", help="print every case of this suite, and write nothing")
    args = parser.parse_args(argv)
    results = json.loads(args.results.read_text())
    if args.show:
        if args.show not in (suites := by_suite(results["cases"])):
            parser.error(f"no suite {args.show!r} in {args.results}, which has {', '.join(sorted(suites))}")
        print("\n".join(suite_table(args.show, suites[args.show])))
        return
    if results["smoke"] and args.root.resolve() == ROOT.resolve():
        parser.error("a smoke run's figures mean nothing; give another --root to try it")

    texts = sections.of(results)
    drawn = chart.draw(results, args.root / "docs/benchmark.png")
    texts["chart"] = f"![{chart.CAPTION}](docs/benchmark.png)" if drawn else ""
    for page in (args.root / name for name in PAGES):
        text = MARKED.sub(lambda at: f"{at[1]}\n{texts.get(at[2]) or 'Not measured.'}\n\n{at[3]}", page.read_text())
        page.write_text(text)


if __name__ == "__main__":
    main(sys.argv[1:])
