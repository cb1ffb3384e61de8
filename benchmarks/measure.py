"""Runs the benchmarks on JAX's default backend. Use an idle machine.

Each row runs in a separate process, and is saved in `results/` when it finishes. This process
never initializes the device, so each row has exclusive use of it.
"""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import time

from result_writer import VERSION, format_row, load_local_rows, save_row
from timing import call_in_subprocess

# A suite is a module whose `ROWS` maps each label to `(function, *arguments)`. The function returns
# the result row. The default suites are in order of importance.
DEFAULT_SUITES = ("scaling", "speed", "value_based", "continuous", "games", "table", "precision")
OPTIONAL_SUITES = (
    "ppo_environments",
    "experiments",
    "actor_critics",
    "adapters",
    "time_to_score",
    "startup",
    "scores",
    "minatar",
    "strength",
    "offline",
)
PART_TIMEOUT_SECONDS = 450  # keeps `--part` under 8 minutes, including startup


def list_rows(suites, keywords, include_measured):
    """Returns `(suite, label)` for each row to measure, filtered by `keywords` if there are any."""

    def is_measured(suite, label):
        return load_local_rows(suite).get(label, {}).get("version") == VERSION

    return [
        (suite, label)
        for suite in suites
        for label in importlib.import_module(suite).ROWS
        if any(keyword.casefold() in label.casefold() for keyword in keywords or [""])
        and (include_measured or not is_measured(suite, label))
    ]


def measure_row(suite, label):
    """Measures one row in this process, and saves and prints its result."""
    function, *arguments = importlib.import_module(suite).ROWS[label]
    row = function(*arguments)
    save_row(suite, label, row)
    print(f"{suite}: {label}: {format_row(row)}", flush=True)


def run_row_process(suite, label, timeout=None):
    """Measures one row in a subprocess. Returns its exit status, or `None` on a timeout."""
    command = [sys.executable, __file__, "--row", suite, label]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def measure_until_deadline(rows, deadline):
    """Measures `rows` in order until `deadline`, and returns the number of rows saved.

    A row is saved as an error if it fails, or if it times out as the first row, since it would then
    time out in every later invocation too.
    """
    for index, (suite, label) in enumerate(rows):
        exit_status = run_row_process(suite, label, deadline - time.monotonic())
        if exit_status is None and index > 0:
            return index
        if exit_status != 0:
            error = "timeout" if exit_status is None else f"exit status {exit_status}"
            call_in_subprocess(save_row, suite, label, {"error": error})
        if exit_status is None:
            return 1
    return len(rows)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"default: {DEFAULT_SUITES}; optional: {OPTIONAL_SUITES}"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="KEYWORD", help="select rows whose label contains a KEYWORD"
    )
    parser.add_argument("--again", action="store_true", help="also measure rows that have results")
    parser.add_argument("--part", action="store_true", help="stop within 8 minutes")
    parser.add_argument("--row", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    all_suites = DEFAULT_SUITES + OPTIONAL_SUITES
    if unknown_suites := set(arguments.suites) - set(all_suites):
        parser.error(f"unknown suite {unknown_suites.pop()}; choose from {', '.join(all_suites)}")
    if arguments.part and arguments.again:
        parser.error(
            "--part with --again would measure the same first rows every time; "
            "delete the old result files and omit --again"
        )
    return arguments


def main():
    arguments, start_time = parse_arguments(), time.monotonic()
    if arguments.row:
        return measure_row(*arguments.row)
    suites = arguments.suites or DEFAULT_SUITES
    rows, _ = call_in_subprocess(list_rows, suites, arguments.only, arguments.again)
    if arguments.part:
        saved_count = measure_until_deadline(rows, start_time + PART_TIMEOUT_SECONDS)
        remaining_count = len(rows) - saved_count
        print(f"{remaining_count} rows remain" + "; run this command again" * bool(remaining_count))
        return None
    failed_rows = [row for row in rows if run_row_process(*row)]
    print(f"Measured {len(rows) - len(failed_rows)} rows; --again repeats those that have results")
    return f"Failed: {failed_rows}" if failed_rows else None


if __name__ == "__main__":
    # Raising SystemExit runs the `finally` clause that kills the row's process.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    sys.exit(main())
