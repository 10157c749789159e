"""One chart: two models, two layers and two kernels, each beside its peers."""

from pathlib import Path
from typing import Any

from ..harness import OURS
from ..peers import LIGER_TUNING, liger_experts_are_tuned
from ..score import RIVALS, Record, match, peers_of
from .sections import amount
from .selection import CHART

CAPTION = "Time of two models, two layers and two kernels, in cupy_act and in its peers"
LONGEST_BAR = 3  # Times ours. An unfused kernel would dwarf the rest.


def _panel(axes: Any, title: str, record: Record, rows: int) -> None:
    edge, result = LONGEST_BAR * record["value"], match(record)
    bars = [(OURS, record["value"]), *sorted(peers_of(record).items(), key=lambda peer: peer[1])]
    for place, (name, value) in enumerate(bars):
        axes.barh(place, min(value, edge), 0.7, color="#1769aa" if name == OURS else "#c3c9d0")
        label = f" {amount(value, record['unit'])} {'→ ' if value > edge else ''}"
        axes.text(min(value, edge), place, label, va="center", ha="right" if value > 0.8 * edge else "left")
    if record["limit"]:
        axes.axvline(record["limit"], color="#c62828", linestyle="--", linewidth=1)
        axes.text(record["limit"], -0.75, " memory limit", color="#c62828", va="center", fontsize=9)
    axes.set_yticks(range(len(bars)), [RIVALS.get(name, name) for name, _ in bars])
    axes.set(xlim=(0, edge), ylim=(rows - 0.5, -1.1), xticks=[])
    axes.set_title(title + ": a tie" * bool(result and result.outcome == "tie"), loc="left", size=10, weight="bold")
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: dict[str, Any], path: Path) -> bool:
    """False if none of its cases was measured."""
    from matplotlib.figure import Figure

    records = {record["name"]: record for record in results["cases"] if record["value"]}
    panels = {title: records[name] for title, name in CHART.items() if name in records}
    if not panels:
        return False
    figure = Figure(figsize=(11, 6), layout="constrained")
    rows = 1 + max(len(peers_of(record)) for record in panels.values())
    for place, (title, record) in enumerate(panels.items(), 1):
        _panel(figure.add_subplot(3, 2, place), title, record, rows)
    figure.suptitle(f"Time on an {results['card']}. Shorter is better; each panel has its own scale.", fontsize=11)
    if not liger_experts_are_tuned(results.get(LIGER_TUNING)):
        figure.supxlabel("Liger's experts ran without autotuning.", fontsize=9)
    figure.savefig(path, dpi=100)
    return True
