"""Scores of the MinAtar presets on seeds 0 to 2. Tuning used seeds 100 and above."""

from scores import summarize_scores
from timing import measure_cpu_time

import purejaxrl as prl
from purejaxrl.presets import PRESETS

SEED_COUNT = 3


def measure_preset(agent_name, env_name):
    preset = prl.preset(agent_name, env_name)
    seconds, run = measure_cpu_time(
        lambda: prl.run(*preset, seeds=SEED_COUNT, log_points=20, progress=False)
    )
    return summarize_scores(run) | {
        "core_seconds": seconds / SEED_COUNT,
        "training_return": run.metrics["episode_return"].mean("seed").values.tolist(),
    }


ROWS = {
    f"{agent_name} on {env_name}": (measure_preset, agent_name, env_name)
    for agent_name in PRESETS
    for env_name in PRESETS[agent_name]
    if "MinAtar" in env_name
}
