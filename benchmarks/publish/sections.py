"""The generated parts of the manual, under the names that their markers have."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from ..harness import OURS
from ..report import Record, by_suite, figure, number
from .tables import MAIN_JOB, MAIN_SHAPE, condensed, in_full, is_miss, markdown, paragraphs, span, values_of

# Other libraries that do the same job. The remaining contenders are yardsticks, such as our own bare kernel.
RIVALS = (
    "eager",
    "torch.compile",
    "liger",
    "liger's norms",
    "megatron",
    "fla",
    "xla",
    "expression",
    "grouped_mm",
    "batched_mm",
    "torchao",
)
TIE = 0.02
LARGE = 200e6
LAYOUT = re.compile(r"separate|interleave\d+|limit")


class Match(NamedTuple):
    record: Record
    rival: str
    ratio: float

    @property
    def outcome(self) -> str:
        return "lose" if self.ratio > 1 + TIE else "win" if self.ratio < 1 - TIE else "tie"


def _match(record: Record) -> Match | None:
    rivals = {name: value for name, value in values_of(record).items() if name in RIVALS and value > 0}
    if record["value"] is None or not rivals:
        return None
    best = min(rivals, key=rivals.__getitem__)
    return Match(record, best, record["value"] / rivals[best])


def _matches(records: list[Record]) -> list[Match]:
    return [match for match in map(_match, records) if match]


def _kind(record: Record) -> str:
    parts = record["name"].split("/")
    return "forward" if "bwd" not in parts else "backward with a bias" if "bias" in parts else "backward"


def _layout_group(record: Record) -> str | None:
    options = LAYOUT.findall(record["name"])
    return f"{_kind(record)}, {options[0].replace('limit', 'packed and clamped')}" if options else None


def _fp8_group(record: Record) -> str | None:
    has_share = any(target["figure"] == "share" for target in record["targets"])
    return "memory" if record["name"].endswith("/memory") else record["name"].split("/", 2)[2] if has_share else None


def _catalogue_group(record: Record) -> str:
    return f"{_kind(record)}, {'without' if 'noscale' in record['name'] else 'with'} `row_scale`"


def _sweep_group(record: Record) -> str:
    first = record["name"].split("/")[1]
    if first in ("scaling", "workspace", "draw"):
        return {"scaling": "ten times the rows", "workspace": "workspace", "draw": "drawn at random"}[first]
    kind = "FP8" if first == "fp8" else "DeltaNet" if record["name"].endswith("tokens") else _kind(record)
    if re.search("transposed|float64", record["name"]):
        return "transposed or float64"
    return f"{kind}, {'200 MB or more' if record['traffic'] >= LARGE else 'smaller'}"


GROUPS: dict[str, Callable[[Record], str | None]] = {
    "swiglu": _layout_group,
    "catalogue": _catalogue_group,
    "fp8": _fp8_group,
    "memory": _kind,
    "sweep": _sweep_group,
}


def _suite(name: str, records: list[Record]) -> str:
    group_of = GROUPS.get(name, lambda record: None)
    grouped = sorted((record for record in records if group_of(record)), key=group_of)
    rates = span((record.get("bandwidth_gb_s") for record in records), "{:,.0f}".format)
    return paragraphs(
        in_full([record for record in records if not group_of(record)]),
        condensed(grouped, group_of),
        f"The limit in this run: {rates} GB/s." if rates != "-" else "",
    )


def _machine(results: dict[str, Any]) -> str:
    records = results["cases"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    absent = Counter(
        f"{name} ({result['status']})"
        for record in records
        for name, result in record["contenders"].items()
        if name != OURS and result["status"] != "ok"
    )
    judged = [record for record in records if record["targets"]]
    return paragraphs(
        f"Measured on: {results['card'] or 'a CPU'}, with {versions}.",
        f"Cases: {len(records)}. With a target: {len(judged)}. Missed or failed: {sum(map(is_miss, records))}.",
        absent and f"Peers without a figure: {', '.join(f'{name} in {n} cases' for name, n in absent.items())}.",
    )


def _ties(suites: dict[str, list[Record]]) -> str:
    counts, losses = [], []
    for suite, records in suites.items():
        matches = _matches(records)
        outcomes = Counter(match.outcome for match in matches)
        tied = ", ".join(sorted({match.rival for match in matches if match.outcome == "tie"}))
        if matches:
            counts.append([suite, *(str(outcomes[each]) for each in ("win", "tie", "lose")), tied or "-"])
        losses += [match for match in matches if match.outcome == "lose"]
    rows = [
        [f"`{record['name']}`", f"{number(record['value'])} {record['unit'].replace('us', 'µs')}", rival, f"{by:.2f}"]
        for record, rival, by in sorted(losses, key=lambda match: -match.ratio)
    ]
    return paragraphs(
        markdown(["Suite", "Wins", "Ties", "Losses", "Tied with"], counts),
        markdown(["Loss", OURS, "To", "Ratio"], rows),
    )


def _headline(results: dict[str, Any]) -> str:
    records = {record["name"]: record for record in results["cases"] if record["value"]}
    jobs = MAIN_JOB | {
        "DeltaNet's convolution, backward": "deltanet/causal_conv1d/bwd",
        "`GroupedMLP` at gpt-oss's size, forward and backward": "experts/layer/time",
        "Qwen3-30B-A3B's experts on one token, eager": "layers/qwen3_moe/1tokens/eager",
        "Qwen3-30B-A3B's experts with routing, forward and backward": "layers/qwen3_moe/time",
        "gpt-oss's experts, likewise": "layers/gpt_oss/time",
        "Llama-8B's MLP in FP8 with blocks, beside bfloat16": "fp8_layers/block128/bfloat16/time",
        "An eager training step at Llama-8B's width, four layers, after `ca.patch`": "models/llama/step",
        "The same for Qwen3-30B-A3B": "models/qwen3_moe/step",
        "The same for gpt-oss": "models/gpt_oss/step",
        "Host time of a small call": "host/forward",
    }
    rows = []
    for title, record in ((title, records[name]) for title, name in jobs.items() if name in records):
        match = _match(record)
        rival = f"{number(values_of(record)[match.rival])} ({match.rival})" if match else "-"
        rows.append([title, number(record["value"]), figure(record, "share", "{:.0%}"), rival])
    shape = MAIN_SHAPE.replace("x", " x ")
    return rows and paragraphs(
        f"{results['card']}, bfloat16, microseconds. The main job is SwiGLU with a scale per row, giving {shape}.",
        markdown(["", OURS, "Share of the limit", "Fastest peer"], rows),
    )


def _short_of_a_win(suites: dict[str, list[Record]]) -> str:
    lines = []
    for suite, label in (("swiglu", "SwiGLU"), ("deltanet", "DeltaNet ops"), ("sweep", "The sweep over shapes")):
        if matches := _matches(suites.get(suite, [])):
            counts = Counter(match.outcome for match in matches)
            lines.append(f"- {label}, {len(matches)} comparisons: {counts['tie']} tied, {counts['lose']} lost.")
    everything = _matches([record for records in suites.values() for record in records])
    losses = sorted((match for match in everything if match.outcome == "lose"), key=lambda match: -match.ratio)
    if losses:
        worst = "; ".join(f"`{record['name']}`, {by:.2f} times {rival}" for record, rival, by in losses[:3])
        lines.append(f"- The largest losses, of {len(losses)} in all suites: {worst}.")
    return "\n".join(lines)


def of(results: dict[str, Any]) -> dict[str, str]:
    suites = by_suite(results["cases"])
    return {name: _suite(name, records) for name, records in suites.items()} | {
        "machine": _machine(results),
        "ties": _ties(suites),
        "headline": _headline(results),
        "short_of_a_win": _short_of_a_win(suites),
    }
