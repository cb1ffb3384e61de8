"""One of the two processes of `test_distributed.py`.

Usage: on_two_hosts.py ADDRESS PROCESS_INDEX KILLED_INDEX DIRECTORY

A first launch kills process 1 during a sweep. A second launch resumes that sweep, runs the other
checks, and kills process 0 during a data-parallel run.
"""

import os
import signal
import sys
from pathlib import Path

import jax

if __name__ == "__main__":  # before the imports below initialize JAX
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), heartbeat_timeout_seconds=4)
    import conftest  # noqa: F401, for faster compilation

import pytest
from helpers.toy import NOISY_AGENT, assert_same_run, pause_at, run_toy_agent

import purejaxrl as prl

COMMON_OPTIONS = {
    "env_steps": 320,
    "log_points": 10,
    "episode_log": 4,
    "eval_every": 160,
    "snapshot_every": 160,
}
EXPERIMENTS = {
    "sweep": {"agent": NOISY_AGENT, "seeds": 3, "sweep": {"rate": [1, 2]}, **COMMON_OPTIONS},
    "data_parallel": {
        "agent": NOISY_AGENT.replace(num_envs=4),
        "data_parallel": True,
        **COMMON_OPTIONS,
    },
}


class RemotePolicyLogger(prl.Logger):
    """Reads the policy of the last sweep point, which the other process trains."""

    def __init__(self):
        self.levels = []

    def open(self, run):
        self.run = run

    def write(self, rows):
        self.levels.append(float(self.run.policy(**self.run.axes.points[-1]).level))


def train_until_killed(name, directory, killed_index):
    def kill_process(rows):
        if jax.process_index() == killed_index and pause_at(128)(rows):
            os.kill(os.getpid(), signal.SIGKILL)

    options = EXPERIMENTS[name]
    run_toy_agent(**options, directory=directory, checkpoint_seconds=0, callback=kill_process)


def check_resume_matches_uninterrupted_run(name, directory):
    options, logger = EXPERIMENTS[name], RemotePolicyLogger()
    resumed = run_toy_agent(**options, directory=directory, loggers=[logger])
    assert bool(logger.levels) == (jax.process_index() == 0)
    expected = run_toy_agent(**options, directory=directory.with_name(f"uninterrupted_{name}"))
    assert_same_run(resumed, expected)


def check_errors_propagate(directory):
    """Checks that an error or a pause in one process stops both, and keeps them synchronized."""
    index, options = jax.process_index(), EXPERIMENTS["sweep"]
    with pytest.raises(prl.ConfigError, match="different arguments"):
        run_toy_agent(**options | {"seeds": 1 + index})
    with pytest.raises(prl.StorageError, match="must be on a file system"):
        run_toy_agent(**options, directory=directory / f"process_{index}")
    with pytest.raises(Exception, match="division by zero"):
        run_toy_agent(**options, callback=lambda rows: 1 / index < 0)
    paused = run_toy_agent(**options, callback=pause_at(64) if index else None)
    assert paused.env_steps.max() == 64
    assert run_toy_agent(seeds=[index], devices=jax.local_devices()).scores.item() == 40


def main(killed_index, directory):
    if killed_index == 1:
        train_until_killed("sweep", directory / "sweep", killed_index)
        return
    check_resume_matches_uninterrupted_run("sweep", directory / "sweep")
    check_errors_propagate(directory)
    paused_directory = directory / "paused"
    run_toy_agent(**EXPERIMENTS["data_parallel"], directory=paused_directory, callback=pause_at(96))
    check_resume_matches_uninterrupted_run("data_parallel", paused_directory)
    train_until_killed("data_parallel", directory / "data_parallel", killed_index)


if __name__ == "__main__":
    main(int(sys.argv[3]), Path(sys.argv[4]))
