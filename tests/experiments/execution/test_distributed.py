"""Experiments that span two processes on loopback. Each process runs `tests/on_two_hosts.py`."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.toy import run_toy_agent
from on_two_hosts import EXPERIMENTS

import purejaxrl as prl
from purejaxrl.cli import main

WORKER_SCRIPT = Path(__file__).parents[2] / "on_two_hosts.py"


def run_two_processes(directory, killed_index):
    """Runs the scenario that kills process `killed_index`, and checks that both processes exit."""
    with socket.create_server(("127.0.0.1", 0)) as server:  # to find a free port
        address = f"127.0.0.1:{server.getsockname()[1]}"
    log_path = directory / "log"
    with log_path.open("w") as log_file:
        processes = [
            subprocess.Popen(
                [sys.executable, WORKER_SCRIPT, address, str(index), str(killed_index), directory],
                env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
                stdout=log_file,
                stderr=log_file,
            )
            for index in range(2)
        ]
    try:
        exit_codes = [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert exit_codes[killed_index] == -signal.SIGKILL, log_path.read_text()
    assert exit_codes[1 - killed_index] != 0


def test_distributed_run_resumes_after_either_process_is_killed(tmp_path):
    for name, killed_index in [("sweep", 1), ("data_parallel", 0)]:
        run_two_processes(tmp_path, killed_index)
        env_steps = prl.load(tmp_path / name, agent=EXPERIMENTS[name]["agent"]).env_steps
        assert 0 < env_steps.min() <= env_steps.max() < EXPERIMENTS[name]["env_steps"]

    # A single process opens or resumes what two have saved, and computes the same results.
    for name, options in EXPERIMENTS.items():
        options = options | {"data_parallel": False}
        expected = run_toy_agent(**options)
        for directory in (tmp_path / name, tmp_path / f"uninterrupted_{name}"):
            actual = run_toy_agent(**options, directory=directory)
            np.testing.assert_allclose(
                actual.metrics_table.metric_accumulators,
                expected.metrics_table.metric_accumulators,
                1e-5,
            )
            np.testing.assert_allclose(actual.episodes, expected.episodes, 1e-5)
            for run_index in range(expected.axes.run_count):
                levels = (
                    run.checkpoint_cache.get("state", run_index)["level"]
                    for run in (actual, expected)
                )
                np.testing.assert_allclose(*levels, 1e-6)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "as auto | HOST:PORT"),
        ("localhost 2 0", "as auto | HOST:PORT"),
        ("localhost:1 2 2", "PROCESS_ID must be an integer <= 1"),
        ("localhost:1 two 0", "PROCESSES must be an integer"),
    ],
)
def test_distributed_flag_rejects_invalid_arguments(capsys, args, message):
    assert main(["train", "ppo", "CartPole-v1", "--distributed", *args.split()]) == 2
    assert message in capsys.readouterr().err
