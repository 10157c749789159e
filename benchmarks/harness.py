"""What a benchmark is: a case has contenders, one way to measure them, and targets."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

OURS = "cupy_act"
# A card at its power limit runs 15% slower for some tens of milliseconds. Rounds that lie apart are not all hit.
ROUNDS = 3
PAUSE_SECONDS = 0.015
# A peer that takes this long, and three times as long as cupy_act, is not worth a second round.
SLOW_MICROSECONDS = 500


@dataclass(frozen=True)
class Trial:
    """A call with its inputs bound. `check` takes what `run` returned, and raises if that is wrong."""

    run: Callable[[], Any]
    check: Callable[[Any], None]


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[], Trial]  # Lazy, so that listing cases allocates and imports nothing.
    compile_seconds: float = 0.0  # A rough cost of the first call, to share the warm-up out; 0 leaves it out.
    compile_key: Any = None  # Contenders of one name and key compile the same kernels.
    preload: Callable[[], Any] | None = None  # Slow set-up that every process has to repeat.
    helpers: tuple["Contender", ...] = ()  # Never timed: in the warm-up, they share out this one's many kernels.


@dataclass(frozen=True)
class Target:
    """A bound on "value" (in its unit), "share" (of the limit), "ratio" (to the fastest peer) or a peer's name."""

    figure: str
    bound: float
    at_least: bool = False

    def judge(self, figures: dict[str, float | None]) -> dict[str, Any]:
        value = figures.get(self.figure)
        met = None if value is None else value >= self.bound if self.at_least else value <= self.bound
        return {"figure": self.figure, "bound": self.bound, "at_least": self.at_least, "met": met}


def share_of_limit(share: float) -> Target:
    return Target("share", share, at_least=True)


def times_fastest_peer(ratio: float) -> Target:
    return Target("ratio", ratio)


def times_peer(name: str, ratio: float) -> Target:
    return Target(name, ratio)


def at_most(value: float) -> Target:
    return Target("value", value)


def near(microseconds: float) -> Target:
    """Within 5%, or 0.2 microseconds, of a time that is known but not measured here."""
    return at_most(round(max(1.05 * microseconds, microseconds + 0.2), 2))


@dataclass(frozen=True)
class Case:
    name: str
    ours: Contender
    measure: Callable[[Callable[[], Any]], float]  # Of a trial's `run`; less is better.
    peers: tuple[Contender, ...] = ()
    targets: tuple[Target, ...] = ()
    unit: str = "us"
    traffic: int | None = None  # The least bytes moved, for a case in microseconds that memory bounds.
    needs_gpu: bool = True
    rounds: int = 1  # The contenders take turns, and each one's best round counts.
    crew: bool = False  # Timed by the process that compiled it: see crew.py.


def _checked(contender: Contender) -> Trial:
    trial = contender.prepare()
    trial.check(trial.run())
    return trial


def run_contenders(case: Case) -> dict[str, dict[str, Any]]:
    contenders = (case.ours, *case.peers)
    results: dict[str, dict[str, Any]] = {contender.name: {"status": "ok", "rounds": []} for contender in contenders}

    def attempt(name: str, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Exception as error:  # One contender's trouble must not cost the rest of the run.
            status = "not installed" if isinstance(error, ModuleNotFoundError) else "failed"
            results[name] = {"status": status, "error": f"{type(error).__name__}: {error}"}

    def far_behind(name: str) -> bool:
        ours = results[case.ours.name].get("value", math.inf)
        return results[name].get("value", 0) > max(3 * ours, SLOW_MICROSECONDS)

    trials = {contender.name: attempt(contender.name, partial(_checked, contender)) for contender in contenders}
    for index in range(case.rounds):
        if index and case.traffic:
            time.sleep(PAUSE_SECONDS)
        for name in list(trials)[:: -1 if index % 2 else 1]:  # Nobody is always first.
            if results[name]["status"] == "ok" and not far_behind(name):
                value = attempt(name, partial(case.measure, trials[name].run))
                if value is not None:
                    results[name]["rounds"].append(value)
                    results[name]["value"] = min(results[name]["rounds"])
    return results


def run_case(case: Case, bandwidth: float | None) -> dict[str, Any]:
    """Check and measure every contender, and judge the targets. `bandwidth` is in bytes a second."""
    return judge(case, run_contenders(case), bandwidth)


def judge(case: Case, results: dict[str, dict[str, Any]], bandwidth: float | None) -> dict[str, Any]:
    values = {name: result["value"] for name, result in results.items() if result["status"] == "ok"}
    value = values.pop(case.ours.name, None)
    fastest = min(values, key=values.__getitem__, default=None)
    limit = case.traffic / bandwidth * 1e6 if case.traffic and bandwidth else None
    figures = {
        "value": value,
        "share": limit / value if limit and value else None,
        "ratio": value / values[fastest] if value is not None and fastest and values[fastest] else None,
    }
    ratios = {name: value / theirs for name, theirs in values.items() if value is not None and theirs}
    targets = [target.judge(figures | ratios) for target in case.targets]
    return {
        "name": case.name,
        "unit": case.unit,
        "traffic": case.traffic,
        "bandwidth_gb_s": bandwidth / 1e9 if limit else None,
        "limit": limit,
        **figures,
        "fastest_peer": fastest,
        "targets": targets,
        "verdict": "FAILED" if value is None else _verdict([target["met"] for target in targets]),
        "contenders": results,
    }


def _verdict(outcomes: list[bool | None]) -> str:
    if False in outcomes:
        return "MISSED"
    if None in outcomes:
        return "met, no peer" if True in outcomes else "no peer"
    return "met" if outcomes else "no target"
