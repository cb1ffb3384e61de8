"""Collective operations over all processes of `jax.distributed`."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def all_gather_stacked(local_array: np.ndarray) -> np.ndarray:
    """Returns every process's `local_array`, stacked along a new leading axis."""
    return multihost_utils.process_allgather(local_array)


def all_gather_shards(array: jax.Array) -> np.ndarray:
    """Returns the full value of an array that is sharded over several processes."""
    return multihost_utils.process_allgather(array, tiled=True)
