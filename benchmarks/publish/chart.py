"""One chart: the main job beside the peers and the limit."""

from pathlib import Path
from typing import Any

from ..harness import OURS
from ..report import Record
from .tables import MAIN_JOB, MAIN_SHAPE, values_of

CAPTION = "Time of SwiGLU in cupy_act and in its peers, against the memory limit"
LABELS = {"liger": "Liger (no scale)", "megatron": "Megatron", "eager": "eager PyTorch", "two steps": "ours, unfused"}
LONGEST_BAR = 3.3  # Times the limit. Eager PyTorch would dwarf the rest.


def _panel(axes: Any, title: str, record: Record, rows: int) -> None:
    values, limit = values_of(record), record["limit"]
    edge = max(LONGEST_BAR * limit, 1.2 * record["value"])
    names = sorted(values, key=lambda name: (name != OURS, values[name]))
    for place, name in enumerate(names):
        value, color = values[name], "#1769aa" if name == OURS else "#c3c9d0"
        axes.barh(place, min(value, edge), 0.7, color=color)
        inside = value > 0.85 * edge
        label = f" {value:,.0f} {'→ ' if value > edge else ''}"
        axes.text(min(value, edge), place, label, va="center", ha="right" if inside else "left")
    axes.axvline(limit, color="#c62828", linestyle="--", linewidth=1)
    axes.text(limit, -0.7, f" limit {limit:,.0f}", color="#c62828", va="center", fontsize=9)
    axes.set_yticks(range(len(names)), [LABELS.get(name, name) for name in names])
    axes.set(xlim=(0, edge), ylim=(rows - 0.5, -1), xticks=[])
    axes.set_title(f"{title}: {record['share']:.0%} of the limit", loc="left", fontsize=10, fontweight="bold")
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: dict[str, Any], path: Path) -> bool:
    """False if none of the main job was measured."""
    from matplotlib.figure import Figure

    records = {record["name"]: record for record in results["cases"] if record["share"]}
    panels = {title: records[name] for title, name in MAIN_JOB.items() if name in records}
    if not panels:
        return False
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    rows = max(len(values_of(record)) for record in panels.values())
    for place, (title, record) in enumerate(panels.items(), 1):
        _panel(figure.add_subplot(2, 2, place), title, record, rows)
    job = f"SwiGLU with a scale per row, {MAIN_SHAPE.replace('x', ' x ')}, bfloat16"
    figure.suptitle(f"{job}, {results['card']}: microseconds, less is better", fontsize=11)
    figure.savefig(path, dpi=110)
    return True
