"""Markdown tables of benchmark records, and the rule that calls a case a win, a tie or a loss."""

import re
from typing import NamedTuple

from ..harness import OURS
from ..report import Record, cell, figure, target_text

# Other libraries that do the same job, as the manual names them. Any other contender is a yardstick of our own.
RIVALS = {
    "eager": "eager PyTorch",
    "torch.compile": "torch.compile",
    "liger": "Liger",
    "liger's norms": "Liger's norms",
    "megatron": "Megatron",
    "liger + sum": "Liger and a column sum",
    "liger + product": "Liger and a column sum",
    "megatron + sum": "Megatron and a column sum",
    "megatron + product": "Megatron and a column sum",
    "fla": "fla",
    "xla": "XLA",
    "expression": "plain NumPy",
    "grouped_mm": "stock grouped_mm",
    "batched_mm": "stock batched_mm",
    "torchao": "torchao",
}
TIE, TIE_AT_POWER_LIMIT = 0.02, 0.04
AT_POWER_LIMIT = re.compile(r"models/llama/step(/compiled)?|layers/llama/time|fp8_layers/.*/time")
# Here eager PyTorch is what a user would run. Elsewhere it is a chain of unfused kernels, and beating it shows nothing.
EAGER_IS_A_PEER = ("models/", "host/", "cpu_torch/")


class Match(NamedTuple):
    peer: str
    ratio: float
    outcome: str


def values_of(record: Record) -> dict[str, float]:
    return {name: result["value"] for name, result in record["contenders"].items() if result["status"] == "ok"}


def peers_of(record: Record) -> dict[str, float]:
    """The other libraries, or the yardsticks where there is none."""
    others = {name: value for name, value in values_of(record).items() if name != OURS and value > 0}
    return {name: value for name, value in others.items() if name in RIVALS} or others


def match(record: Record) -> Match | None:
    """Ours against the best peer."""
    name, peers = record["name"], peers_of(record)
    if record["value"] is None or not peers:
        return None
    best = min(peers, key=peers.__getitem__)
    ratio, tie = record["value"] / peers[best], TIE_AT_POWER_LIMIT if AT_POWER_LIMIT.fullmatch(name) else TIE
    outcome = "loss" if ratio > 1 + tie else "win" if ratio < 1 - tie else "tie"
    if outcome == "win" and list(peers) == ["eager"] and not name.startswith(EAGER_IS_A_PEER):
        return None
    return Match(best, ratio, outcome)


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


def is_miss(record: Record) -> bool:
    return record["verdict"] in ("MISSED", "FAILED")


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
        figure(record, "share", "{:.0%}") if (record["traffic"] or 0) >= 100e6 else "-",
    ]


def in_words(titles: dict[str, str], records: dict[str, Record]) -> str:
    """A row for each title whose case was measured."""
    rows = [_in_words(title, records[name]) for title, name in titles.items() if name in records]
    return markdown(["Case", OURS, "Eager PyTorch", "Best other peer", "Ratio", "Share of the limit"], rows)


def _targets(record: Record) -> str:
    if record["verdict"] == "FAILED":
        return "**failed**"
    marks = {True: "{}", False: "**missed {}**", None: "{} (no peer)"}
    return ", ".join(marks[each["met"]].format(target_text(each, record["unit"])) for each in record["targets"]) or "-"


def in_full(records: list[Record]) -> str:
    names = list(dict.fromkeys((OURS, *(name for record in records for name in record["contenders"]))))
    rows = [
        [
            f"`{record['name'].partition('/')[2]}`",
            record["unit"].replace("us", "µs"),
            *(cell(record["contenders"].get(name)) for name in names),
            figure(record, "share", "{:.1%}"),
            f"{result.ratio:.2f}" if (result := match(record)) else "-",
            _targets(record),
        ]
        for record in records
    ]
    return markdown(["Case", "Unit", *names, "Share", "Ratio", "Target"], rows)
