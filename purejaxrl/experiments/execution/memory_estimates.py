"""Estimates of the memory that an experiment requires, computed from array shapes."""

from collections.abc import Sequence

import jax

from purejaxrl.errors import ConfigError
from purejaxrl.experiments.execution.plan import CompilationGroup, ExperimentPlan, count_bytes
from purejaxrl.experiments.execution.resource_limits import get_memory_limit
from purejaxrl.experiments.storage.metrics_table import EPISODE_FIELDS
from purejaxrl.type_aliases import Device

USABLE_MEMORY_FRACTION = 0.6
# A metric's total and count, plus its copies in a DataFrame and in CSV text.
BYTES_PER_METRIC_VALUE = 48
BYTES_PER_EPISODE = 8 * len(EPISODE_FIELDS)
# Besides the agent's metrics, a log point has a step count, an iteration and an evaluation return.
EXTRA_METRIC_COUNT = 3


def estimate_result_bytes(plan: ExperimentPlan, has_directory: bool) -> int:
    """Returns the host memory of all runs' results, or raises `ConfigError` if they cannot fit."""
    options, run_count = plan.options, plan.axes.run_count
    max_steps_per_iteration = max(config.agent.steps_per_iteration for config in plan.configs)
    log_point_count = min(options.log_points, plan.env_steps // max_steps_per_iteration)
    value_count = run_count * log_point_count * (len(plan.metric_names) + EXTRA_METRIC_COUNT)
    policy_bytes = sum(
        count_bytes(group.policy_template) * len(group.runs) for group in plan.groups
    )
    snapshot_count = 0
    if options.snapshot_every and not has_directory:
        snapshot_count = min(log_point_count, int(plan.env_steps // options.snapshot_every))
    bytes_by_remedy = {
        "lower log_points": value_count * BYTES_PER_METRIC_VALUE,
        "lower episode_log": run_count * options.episode_log * BYTES_PER_EPISODE,
        "increase snapshot_every, pass a directory": policy_bytes * snapshot_count,
        "use a smaller torso": policy_bytes * 2,  # the final policy and the best policy
    }
    total_bytes, memory_limit = sum(bytes_by_remedy.values()), get_memory_limit()
    if total_bytes > memory_limit:
        remedy = max(bytes_by_remedy, key=bytes_by_remedy.__getitem__)
        raise ConfigError(
            f"the results of {run_count} runs require an estimated {_format_bytes(total_bytes)}, "
            f"and the memory limit of this process is {_format_bytes(memory_limit)}; {remedy} or "
            "train fewer runs in one call"
        )
    return total_bytes


def count_fitting_runs(
    group: CompilationGroup, devices: Sequence[Device], data_parallel: bool, result_bytes: int
) -> int:
    """Returns how many runs fit in memory at once, or raises `ConfigError` if none does."""
    local_device = next(device for device in devices if device.process_index == jax.process_index())
    stats = local_device.memory_stats() or {}
    available_bytes = stats.get("bytes_limit") or get_memory_limit() - result_bytes
    # About three arrays of the largest size are live at once. Under data parallelism one of them
    # may be the trajectory, which is replicated.
    shard_count = len(devices) if data_parallel else 1
    training_bytes = group.max_intermediate_bytes * (1 + 2 / shard_count)
    run_bytes = group.state_bytes + max(training_bytes, group.evaluation_bytes)
    if run_bytes > available_bytes:
        settings = "num_envs, num_steps, buffer_size, episode_log or the size of the torso"
        if group.evaluation_bytes > group.state_bytes + training_bytes:
            settings = "eval_episodes"
        raise ConfigError(
            f"one run requires an estimated {_format_bytes(run_bytes)}, and the device has "
            f"{_format_bytes(available_bytes)}; lower {settings}"
        )
    peak_bytes = run_bytes + 2 * group.state_bytes  # a save copies the state twice
    memory_pool_count = len(devices) if "bytes_limit" in stats and not data_parallel else 1
    return max(1, int(available_bytes * USABLE_MEMORY_FRACTION // peak_bytes)) * memory_pool_count


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 2**30:,.1f} GiB"
