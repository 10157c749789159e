"""The generated parts of the manual, under the names that their markers have, and each suite in full."""

from collections import Counter
from typing import Any

from ..harness import OURS
from ..peers import LIGER_TUNING, liger_experts_are_tuned
from ..report import Record, by_suite
from .selection import TABLES
from .tables import RIVALS, in_full, in_words, is_miss, markdown, match


def _machine(results: dict[str, Any]) -> str:
    records = results["cases"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    text = f"Measured on: {results['card'] or 'a CPU'}, with {versions}."
    if rates := sorted(record["bandwidth_gb_s"] for record in records if record.get("bandwidth_gb_s")):
        text += f" The card's bandwidth was {rates[0]:,.0f} to {rates[-1]:,.0f} GB/s."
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
    counts = len(records), outcomes["win"], outcomes["tie"], outcomes["loss"], sum(map(is_miss, records))
    worst = max(((each.ratio, name) for name, each in matches.items() if each.outcome == "loss"), default=None)
    loss = f"{worst[0]:.2f} times {RIVALS[matches[worst[1]].peer]}" if worst else "-"
    return [f"`{suite}`", *map(str, counts), loss]


def of(results: dict[str, Any]) -> dict[str, str]:
    suites = by_suite(results["cases"])
    measured = {record["name"]: record for record in results["cases"] if record["value"]}
    scores = [_score(suite, records) for suite, records in sorted(suites.items())]
    return {
        **{name: in_full(records) for name, records in suites.items()},
        **{name: in_words(titles, measured) for name, titles in TABLES.items()},
        "machine": _machine(results),
        "ties": markdown(["Suite", "Cases", "Wins", "Ties", "Losses", "Missed targets", "Worst loss"], scores),
    }
