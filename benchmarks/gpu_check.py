"""Tests numerical results and times every agent on a CUDA GPU, within 8 minutes: `make test-gpu`.

Both stages compile in parallel processes, and save each result as soon as it is available. This
process never initializes the device.
"""

import argparse
import collections
import contextlib
import importlib
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import jax
from result_reader import RESULTS_DIRECTORY
from result_writer import format_row, save_row
from timing import call_in_subprocess, compare_throughput

ROOT = Path(__file__).parents[1]
SUITE = "gpu"
TESTS_LABEL = "values"  # the label of the row that summarizes the pytest stage
TOTAL_TIMEOUT_SECONDS = 465
TEST_TIMEOUT_SECONDS = 190
COMPILE_TIMEOUT_SECONDS = 110  # for each batch of rows; a row that exceeds it is not timed
TINY_TIMEOUT_FACTOR = 3  # the timeouts are sized for 16 cores, and CI has two
GPU_BYTES_PER_PROCESS = 4.5e9
PROCESSES_PER_CORE = 1.125  # with this factor, 16 cores compile all rows in two batches
DEVICE_TESTS = ["tests/gpu"]
# `make test` and `make test-kernels` run these on a CPU, so `--tiny` omits them.
SHARED_TESTS = [
    "tests/kernels",
    "tests/agents/test_contract.py",
    "tests/networks/test_orthogonal.py",
]
# Tests with these keywords in their names only trace or mock a GPU, so a real one adds nothing.
DESELECTED_KEYWORDS = ["lowers", "shape_and_dtype", "placeholders", "gpu_form"]
# The default of `--only` under `--tiny`: the tests, and one row for each row builder but the
# search's, which has no tiny size.
TINY_LABELS = [
    TESTS_LABEL,
    "PPO, 1 seed",
    "CUDA graphs, DQN",
    "Convolution, MinAtar, 64 seeds",
    "C51, 2 seeds",
]


def list_row_builders():
    """Returns `gpu_timings.list_rows()`. The import is lazy because it initializes the device."""
    return importlib.import_module("gpu_timings").list_rows()


def inspect_device():
    """Returns the backend, the number of processes that fit on it, and the timed rows' labels."""
    stats = jax.local_devices()[0].memory_stats()
    process_count = int(PROCESSES_PER_CORE * len(os.sched_getaffinity(0)))
    if stats:
        gpu_bytes = stats["bytes_limit"] / 0.75  # JAX's default memory fraction
        process_count = max(1, min(process_count, int(gpu_bytes / GPU_BYTES_PER_PROCESS)))
    return jax.default_backend(), process_count, list(list_row_builders())


def report_row(results_directory, label, row):
    """Saves `row` in `results_directory`, and prints it."""
    save_row(SUITE, label, row, results_directory)
    print(f"{label}: {format_row(row)}", flush=True)


def summarize_report(path):
    """Returns the passed and failed counts in a pytest report log, and the failed tests' IDs."""
    lines = path.read_text().splitlines() if path.exists() else []
    reports = [entry for entry in map(json.loads, lines) if "outcome" in entry]
    failures = sorted({report["nodeid"] for report in reports if report["outcome"] == "failed"})
    outcomes = collections.Counter(
        report["outcome"] for report in reports if report.get("when") == "call"
    )
    return {"passed": outcomes["passed"], "failed": len(failures), "failures": failures}


def run_tests(test_paths, process_count, log_directory, timeout):
    """Runs pytest and returns its summary. On a timeout, SIGINT lets pytest finish its report."""
    report_path = log_directory / "values.jsonl"
    selection = " and ".join(f"not {keyword}" for keyword in DESELECTED_KEYWORDS)
    options = ["-n", str(process_count), "--maxschedchunk=1", "-k", selection, "--durations=20"]
    options += ["-v", "--tb=short", "-p", "no:cacheprovider", f"--report-log={report_path}"]
    with (log_directory / "values.log").open("w") as log:
        command = [sys.executable, "-m", "pytest", *options, *test_paths]
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, process_group=0)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return summarize_report(report_path) | {"exit_status": process.wait()}


def measure_row(label, results_directory, compiled_event, start_event):
    """Compiles the row `label`, sets `compiled_event`, and times it once `start_event` is set."""
    if os.environ.get("JAX_DISABLE_MOST_OPTIMIZATIONS") == "1":
        # The library's LLVM optimisation level would override the level that this flag sets.
        compilation = importlib.import_module("purejaxrl._jax.compilation")
        compilation.CPU_COMPILER_OPTIONS["xla_backend_optimization_level"] = 0
    try:
        implementations, extra_fields = list_row_builders()[label]()
        for function in implementations.values():
            function()
        compiled_event.set()
        start_event.wait()
        row = compare_throughput(implementations, is_compiled=True) | extra_fields
        report_row(results_directory, label, row)
    except Exception as error:
        traceback.print_exc()
        report_row(results_directory, label, {"error": repr(error).splitlines()[0][:200]})
        sys.exit(1)


def measure_batch(labels, results_directory, compile_deadline, deadline):
    """Compiles rows in parallel and times them serially. Returns their exit statuses by label.

    A row that either deadline stops is absent, or has the status `None`.
    """
    context = multiprocessing.get_context("spawn")
    workers = {}
    for label in labels:
        compiled_event, start_event = context.Event(), context.Event()
        args = label, results_directory, compiled_event, start_event
        process = context.Process(target=measure_row, args=args)
        process.start()
        workers[label] = process, compiled_event, start_event
    try:
        statuses = {}
        for label, (process, compiled_event, _) in workers.items():
            while process.is_alive() and time.monotonic() < compile_deadline:
                if compiled_event.wait(0.2):
                    break
            if not compiled_event.is_set():
                statuses[label] = process.exitcode
                process.kill()
        for label, (process, _, start_event) in workers.items():
            if label not in statuses and time.monotonic() < deadline:
                start_event.set()
                process.join(deadline - time.monotonic())
                statuses[label] = process.exitcode
        return statuses
    finally:
        for process, _, _ in workers.values():
            process.kill()


def select_labels(labels, keywords):
    """Returns the `labels` that contain any of `keywords`, ignoring case."""
    return [
        label
        for label in labels
        if any(keyword.casefold() in label.casefold() for keyword in keywords)
    ]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tiny", action="store_true", help="test this script on the CPU, with a few tiny rows"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="KEYWORD",
        help=f'select rows whose label contains a KEYWORD; "{TESTS_LABEL}" selects the tests',
    )
    parser.add_argument("--log-directory", type=Path, default=ROOT / "runs" / "test-gpu")
    parser.add_argument("--results-directory", type=Path, help="default: benchmarks/results")
    return parser.parse_args()


def main():
    arguments, start_time = parse_arguments(), time.monotonic()
    if arguments.tiny:
        os.environ |= {"JAX_PLATFORMS": "cpu", "TRITON_INTERPRET": "1"}
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # compilation dominates the run time
    log_directory = arguments.log_directory.resolve()
    results_directory = arguments.results_directory or (
        log_directory if arguments.tiny else RESULTS_DIRECTORY
    )
    (backend, process_count, labels), _ = call_in_subprocess(inspect_device)
    if backend != "gpu" and not arguments.tiny:
        return f"JAX's backend is {backend}, but this check needs a CUDA GPU; see docs/gpu.md"
    labels = [TESTS_LABEL, *labels]
    if arguments.only:
        labels = select_labels(labels, arguments.only)
        if not labels:
            return f"--only {' '.join(arguments.only)} matches no row"
    elif arguments.tiny:
        labels = list(TINY_LABELS)
    for directory in (log_directory, results_directory):
        directory.mkdir(parents=True, exist_ok=True)

    timeout_factor = TINY_TIMEOUT_FACTOR if arguments.tiny else 1
    deadline = start_time + TOTAL_TIMEOUT_SECONDS * timeout_factor
    statuses = dict.fromkeys(labels)
    if TESTS_LABEL in labels:
        labels.remove(TESTS_LABEL)
        test_paths = DEVICE_TESTS + ([] if arguments.tiny else SHARED_TESTS)
        remaining_seconds = deadline - time.monotonic() - 5
        timeout = TEST_TIMEOUT_SECONDS * timeout_factor if labels else remaining_seconds
        summary = run_tests(test_paths, process_count, log_directory, timeout)
        call_in_subprocess(report_row, results_directory, TESTS_LABEL, summary)
        print(*summary["failures"], f"The log is {log_directory / 'values.log'}", sep="\n")
        is_interrupted = summary["exit_status"] in (2, -signal.SIGKILL) and not summary["failed"]
        statuses[TESTS_LABEL] = None if is_interrupted else summary["exit_status"]
    compile_timeout = COMPILE_TIMEOUT_SECONDS * timeout_factor
    for batch in itertools.batched(labels, process_count):
        if time.monotonic() < deadline:
            compile_deadline = min(deadline, time.monotonic() + compile_timeout)
            statuses |= measure_batch(batch, results_directory, compile_deadline, deadline)

    print(f"Took {time.monotonic() - start_time:.0f} seconds; results are in {results_directory}")
    if timed_out_labels := [label for label, status in statuses.items() if status is None]:
        print("Timed out; rerun with --only", *map(json.dumps, timed_out_labels))
    if failed_labels := [label for label, status in statuses.items() if status]:
        print("Failed:", *map(json.dumps, failed_labels))
    return int(bool(timed_out_labels or failed_labels))


if __name__ == "__main__":
    # Raising SystemExit runs the `finally` clauses that kill the workers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    sys.exit(main())
