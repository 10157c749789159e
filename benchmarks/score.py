"""The rule that calls a case a win, a tie or a loss."""

import re
from typing import Any, NamedTuple

from .harness import OURS

Record = dict[str, Any]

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
# On the host and the CPU, eager PyTorch is hard to beat. On a GPU it is a chain of unfused kernels, and a weak peer.
EAGER_IS_A_PEER = ("host/", "cpu_torch/")


class Match(NamedTuple):
    peer: str
    ratio: float
    outcome: str


def peers_of(record: Record) -> dict[str, float]:
    """The other libraries, or the yardsticks where there is none."""
    others = {name: each["value"] for name, each in record["contenders"].items() if name != OURS and each.get("value")}
    return {name: value for name, value in others.items() if name in RIVALS} or others


def match(record: Record) -> Match | None:
    """Ours against the best peer. None if there is nothing to compare, or if we only beat eager PyTorch on a GPU."""
    name, peers = record["name"], peers_of(record)
    if record["value"] is None or not peers:
        return None
    best = min(peers, key=peers.__getitem__)
    ratio, tie = record["value"] / peers[best], TIE_AT_POWER_LIMIT if AT_POWER_LIMIT.fullmatch(name) else TIE
    outcome = "loss" if ratio > 1 + tie else "win" if ratio < 1 - tie else "tie"
    if outcome == "win" and list(peers) == ["eager"] and not name.startswith(EAGER_IS_A_PEER):
        return None
    return Match(best, ratio, outcome)
