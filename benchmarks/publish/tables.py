"""Markdown tables of benchmark records: case by case, or condensed to ranges."""

from collections.abc import Callable, Iterable

from ..harness import OURS
from ..report import Record, cell, figure, number, target_text

MAIN_SHAPE = "32768x2048"
MAIN_JOB = {
    "Forward": f"swiglu/{MAIN_SHAPE}/fwd",
    "Backward": f"swiglu/{MAIN_SHAPE}/bwd",
    "Backward with a bias": f"swiglu/{MAIN_SHAPE}/bwd/bias",
    "Forward to FP8": f"fp8/{MAIN_SHAPE}/block128",
}


def values_of(record: Record) -> dict[str, float]:
    return {name: result["value"] for name, result in record["contenders"].items() if result["status"] == "ok"}


def markdown(header: list[str], rows: list[list[str]]) -> str:
    """Without the columns that hold nothing."""
    if not rows:
        return ""
    columns = [column for column in zip(header, *rows, strict=True) if set(column[1:]) - {"-", ""}]
    first, *rest = (f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    return "\n".join([first, "|---" * len(columns) + "|", *rest])


def span(values: Iterable[float | None], show: Callable[[float], str]) -> str:
    known = [value for value in values if value is not None]
    return " to ".join(dict.fromkeys((show(min(known)), show(max(known))))) if known else "-"


def is_miss(record: Record) -> bool:
    return record["verdict"] in ("MISSED", "FAILED")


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
            figure(record, "ratio", "{:.2f}"),
            _targets(record),
        ]
        for record in records
    ]
    return markdown(["Case", "Unit", *names, "Share", "Ratio", "Target"], rows)


def condensed(records: list[Record], group_of: Callable[[Record], str]) -> str:
    """A row to a group, and then each miss."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(group_of(record), []).append(record)
    rows = [
        [
            name,
            str(len(group)),
            # A share means nothing for a case that fits in the cache.
            span((each["share"] for each in group if (each["traffic"] or 0) >= 100e6), "{:.1%}".format),
            span((each["ratio"] for each in group), "{:.2f}".format),
            span((each["value"] for each in group if each["unit"] == "MB"), number),
            str(sum(map(is_miss, group))),
        ]
        for name, group in groups.items()
    ]
    misses = in_full([record for record in records if is_miss(record)])
    return paragraphs(markdown(["Cases", "Count", "Share", "Ratio", "MB", "Missed"], rows), misses)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
