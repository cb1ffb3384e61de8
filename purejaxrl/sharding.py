"""Data parallelism: one run, sharded over several devices.

The program is written for the full batch. Sharding constraints tell the compiler which arrays to
shard, and it inserts the collectives. So a sharded run is the same algorithm, and its state does
not depend on the number of devices. Outside `wrap_data_parallel` the constraints are no-ops.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import Device, PRNGKey, PyTree, Setting

_BATCH_AXIS = "purejaxrl_batch"


class EnvShardedState:
    """A marker base class for a part of a state whose arrays all have a leading `num_envs` axis."""


def select_devices(devices: Setting) -> tuple[Device, ...]:
    """Returns `devices`, or all devices if it is None, validated and sorted by process."""
    selected = jax.devices() if devices is None else jax.tree.leaves(devices)
    if not selected or not all(isinstance(device, jax.Device) for device in selected):
        raise ConfigError(f"devices must be a subset of jax.devices(), got {devices!r}")
    if len(set(selected)) < len(selected):
        raise ConfigError(f"devices must not contain duplicates, got {devices!r}")
    process_indices = {device.process_index for device in selected}
    if process_indices != {jax.process_index()} and len(process_indices) < jax.process_count():
        raise ConfigError(
            "devices must all be local to this process, or include a device of every process; got "
            f"devices of the processes {sorted(process_indices)} out of {jax.process_count()}"
        )
    return tuple(sorted(selected, key=lambda device: device.process_index))


def check_data_parallel(agent: object, devices: Sequence[Device]) -> None:
    """Raises `ConfigError` unless one run of `agent` can be sharded over `devices`."""
    if getattr(agent, "kernels", None) == "triton":
        raise ConfigError('kernels="triton" cannot be used with data_parallel; use kernels="auto"')
    num_envs = getattr(agent, "num_envs", None)
    if num_envs and num_envs % len(devices):
        raise ConfigError(
            f"data_parallel over {len(devices)} devices needs a num_envs that is a multiple of "
            f"{len(devices)}, got {num_envs}"
        )


def get_replicated_sharding(devices: Sequence[Device]) -> NamedSharding:
    """Returns the sharding of an array that has a full copy on each of `devices`."""
    return NamedSharding(Mesh(np.array(devices), _BATCH_AXIS), PartitionSpec())


def wrap_data_parallel[*Args, Result](
    function: Callable[[*Args], Result], devices: Sequence[Device], axis: int = 0
) -> Callable[[*Args], Result]:
    """Returns `function` with the sharding constraints enabled, to be called under `jit`.

    In its arguments and results, each `EnvShardedState` is sharded along `axis`, and every other
    array is replicated.
    """
    replicated = get_replicated_sharding(devices)
    sharded = replicated.update(spec=PartitionSpec(*[None] * axis, _BATCH_AXIS))

    def constrain_node(node: PyTree) -> PyTree:
        sharding = sharded if _is_env_sharded(node) else replicated
        return jax.lax.with_sharding_constraint(node, sharding)

    def constrain_tree[Tree](tree: Tree) -> Tree:
        return jax.tree.map(constrain_node, tree, is_leaf=_is_env_sharded)

    @functools.wraps(function)
    def call(*args: *Args) -> Result:
        with jax.sharding.use_abstract_mesh(replicated.mesh.abstract_mesh):
            return constrain_tree(function(*constrain_tree(args)))

    return call


def split[Tree](batch: Tree) -> Tree:
    """Returns `batch` with each `[B, ...]` array sharded by row, if `B` >= the device count."""
    if not (device_count := _count_devices()):
        return batch

    def shard_rows(array: jax.Array) -> jax.Array:
        if len(array) < device_count:
            return array
        return jax.lax.with_sharding_constraint(array, PartitionSpec(_BATCH_AXIS))

    return jax.tree.map(shard_rows, batch)


def replicate_tree[Tree](tree: Tree) -> Tree:
    """Returns `tree` with a full copy of each array on every device."""
    return jax.lax.with_sharding_constraint(tree, PartitionSpec()) if _count_devices() else tree


def map_shards[Batch, Result](
    function: Callable[[Batch, PRNGKey], Result], batch: Batch, key: PRNGKey
) -> Result:
    """Returns `function(batch, key)`, computed by each device on its shard with a separate key.

    It is for work that the compiler cannot partition from sharding constraints alone.
    """
    if not (device_count := _count_devices()):
        return function(batch, key)
    spec = PartitionSpec(_BATCH_AXIS)
    return jax.shard_map(
        lambda shard, keys: function(shard, keys[0]), in_specs=spec, out_specs=spec, check_vma=False
    )(batch, jax.random.split(key, device_count))


def _count_devices() -> int:
    """Returns the number of devices that the run is sharded over, or 0 if it is not sharded."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[_BATCH_AXIS] if _BATCH_AXIS in mesh.auto_axes else 0


def _is_env_sharded(node: object) -> bool:
    return isinstance(node, EnvShardedState)
