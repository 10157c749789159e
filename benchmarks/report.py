"""The table and the JSON. Both are rewritten as the run goes, so a run that is killed leaves its results."""

import contextlib
import json
import os
import platform
import time
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Any

from .harness import OURS
from .peers import LIGER_TUNING
from .score import Record, match

PACKAGES = ("numpy", "cupy-cuda12x", "cupy-cuda13x", "torch", "triton", "jax", "transformers")
PEER_PACKAGES = ("liger-kernel", "megatron-core", "torchao", "fla-core")
SAVE_SECONDS = 1


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in (*PACKAGES, *PEER_PACKAGES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def by_suite(records: list[Record]) -> dict[str, list[Record]]:
    suites: dict[str, list[Record]] = {}
    for record in records:
        suites.setdefault(record["name"].partition("/")[0], []).append(record)
    return suites


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _as_json(machine: dict[str, Any], records: list[Record]) -> str:
    """A case to a line, for short diffs."""
    cases = ",\n".join(json.dumps(_rounded(record), separators=(",", ":")) for record in records)
    return f'{json.dumps(machine)[:-1]}, "cases": [\n{cases}\n]}}'


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if value < 20 else f"{value:.1f}" if value < 1000 else f"{value:.0f}"


def _figures(record: Record) -> tuple[str, str]:
    """The share of the limit, and the ratio to the best peer."""
    result = match(record)
    return "-" if record["share"] is None else f"{record['share']:.1%}", f"{result.ratio:.3f}x" if result else "-"


def _target_text(target: dict[str, Any], unit: str) -> str:
    bound = target["bound"]
    texts = {"share": f"{bound:.0%}", "ratio": f"{bound:.3g}x", "value": f"{bound:g}{unit}"}
    text = texts.get(target["figure"], f"{bound:.3g}x {target['figure']}")
    return (">=" if target["at_least"] else "<=") + text


def _cell(result: dict[str, Any] | None) -> str:
    if result is None:
        return "-"
    return {"not installed": "n/a", "failed": "failed"}.get(result["status"]) or _number(result["value"])


def summary(record: Record) -> str:
    """One line of progress."""
    if record["value"] is None:
        return f"{record['name']} FAILED {record['contenders'][OURS]['error']}"
    shown = [figure for figure in _figures(record) if figure != "-"]
    return " ".join((record["name"], _number(record["value"]), record["unit"], *shown, record["verdict"]))


def suite_table(suite: str, records: list[Record]) -> list[str]:
    names = list(dict.fromkeys(name for record in records for name in record["contenders"]))
    rows = [[suite, "unit", *names, "limit", "share", "ratio", "target", "verdict"]]
    rows += [
        [
            record["name"].partition("/")[2],
            record["unit"],
            *(_cell(record["contenders"].get(name)) for name in names),
            _number(record["limit"]),
            *_figures(record),
            " ".join(_target_text(target, record["unit"]) for target in record["targets"]) or "-",
            record["verdict"],
        ]
        for record in records
    ]
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    padded = []
    for column in columns:
        pad = str.ljust if column[0] in (suite, "verdict") else str.rjust
        width = max(map(len, column))
        padded.append([pad(cell, width) for cell in column])
    return [" ".join(row).rstrip() for row in zip(*padded, strict=True)]


class Report:
    """With `update`, an earlier run's JSON: its other cases stay, each with the bandwidth of its own run."""

    def __init__(self, folder: Path, names: list[str], smoke: bool, update: Path | None = None) -> None:
        for parent in (folder, *([update.parent] if update else [])):
            parent.mkdir(parents=True, exist_ok=True)
        self.json_path, self.table_path, self.update = folder / "results.json", folder / "results.txt", update
        self.machine: dict[str, Any] = {"card": None, "smoke": smoke, "versions": _versions()}
        self.machine[LIGER_TUNING] = os.environ.get(LIGER_TUNING)
        self._earlier = json.loads(update.read_text()) if update and update.exists() else {**self.machine, "cases": []}
        self._names = names
        self.fresh: dict[str, Record] = {}
        self._saved_at = 0.0

    @property
    def can_update(self) -> bool:
        """Figures from two cards must not share a file."""
        cards = {self.machine["card"], self._earlier["card"]} - {None}
        return len(cards) < 2 and self.machine["smoke"] == self._earlier["smoke"]

    @property
    def records(self) -> list[Record]:
        earlier = {record["name"]: record for record in self._earlier["cases"]} if self.can_update else {}
        return list((earlier | {name: self.fresh[name] for name in self._names if name in self.fresh}).values())

    def add(self, record: Record, card: str | None) -> None:
        self.fresh[record["name"]] = record
        self.machine["card"] = card or self.machine["card"]
        if time.monotonic() > self._saved_at + SAVE_SECONDS:
            self.save()

    def _described(self) -> dict[str, Any]:
        if self.can_update and self._earlier["card"] and not self.machine["card"]:
            return {key: self._earlier[key] for key in self.machine if key in self._earlier}
        return self.machine

    def save(self) -> None:
        document = _as_json(self._described(), self.records)
        files = {self.json_path: document, self.table_path: self.table()}
        for path, text in (files | ({self.update: document} if self.update and self.can_update else {})).items():
            draft = path.with_suffix(".part")
            draft.write_text(text + "\n")
            draft.replace(path)
        self._saved_at = time.monotonic()

    def table(self) -> str:
        suites = by_suite(self.records)
        lines = [line for suite, records in suites.items() for line in (*suite_table(suite, records), "")]
        return "\n".join([*lines, *self._troubles(), *self._footer()])

    def _troubles(self) -> list[str]:
        counts = Counter(
            f"{name} {result['status']}: {result['error'].splitlines()[0][:160]}"
            for record in self.records
            for name, result in record["contenders"].items()
            if result["status"] != "ok"
        )
        return [f"{trouble} (cases: {count})" for trouble, count in counts.items()]

    def _footer(self) -> list[str]:
        machine = self._described()
        place = "Smoke run on the CPU: these figures mean nothing" if machine["smoke"] else machine["card"] or "CPU"
        rates = sorted({round(record["bandwidth_gb_s"]) for record in self.records if record.get("bandwidth_gb_s")})
        limit = f"; the limit is {', '.join(map(str, rates))} GB/s" if rates else ""
        verdicts = Counter(record["verdict"] for record in self.records)
        return [
            "share: the limit's time over ours. ratio: ours over the best other library's, or else a yardstick's.",
            place + limit,
            ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
            "; ".join(f"{verdict}: {count}" for verdict, count in verdicts.items()),
        ]
