"""The table and the JSON. Both are rewritten after every case, so a run that is killed leaves its results."""

import json
import platform
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .harness import OURS

Record = dict[str, Any]

PACKAGES = ("numpy", "cupy-cuda12x", "cupy-cuda13x", "torch", "triton", "liger-kernel", "megatron-core", "jax")


def describe_machine(on_gpu: bool, smoke: bool, bandwidth: float | None) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return {
        "card": torch.cuda.get_device_name() if on_gpu else None,
        "smoke": smoke,
        "bandwidth_gb_s": bandwidth and bandwidth / 1e9,
        "versions": versions,
    }


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if value < 20 else f"{value:.1f}" if value < 1000 else f"{value:.0f}"


def _figure(record: Record, name: str, template: str) -> str:
    return "-" if record[name] is None else template.format(record[name])


def _target(target: dict[str, Any], unit: str) -> str:
    bound = target["bound"]
    text = {"share": f"{bound:.0%}", "ratio": f"{bound:g}x", "value": f"{bound:g}{unit}"}[target["figure"]]
    return (">=" if target["at_least"] else "<=") + text


def _cell(result: dict[str, Any] | None) -> str:
    if result is None:
        return "-"
    return {"not installed": "n/a", "failed": "failed"}.get(result["status"]) or _number(result["value"])


def summary(record: Record) -> str:
    """One line of progress."""
    if record["value"] is None:
        return f"{record['name']} FAILED {record['contenders'][OURS]['error']}"
    figures = (_figure(record, "share", "{:.1%}"), _figure(record, "ratio", "{:.3f}x"))
    shown = [figure for figure in figures if figure != "-"]
    return " ".join((record["name"], _number(record["value"]), record["unit"], *shown, record["verdict"]))


def _suite_table(suite: str, records: list[Record]) -> list[str]:
    names = list(dict.fromkeys(name for record in records for name in record["contenders"]))
    rows = [[suite, "unit", *names, "limit", "share", "ratio", "target", "verdict"]]
    rows += [
        [
            record["name"].partition("/")[2],
            record["unit"],
            *(_cell(record["contenders"].get(name)) for name in names),
            _number(record["limit"]),
            _figure(record, "share", "{:.1%}"),
            _figure(record, "ratio", "{:.3f}"),
            " ".join(_target(target, record["unit"]) for target in record["targets"]) or "-",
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
    def __init__(self, folder: Path, machine: dict[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.json_path, self.table_path = folder / "results.json", folder / "results.txt"
        self.machine = machine
        self.records: list[Record] = []

    def add(self, record: Record) -> None:
        self.records.append(record)
        document = json.dumps({**self.machine, "cases": self.records})
        for path, text in ((self.json_path, document), (self.table_path, self.table())):
            draft = path.with_suffix(".part")
            draft.write_text(text + "\n")
            draft.replace(path)

    def table(self) -> str:
        suites: dict[str, list[Record]] = {}
        for record in self.records:
            suites.setdefault(record["name"].partition("/")[0], []).append(record)
        lines = [line for suite, records in suites.items() for line in (*_suite_table(suite, records), "")]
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
        machine = self.machine
        place = "Smoke run on the CPU: these figures mean nothing" if machine["smoke"] else machine["card"] or "CPU"
        limit = f"; the limit is {machine['bandwidth_gb_s']:.0f} GB/s" if machine["bandwidth_gb_s"] else ""
        verdicts = Counter(record["verdict"] for record in self.records)
        return [
            "share: the limit's time over ours. ratio: ours over the fastest peer's.",
            place + limit,
            ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
            "; ".join(f"{verdict}: {count}" for verdict, count in verdicts.items()),
        ]
