"""The generated parts of the manual, under the names that their markers have."""

from collections import Counter
from typing import Any

from ..harness import OURS
from ..peers import LIGER_TUNING, liger_experts_are_tuned
from ..report import by_suite
from ..score import RIVALS, Record, match, peers_of
from .selection import TABLES


def amount(value: float, unit: str) -> str:
    """To three digits, in the unit that keeps it short."""
    if value >= 1000 and unit in ("us", "MB"):
        value, unit = value / 1000, {"us": "ms", "MB": "GB"}[unit]
    return f"{value:.{(value < 100) + (value < 10)}f} {unit.replace('us', 'µs')}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    """Without the columns that hold nothing."""
    if not rows:
        return ""
    columns = [column for column in zip(header, *rows, strict=True) if set(column[1:]) - {"-", ""}]
    first, *rest = (f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    return "\n".join([first, "|---" * len(columns) + "|", *rest])


def _in_words(title: str, record: Record) -> list[str]:
    unit, peers, result = record["unit"], peers_of(record), match(record)
    eager = peers.pop("eager", None)
    best = min(peers, key=peers.__getitem__, default=None)
    return [
        title,
        amount(record["value"], unit),
        amount(eager, unit) if eager else "-",
        f"{amount(peers[best], unit)} ({RIVALS.get(best, best)})" if best else "-",
        f"{result.ratio:.2f}, a {result.outcome}".removesuffix(", a win") if result else "-",
        # A share means nothing for a case that fits in the cache.
        f"{record['share']:.0%}" if (record["traffic"] or 0) >= 100e6 else "-",
    ]


def in_words(titles: dict[str, str], records: dict[str, Record]) -> str:
    """A row for each title whose case was measured."""
    rows = [_in_words(title, records[name]) for title, name in titles.items() if name in records]
    return markdown(["Case", OURS, "Eager PyTorch", "Best other peer", "Ratio", "Share of the limit"], rows)


def _machine(results: dict[str, Any]) -> str:
    records = results["cases"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    text = f"Measured on: {results['card'] or 'a CPU'}, with {versions}."
    if rates := sorted(record["bandwidth_gb_s"] for record in records if record.get("bandwidth_gb_s")):
        ends = dict.fromkeys(f"{rate:,.0f}" for rate in (rates[0], rates[-1]))
        text += f" The card's bandwidth was {' to '.join(ends)} GB/s."
    if not liger_experts_are_tuned(results.get(LIGER_TUNING)):
        text += " Liger's experts ran without autotuning."
    absent = Counter(
        f"{name} ({result['status']})"
        for record in records
        for name, result in record["contenders"].items()
        if name != OURS and result["status"] != "ok"
    )
    if absent:
        text += f" Peers without a figure: {', '.join(f'{name} in {n} cases' for name, n in absent.items())}."
    return text


def _score(suite: str, records: list[Record]) -> list[str]:
    matches = {record["name"]: each for record in records if (each := match(record)) and each.peer in RIVALS}
    outcomes = Counter(each.outcome for each in matches.values())
    misses = sum(record["verdict"] in ("MISSED", "FAILED") for record in records)
    counts = len(records), outcomes["win"], outcomes["tie"], outcomes["loss"], misses
    worst = max(((each.ratio, name) for name, each in matches.items() if each.outcome == "loss"), default=None)
    loss = f"{worst[0]:.2f} times {RIVALS[matches[worst[1]].peer]}" if worst else "-"
    return [f"`{suite}`", *map(str, counts), loss]


def of(results: dict[str, Any]) -> dict[str, str]:
    measured = {record["name"]: record for record in results["cases"] if record["value"]}
    scores = [_score(suite, records) for suite, records in sorted(by_suite(results["cases"]).items())]
    return {
        **{name: in_words(titles, measured) for name, titles in TABLES.items()},
        "machine": _machine(results),
        "ties": markdown(["Suite", "Cases", "Wins", "Ties", "Losses", "Missed targets", "Worst loss"], scores),
    }
