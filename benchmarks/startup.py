"""The duration of whole processes, imports and compilation included.

The rows of a time to a score need the `sb3` extra, and the results of the `time_to_score` suite.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from baseline_settings import get_candidate_settings
from result_reader import load_primary_rows
from timing import measure_wall_time

ROUND_COUNT = 3
RUN_SCRIPT = """
import purejaxrl as prl
prl.run(*prl.preset({agent_name!r}, {env_name!r}), seeds={seed_count})
"""
# Each trains one seed for `env_steps` steps, and imports only what that needs.
TRAINING_SCRIPTS = {
    "ours": """
import jax, purejaxrl as prl
agent, env, _ = prl.preset({agent_name!r}, {env_name!r})
jax.block_until_ready(prl.train(agent, env, jax.random.key(0), {env_steps}))
""",
    "rejax": """
from math import inf
from workloads import RejaxConfig, build_rejax_job
config = RejaxConfig({agent_name!r}.upper(), {settings!r})
build_rejax_job(config, {env_name!r}, {env_steps})()
""",
    "sb3": """
from sb3_model import build_model
build_model({agent_name!r}, {settings!r}, {env_name!r}, 0).learn({env_steps})
""",
}


def run_python(cache_directory, *args):
    """Returns the seconds and the peak resident MiB of a new Python process.

    On Linux that peak is at least this process's, so it means nothing for a small command.
    """
    environment = os.environ | {"XDG_CACHE_HOME": cache_directory}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)

    def wait_for_process():
        command, directory = [sys.executable, *args], Path(__file__).parent
        output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=directory, env=environment, **output) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
        return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    return measure_wall_time(wait_for_process)


def measure_repetition(*args):
    """Measures `python *args` once with an empty compilation cache, and once with a full one."""
    with tempfile.TemporaryDirectory() as cache_directory:
        seconds, peaks = zip(*(run_python(cache_directory, *args) for _ in range(2)), strict=True)
    return {"seconds": seconds, "peak_mib": max(peaks)}


def measure_command(*args):
    return {"command": measure_repetition("-m", "purejaxrl", *args)}


def measure_preset(agent_name, env_name, seed_count):
    """Measures a whole preset with its final score, as a command and as a script."""
    script = RUN_SCRIPT.format(agent_name=agent_name, env_name=env_name, seed_count=seed_count)
    row = measure_command("train", agent_name, env_name, "--seeds", str(seed_count))
    return row | {"script": measure_repetition("-c", script)}


def measure_time_to_score(label, results):
    """Returns each library's median seconds for the steps that it needed to reach the score."""
    agent_name, env_name = label.split(" on ")
    scripts = {}
    for library in filter(results.__contains__, TRAINING_SCRIPTS):
        result, settings = results[library], None
        if library != "ours":
            settings = get_candidate_settings(library, agent_name, env_name)[result["settings"]]
        scripts[library] = TRAINING_SCRIPTS[library].format(
            agent_name=agent_name,
            env_name=env_name,
            env_steps=round(result["env_steps"]),
            settings=settings,
        )
    durations = {library: [] for library in scripts}
    for _ in range(ROUND_COUNT):
        for library, script in scripts.items():
            with tempfile.TemporaryDirectory() as cache_directory:
                durations[library].append(run_python(cache_directory, "-c", script)[0])
    return {library: statistics.median(seconds) for library, seconds in durations.items()}


PRESETS = [
    ("ppo", "CartPole-v1", 1),
    ("ppo", "CartPole-v1", 8),
    ("a2c", "CartPole-v1", 1),
    ("dqn", "CartPole-v1", 1),
    ("pqn", "CartPole-v1", 1),
    ("qlearning", "FrozenLake-misc", 1),
    ("sac", "Pendulum-v1", 1),
]
ROWS = {"list": (measure_command, "list")}
ROWS |= {"train {} {} --seeds {}".format(*preset): (measure_preset, *preset) for preset in PRESETS}
ROWS |= {
    label: (measure_time_to_score, label, results)
    for label, results in load_primary_rows("time-to-score").items()
}
