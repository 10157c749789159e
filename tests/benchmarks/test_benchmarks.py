"""The benchmarks' own code, run by `--smoke` at tiny sizes on the CPU."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import cupy_act as ca
from benchmarks import __main__ as cli
from benchmarks import crew, peers, warmup
from benchmarks.activation import Call
from benchmarks.bench import Bench
from benchmarks.cases import contender, timed
from benchmarks.check import WrongResultError
from benchmarks.harness import OURS, Case, Contender, Trial, at_most, run_case, share_of_limit, times_fastest_peer
from benchmarks.publish import __main__ as publish
from benchmarks.publish import sections, selection
from benchmarks.report import Report, suite_table, summary
from benchmarks.suites import SUITES, scaling, sweep, swiglu

ROOT = Path(__file__).parents[2]
BENCH = Bench(smoke=True)
BACKWARD = Call("swiglu", (6, 64), backward=True, bias=True)
# Their Triton kernels cannot run on the CPU.
SKIP_GPU_PEERS = ["--skip-peer", "liger", "--skip-peer", "liger's norms", "--skip-peer", "megatron"]


def read_cases(folder):
    return json.loads((folder / "results.json").read_text())["cases"]


def constant(name, value):
    return Contender(name, lambda: Trial(lambda: value, lambda result: None))


@pytest.mark.parametrize("suite", SUITES)
def test_every_case_runs_and_passes_its_check(suite, tmp_path):
    assert cli.main([suite, "--smoke", "--out", str(tmp_path), *SKIP_GPU_PEERS]) == 0
    cases = read_cases(tmp_path)
    assert len({case["name"] for case in cases}) == len(list(SUITES[suite](BENCH)))
    assert [result for case in cases for result in case["contenders"].values() if result["status"] != "ok"] == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["results.json", "results.txt"]
    assert f"| `{suite}` | {len(cases)} |" in sections.of(json.loads((tmp_path / "results.json").read_text()))["ties"]


def test_command_line_with_a_warm_up(tmp_path):
    options = ["swiglu", "--smoke", "--no-peers", "--only", "x2048/", "--jobs", "1", "--out", str(tmp_path)]
    command = [sys.executable, "-m", "benchmarks", *options]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "1 of 1 processes finished" in process.stderr
    assert process.stdout == (tmp_path / "results.txt").read_text()
    assert all("x2048/" in case["name"] and list(case["contenders"]) == [OURS] for case in read_cases(tmp_path))


@pytest.mark.parametrize("options", [["nonsense"], ["--only", "("], ["--only", "nonsense"]])
def test_bad_arguments_are_refused(options):
    with pytest.raises(SystemExit) as error:
        cli.main([*options, "--smoke"])
    assert error.value.code


def test_a_wrong_result_fails_the_run_and_is_not_timed(monkeypatch, tmp_path):
    monkeypatch.setattr(ca, "swiglu", ca.quick_geglu)
    assert cli.main(["swiglu", "--smoke", "--no-peers", "--only", "16x14336", "--out", str(tmp_path)]) == 1
    for case in read_cases(tmp_path):
        assert (case["verdict"], case["value"]) == ("FAILED", None)
        assert "WrongResultError" in case["contenders"][OURS]["error"]


@pytest.mark.parametrize("peer", [False, True])
@pytest.mark.parametrize("fault", [1e4, torch.nan])
@pytest.mark.parametrize("name", ["x", "bias", "row_scale"])
def test_the_check_sees_one_wrong_value_in_any_result(name, fault, peer):
    arrays = BACKWARD.arrays(BENCH)
    results = BACKWARD.bind(arrays)()
    BACKWARD.check(arrays, results, peer=peer)
    results[name].view(-1)[-1] = fault
    with pytest.raises(WrongResultError, match=f"d{name}"):
        BACKWARD.check(arrays, results, peer=peer)


@pytest.mark.parametrize("op", ["gelu", "swiglu"])
@pytest.mark.parametrize("backward", [False, True])
def test_traffic_is_the_inputs_and_the_results(op, backward):
    call = replace(BACKWARD, op=op, backward=backward)
    arrays = call.arrays(BENCH)
    assert call.traffic == sum(array.nbytes for array in (*arrays.values(), *call.bind(arrays)().values()))


def test_missing_and_failing_peers_are_reported(monkeypatch):
    monkeypatch.setattr(peers, "LIGER", "a_peer_that_is_not_installed")
    rivals = (swiglu.liger(BENCH, BACKWARD), Contender("broken", lambda: 1 / 0), constant("eager", 1))
    record = run_case(timed(BENCH, BACKWARD, rivals=rivals), bandwidth=1e9)
    statuses = {name: result["status"] for name, result in record["contenders"].items()}
    assert statuses == {OURS: "ok", "liger": "not installed", "broken": "failed", "eager": "ok"}


@pytest.mark.parametrize("how", ["sum", "product"])
def test_a_column_sum_after_a_peer_is_checked(how):
    call = replace(BACKWARD, bias=False)
    peer = contender("liger", BENCH, call, lambda arrays: partial(peers.swiglu_backward, **arrays))
    trial = swiglu.with_column_sum(BENCH, peer, how).prepare()
    trial.check(results := trial.run())
    with pytest.raises(WrongResultError, match="dbias"):
        trial.check(results | {"bias": -results["bias"]})


@pytest.mark.parametrize(("setting", "helpers"), [("1", 10), ("0", 0)])
def test_the_environment_decides_whether_liger_tunes(setting, helpers, monkeypatch, tmp_path):
    monkeypatch.setenv(peers.LIGER_TUNING, setting)
    for suite in ("layers", "models"):
        shared = warmup.share(list(SUITES[suite](BENCH)), 0, 1)
        assert sum(each.name == "liger" and isinstance(each.compile_key, int) for each in shared) == helpers
    assert Report(tmp_path, [], smoke=True).machine[peers.LIGER_TUNING] == setting


@pytest.mark.parametrize(
    ("target", "rivals", "verdict"),
    [
        (share_of_limit(0.89), (), "met"),
        (share_of_limit(0.91), (), "MISSED"),
        (times_fastest_peer(1.02), (99, 200), "met"),
        (times_fastest_peer(1.02), (200, 97), "MISSED"),
        (times_fastest_peer(1.02), (), "no peer"),
        (at_most(100), (), "met"),
        (at_most(99), (), "MISSED"),
    ],
)
def test_verdicts(target, rivals, verdict):
    contenders = tuple(constant(f"peer {value}", value) for value in rivals)
    case = Case("suite/case", constant(OURS, 100), lambda run: run(), contenders, (target,), traffic=90_000)
    assert run_case(case, bandwidth=1e9)["verdict"] == verdict


def test_contenders_take_turns_and_their_best_rounds_count():
    order, times = [], iter([5, 9, 7, 3, 4, 8])
    case = Case("suite/case", constant(OURS, "a"), lambda run: order.append(run()) or next(times), rounds=3)
    record = run_case(replace(case, peers=(constant("peer", "b"),)), bandwidth=None)
    assert "".join(order) == "abbaab"
    assert (record["value"], record["contenders"]["peer"]["value"]) == (3, 7)


def test_a_quick_run_leaves_out_the_slow_peers():
    names = {peer.name for case in cli.select(cli.parse(["--quick"]), BENCH) for peer in case.peers}
    assert "liger" in names
    assert not any(name.startswith(cli.SLOW_PEERS) for name in names)


def test_the_changing_row_count_never_repeats(monkeypatch, tmp_path):
    seen, op = [], ca.swiglu
    monkeypatch.setattr(ca, "swiglu", lambda x, **rest: seen.append(len(x)) or op(x, **rest))
    assert cli.main(["host", "--smoke", "--no-peers", "--only", "new_rows$", "--out", str(tmp_path)]) == 0
    assert len(seen) == len(set(seen)) > 2


def test_an_interrupted_run_leaves_its_results(monkeypatch, tmp_path):
    def interrupt(run):
        raise KeyboardInterrupt

    first = Case("first", constant(OURS, 1), lambda run: run())
    monkeypatch.setitem(SUITES, "short", lambda bench: [first, replace(first, name="second", measure=interrupt)])
    with pytest.raises(KeyboardInterrupt):
        cli.main(["short", "--smoke", "--out", str(tmp_path)])
    assert [case["name"] for case in read_cases(tmp_path)] == ["short/first"]


def test_the_workers_compile_everything_once():
    cases = list(SUITES["swiglu"](BENCH))
    shares = [warmup.share(cases, index, 7) for index in range(7)]
    assert all(shares)
    assert [each for share in shares for each in share] == warmup.share(cases, 0, 1)


def test_the_sweep_covers_what_it_claims():
    cases = [case for case in SUITES["sweep"](BENCH) if [peer.name for peer in case.peers] == ["torch.compile"]]
    assert len(cases) >= 130
    assert 7e9 < max(case.traffic or 0 for case in cases) <= 8e9
    rows, widths = zip(*(point.shape for point in sweep.points()), strict=True)
    assert (min(rows), max(rows), min(widths), max(widths)) == (1, 1 << 20, 8, 65536)


def test_the_usual_sizes_are_out_of_the_cache():
    for name, job_of in scaling.JOBS.items():
        usual, large = (job_of(times * scaling.usual_size(name)).traffic for times in (1, 10))
        assert name == "route" or (200e6 < usual < 400e6 and 9.8 < large / usual < 10.01), name


@pytest.mark.filterwarnings("ignore:.*fork")  # Other tests leave threads behind; these workers need none of them.
def test_a_crew_outlives_a_crash_and_a_hang():
    good = Case("good", constant(OURS, 1), lambda run: run(), traffic=1000)
    crash = replace(good, name="crash", measure=lambda run: os._exit(1))
    hang = replace(good, name="hang", ours=Contender(OURS, lambda: time.sleep(600)))
    assert list(crew.run(BENCH, [hang], 1, seconds=0.2)) == []
    with contextlib.closing(crew.run(BENCH, [good, crash, hang, replace(good, name="too")], 3, seconds=60)) as run:
        records = [record for record, _ in itertools.islice(run, 3)]
    verdicts = {record["name"]: record["verdict"] for record in records}
    assert verdicts == {"good": "no target", "too": "no target", "crash": "FAILED"}
    assert len({record["bandwidth_gb_s"] for record in records if record["value"]}) == 1


def test_an_update_keeps_the_other_cases_as_they_were(tmp_path):
    def run(*options):
        stored = tmp_path / "stored.json"
        assert cli.main([*options, "--smoke", "--no-peers", "--out", str(tmp_path), "--update", str(stored)]) == 0
        return json.loads(stored.read_text())["cases"]

    first = run("swiglu", "--only", "16x14336/fwd$")
    both = run("swiglu", "--only", "16x14336", "--missing")
    assert both[:1] == first
    assert both[1]["bandwidth_gb_s"] != first[0]["bandwidth_gb_s"]
    again = run("swiglu", "--only", "16x14336/fwd$")
    assert (again[0] != both[0], again[1:]) == (True, both[1:])


def test_results_from_another_card_are_not_merged(tmp_path):
    stored = tmp_path / "stored.json"
    stored.write_text(text := json.dumps({"card": "one", "smoke": False, "versions": {}, "cases": []}))
    report = Report(tmp_path, ["suite/case"], smoke=False, update=stored)
    report.add(run_case(Case("suite/case", constant(OURS, 1), lambda run: run()), None), "another")
    assert (stored.read_text(), len(read_cases(tmp_path))) == (text, 1)


def publish_into(folder, results):
    (folder / "docs").mkdir(exist_ok=True)
    for page in publish.PAGES:
        if not (folder / page).exists():
            shutil.copy(ROOT / page, folder / page)
    publish.main([str(results), "--root", str(folder)])
    return [(folder / page).read_text() for page in publish.PAGES]


def test_every_suite_has_its_place_in_the_manual():
    assert [suite for suite in SUITES if f"`{suite}`" not in (ROOT / "docs/benchmarks.md").read_text()] == []
    marked = {match[2] for page in publish.PAGES for match in publish.MARKED.finditer((ROOT / page).read_text())}
    assert marked == {*sections.TABLES, "machine", "ties", "chart"}
    measured = {case["name"] for case in json.loads((ROOT / "benchmarks/results/h100.json").read_text())["cases"]}
    assert {name for titles in sections.TABLES.values() for name in titles.values()} <= measured


def test_the_manual_shows_only_cases_that_exist():
    names = {case.name for case in cli.select(cli.parse([]), BENCH)}
    assert {name for titles in (*selection.TABLES.values(), selection.CHART) for name in titles.values()} <= names


def test_a_model_gets_no_ratio_against_eager_alone():
    case = Case("models/mamba2/step", constant(OURS, 25), lambda run: run(), (constant("eager", 100),))
    table = sections.of({"card": None, "versions": {}, "cases": [run_case(case, None)]})["eager_models"]
    assert table.endswith("| Mamba-2: training step | 25.0 µs | 100 µs |")


@pytest.mark.parametrize(("ours", "is_shown"), [(25, False), (125, True)])
def test_a_kernel_gets_no_credit_for_beating_eager_alone(ours, is_shown):
    case = Case("swiglu/32768x2048/fwd", constant(OURS, ours), lambda run: run(), (constant("eager", 100),))
    record = run_case(case, None)
    texts = sections.of({"card": None, "versions": {}, "cases": [record]})
    for text in (summary(record), *suite_table("swiglu", [record])[1:], texts["main_job"], texts["ties"]):
        assert (f"{ours / 100:.2f}" in text) == is_shown
    assert f"| `swiglu` | 1 | 0 | 0 | {int(is_shown)} |" in texts["ties"]


def test_publishing_shows_misses_and_losses_and_can_be_repeated(tmp_path, capsys):
    def case(name, ours):
        rivals, targets = (constant("liger", 100),), (times_fastest_peer(1.02),)
        return Case(
            f"swiglu/32768x2048/{name}", constant(OURS, ours), lambda run: run(), rivals, targets, traffic=10**8
        )

    cases = [case("fwd", 101), case("fwd/separate", 99), case("fwd/separate/limit", 150)]
    report = Report(tmp_path, [case.name for case in cases], smoke=True)
    for each in cases:
        report.add(run_case(each, 1e12), "a card")
    report.save()

    readme, performance = publish_into(tmp_path, report.json_path)
    assert "| Forward | 101 µs | 100 µs (Liger) | 1.01, a tie | 99% |" in readme
    assert "| `swiglu` | 3 | 0 | 2 | 1 | 1 | 1.50 times Liger |" in performance
    publish.main([str(report.json_path), "--show", "swiglu"])
    suite = " ".join(capsys.readouterr().out.split())
    assert "32768x2048/fwd/separate/limit us 150.0 100.0 100.0 66.7% 1.500x <=1.02x MISSED" in suite
    assert (tmp_path / "docs/benchmark.png").exists()
    assert publish_into(tmp_path, report.json_path) == [readme, performance]
    with pytest.raises(SystemExit):
        publish.main([str(report.json_path)])  # A smoke run must not reach the real manual.
