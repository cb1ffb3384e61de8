"""Assignment of runs to vmapped batches, and of batches to stages that fit in memory.

The batches of an execution stage train concurrently, and the stages run one after another.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from purejaxrl._jax.compilation import get_compiler_options
from purejaxrl._jax.threefry import fuse_threefry
from purejaxrl.experiments.execution.distributed import ProcessGroup
from purejaxrl.experiments.execution.memory_estimates import count_fitting_runs
from purejaxrl.experiments.execution.plan import CompilationGroup
from purejaxrl.experiments.execution.resource_limits import get_core_count
from purejaxrl.sharding import get_replicated_sharding, wrap_data_parallel
from purejaxrl.type_aliases import Device, PyTree
from purejaxrl.validation import ceil_divide

# The candidate sizes of the vmapped axis on a CPU. There, vmap is faster only while the arrays of
# a batch fit in the cache, so further parallelism comes from threads.
CPU_WIDTHS = (8, 5, 4, 3)
# A narrower batch gains less over single runs than a row of padding costs.
MIN_PADDED_WIDTH = 4
CPU_CACHE_BYTES = 512 * 1024
# The fixed cost of a batch, relative to the cost of one row.
BATCH_OVERHEAD = 0.5
# Results stay on an accelerator until they are read if at most this much of its memory is in use.
MAX_IDLE_MEMORY_FRACTION = 0.125

_RUN_AXIS = "runs"


@dataclasses.dataclass(frozen=True)
class BatchSharding:
    """The layout of a batch that has one row for each run.

    Attributes:
        devices: The devices that the batch uses.
        rows_per_device: The size of the vmapped axis on each device.
        data_parallel: Whether the batch is a single run that is split over all `devices`.
        disable_intra_op_parallelism: Whether each CPU kernel runs on a single core.
    """

    devices: tuple[Device, ...]
    rows_per_device: int
    data_parallel: bool = False
    disable_intra_op_parallelism: bool = False

    @property
    def row_count(self) -> int:
        """The number of runs in a full batch."""
        return 1 if self.data_parallel else self.rows_per_device * len(self.devices)

    @property
    def local_rows(self) -> range:
        """The indices of the rows whose states this process holds."""
        if self.data_parallel:
            return range(1)
        indices = [
            index
            for index, device in enumerate(self.devices)
            if device.process_index == jax.process_index()
        ]
        return range(indices[0] * self.rows_per_device, (indices[-1] + 1) * self.rows_per_device)

    @property
    def array_sharding(self) -> Sharding:
        """The sharding of an array whose leading axis is the batch's rows."""
        if self.data_parallel:
            return get_replicated_sharding(self.devices)
        if len(self.devices) == 1:
            return SingleDeviceSharding(self.devices[0])
        return NamedSharding(_make_mesh(self.devices), PartitionSpec(_RUN_AXIS))

    def put_on_device(self, local_array: np.ndarray) -> jax.Array:
        """Returns the global `[row_count, ...]` array, from this process's `local_rows` of it."""
        global_shape = self.row_count, *local_array.shape[1:]
        return jax.make_array_from_process_local_data(
            self.array_sharding, local_array, global_shape
        )


@functools.cache
def jit_over_runs(
    function: Callable[..., PyTree], sharding: BatchSharding, donate: bool = False
) -> jax.stages.Wrapped:
    """Returns `function(shared_arg, config, *args)`, jitted and mapped over the rows of a batch.

    All arguments but `shared_arg` have a leading row axis. `donate` donates the first of `args`.
    """

    def map_device_rows(shared_arg: PyTree, batched_args: tuple[PyTree, ...]) -> PyTree:
        if sharding.rows_per_device > 1:
            return jax.vmap(functools.partial(function, shared_arg))(*batched_args)
        output = function(shared_arg, *jax.tree.map(lambda array: array[0], batched_args))
        return jax.tree.map(lambda array: jnp.asarray(array)[None], output)

    map_rows: Callable[..., PyTree] = map_device_rows
    if sharding.data_parallel:
        map_rows = wrap_data_parallel(map_device_rows, sharding.devices, axis=1)
    elif len(sharding.devices) > 1:
        map_rows = jax.shard_map(
            map_device_rows,
            mesh=_make_mesh(sharding.devices),
            in_specs=(PartitionSpec(), PartitionSpec(_RUN_AXIS)),
            out_specs=PartitionSpec(_RUN_AXIS),
            check_vma=False,
        )

    def program(shared_arg: PyTree, *batched_args: PyTree) -> PyTree:
        return map_rows(shared_arg, batched_args)

    program.__name__ = function.__name__  # shown in profiles and compilation logs
    platform = sharding.devices[0].platform
    return jax.jit(
        fuse_threefry(program),
        out_shardings=None if sharding.data_parallel else sharding.array_sharding,
        donate_argnums=(2,) if donate else (),
        compiler_options=get_compiler_options(platform, sharding.disable_intra_op_parallelism),
    )


@dataclasses.dataclass(frozen=True)
class BatchAssignment:
    """The indices of the runs that share one batch, with its compilation group and layout."""

    group: CompilationGroup
    sharding: BatchSharding
    runs: list[int]


type ExecutionStage = list[BatchAssignment]


def count_threads(devices: Sequence[Device], data_parallel: bool = False) -> int:
    """Returns how many batches to run concurrently.

    XLA parallelizes a small program poorly, so each CPU core gets a thread. Programs with
    collectives must start in the same order on every device, so they use a single thread.
    """
    is_distributed = ProcessGroup.from_devices(devices).is_distributed
    if devices[0].platform != "cpu" or data_parallel or is_distributed:
        return 1
    return get_core_count()


def has_spare_memory(devices: Sequence[Device]) -> bool:
    """Returns whether `devices` are accelerators with enough free memory to keep results."""
    return all(
        stats and stats["bytes_in_use"] <= MAX_IDLE_MEMORY_FRACTION * stats.get("bytes_limit", 0)
        for stats in (device.memory_stats() for device in devices)
    )


def schedule_run_batches(
    groups: list[CompilationGroup],
    devices: Sequence[Device],
    max_parallel: int | None,
    data_parallel: bool = False,
    result_bytes: int = 0,
) -> list[ExecutionStage]:
    """Returns the execution stages of an experiment.

    They depend only on the experiment and the hardware, so a resumed experiment gets the same.
    """
    stages: list[ExecutionStage] = [[]]
    stage_load = 0.0  # the fraction of the last stage's capacity that is assigned
    processes = ProcessGroup.from_devices(devices)
    for group in groups:
        with processes.propagate_errors():
            fitting_run_count = count_fitting_runs(group, devices, data_parallel, result_bytes)
        max_run_count = min(processes.all_gather_json(max_parallel or fitting_run_count))
        if data_parallel:
            sharding, runs_per_batch = BatchSharding(tuple(devices), 1, data_parallel=True), 1
        else:
            stage_count = ceil_divide(len(group.runs), max_run_count)
            runs_per_stage = ceil_divide(len(group.runs), stage_count)
            sharding = _select_sharding(group, devices, runs_per_stage)
            runs_per_batch = min(sharding.row_count, runs_per_stage)
        for runs in itertools.batched(group.runs, runs_per_batch):
            batch_load = len(runs) / max_run_count
            if stage_load + batch_load > 1 + 1e-9:
                stages.append([])
                stage_load = 0.0
            stages[-1].append(BatchAssignment(group, sharding, list(runs)))
            stage_load += batch_load
    return stages


def _select_sharding(
    group: CompilationGroup, devices: Sequence[Device], run_count: int
) -> BatchSharding:
    """Returns the batch layout for training `run_count` runs of `group` concurrently."""
    is_distributed = ProcessGroup.from_devices(devices).is_distributed
    used_devices = tuple(devices if is_distributed else devices[:run_count])
    device_count = len(used_devices)
    if devices[0].platform != "cpu":
        return BatchSharding(used_devices, ceil_divide(run_count, device_count))
    runs_per_core = run_count // max(count_threads(devices), device_count)
    max_width = min(runs_per_core, CPU_CACHE_BYTES // max(1, group.max_intermediate_bytes))

    def estimate_cost(width: int) -> float:
        batch_count = ceil_divide(run_count, width * device_count)
        return batch_count * (width + BATCH_OVERHEAD)

    candidates = (
        width
        for width in CPU_WIDTHS
        if width <= max_width
        and (width >= MIN_PADDED_WIDTH or run_count % (width * device_count) == 0)
    )
    width = min(candidates, key=estimate_cost, default=1)
    # A width above 1 implies that every core has a batch, so no core is free to share a kernel.
    return BatchSharding(
        used_devices, width, disable_intra_op_parallelism=group.has_small_kernels or width > 1
    )


def _make_mesh(devices: tuple[Device, ...]) -> Mesh:
    return Mesh(np.array(devices), _RUN_AXIS)
