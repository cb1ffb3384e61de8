"""Tests of the benchmark code that computes published figures or selects what to measure."""

import importlib
import itertools
import json
import re
from pathlib import Path

import pytest

import purejaxrl as prl

ROOT = Path(__file__).parents[1]


@pytest.fixture
def import_benchmark(monkeypatch):
    """Returns a function that imports a module from `benchmarks/` by name."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_count_flops_per_step_matches_analytic_count(import_benchmark):
    agent = prl.DQN(torso=prl.MLP((16,)), num_envs=2, batch_size=6)
    forward_flops = 2 * (4 * 16 + 16 * 2)
    # An update has three forward passes and a backward pass, which omits the input gradient.
    update_flops = 3 * forward_flops + 2 * forward_flops - 2 * 4 * 16
    actual = import_benchmark("flop_count").count_flops_per_step(agent, prl.make("CartPole-v1"))
    assert actual == forward_flops + 6 * update_flops / 2


def test_compare_throughput_reports_medians_and_compile_time(import_benchmark, monkeypatch):
    timing = import_benchmark("timing")
    monkeypatch.setattr(timing, "measure_wall_time", lambda function: function())

    def build_job(first_seconds, *round_seconds):
        durations = itertools.chain([first_seconds], round_seconds)
        return lambda: (next(durations), 8)

    jobs = {"ours": build_job(5, 1, 1, 2, 1, 1), "baseline": build_job(6, 4, 4, 4, 8, 4)}
    assert timing.compare_throughput(jobs) == {
        "ratio": 4,
        "ratio_range": [2, 8],
        "per_second": {"ours": 8, "baseline": 2},
        "compile_seconds": {"ours": 4, "baseline": 2},
    }
    row = timing.compare_throughput({"ours": build_job(2, 2, 2, 2, 2)}, is_compiled=True)
    assert row == {"per_second": {"ours": 4}, "compile_seconds": {}}


def test_measure_until_deadline_stops_on_timeout_and_saves_errors(import_benchmark, monkeypatch):
    measure, saved_rows = import_benchmark("measure"), []
    exit_statuses = {"passes": 0, "fails": 1, "times out": None}
    monkeypatch.setattr(measure, "call_in_subprocess", lambda _, *args: saved_rows.append(args))
    monkeypatch.setattr(measure, "run_row_process", lambda suite, label, _: exit_statuses[label])
    rows = [("speed", label) for label in ("passes", "fails", "times out", "passes")]
    assert measure.measure_until_deadline(rows, 0) == 2
    assert measure.measure_until_deadline(rows[2:], 0) == 1
    assert saved_rows == [
        ("speed", "fails", {"error": "exit status 1"}),
        ("speed", "times out", {"error": "timeout"}),
    ]


def test_summarize_report_lists_failures_from_every_phase(import_benchmark, tmp_path):
    reports = [
        {"pytest_version": "9"},
        {"nodeid": "a", "when": "setup", "outcome": "passed"},
        {"nodeid": "a", "when": "call", "outcome": "passed"},
        {"nodeid": "b", "when": "setup", "outcome": "failed"},
        {"nodeid": "c", "when": "call", "outcome": "failed"},
        {"nodeid": "d.py", "outcome": "failed"},
    ]
    (tmp_path / "values.jsonl").write_text("\n".join(map(json.dumps, reports)))
    summary = import_benchmark("gpu_check").summarize_report(tmp_path / "values.jsonl")
    assert summary == {"passed": 1, "failed": 3, "failures": ["b", "c", "d.py"]}


def test_gpu_check_paths_and_keywords_match_existing_tests(import_benchmark):
    gpu_check, test_names = import_benchmark("gpu_check"), []
    for test_path in gpu_check.DEVICE_TESTS + gpu_check.SHARED_TESTS:
        path = ROOT / test_path
        assert path.exists(), test_path
        for file in path.rglob("test_*.py") if path.is_dir() else [path]:
            test_names += re.findall(r"^def (test_\w+)", file.read_text("utf-8"), re.MULTILINE)
    for keyword in gpu_check.DESELECTED_KEYWORDS:
        assert any(keyword in name for name in test_names), keyword


def test_render_gpu_timings_shows_implementations_and_errors(
    import_benchmark, tmp_path, monkeypatch
):
    save_row = import_benchmark("result_writer").save_row
    monkeypatch.setattr(import_benchmark("result_reader"), "RESULTS_DIRECTORY", tmp_path)
    throughputs = {"ours": 4e6, "rejax": 1e6, "xla": 2e3}
    save_row("gpu", "PPO", {"ratio": 4, "ratio_range": [3, 5], "per_second": throughputs}, tmp_path)
    save_row("gpu", "DQN", {"error": "timeout"}, tmp_path)
    table = import_benchmark("doc_tables").render_gpu_timings()
    assert "| PPO | ours 4M, rejax 1M, xla 2k | 4.00 (3.00 to 5.00) |" in table
    assert "| DQN | timeout |" in table


def test_profile_iteration_counts_one_iteration_of_dynamic_loop(import_benchmark):
    hlo = """
%inner (a: f32[8]) -> f32[8] {
  %a = f32[8]{0} parameter(0)
  ROOT %b = f32[8]{0} negate(%a)
}
%outer (c: f32[8]) -> pred[2] {
  %c = f32[8]{0} parameter(0)
  %d = f32[8]{0} while(%c), body=%inner, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %e = pred[2]{0} custom-call(%c, %d)
}
ENTRY %main (f: f32[8]) -> f32[8] {
  %f = f32[8]{0} negate(%f)
  ROOT %g = f32[8]{0} while(%f), body=%outer
}
"""
    profile = import_benchmark("hlo_profile").profile_iteration(hlo)
    assert (profile.launches, profile.traffic_bytes) == (3 + 1, 3 * 64 + 66)
