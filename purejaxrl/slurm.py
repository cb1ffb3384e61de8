"""The GPUs of a Slurm task. By default `jax.distributed.initialize` gives each task only one."""

import re
from collections.abc import Mapping


def get_device_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment variables that give this task all of its GPUs, or `{}`.

    Tasks that see the same GPUs divide them equally.
    """
    visible_ids = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    is_slurm_task = {"SLURM_STEP_NODELIST", "SLURM_LOCALID", "SLURM_GTIDS"} <= environment.keys()
    if not (is_slurm_task and visible_ids) or "JAX_LOCAL_DEVICE_IDS" in environment:
        return {}
    gpu_count = len(visible_ids.split(","))
    task_count = len(environment["SLURM_GTIDS"].split(","))  # on this node
    if gpu_count < task_count or gpu_count <= _count_gpus_per_task(environment):
        indices = range(gpu_count)  # Slurm has made only this task's GPUs visible
    else:
        task_index = int(environment["SLURM_LOCALID"])
        indices = range(
            gpu_count * task_index // task_count, gpu_count * (task_index + 1) // task_count
        )
    return {"JAX_LOCAL_DEVICE_IDS": ",".join(map(str, indices))}


def _count_gpus_per_task(environment: Mapping[str, str]) -> int:
    """Returns the GPU count in a value such as `2`, `a100:2` or `cpu=4,gres/gpu:a100=2`, or 0."""
    count, resources = (environment.get(f"SLURM_{name}_PER_TASK") for name in ("GPUS", "TRES"))
    match = re.search(r"gpu[^,]*[:=](\d+)(?:,|$)", f"gpu:{count},{resources}")
    return int(match[1]) if match else 0
