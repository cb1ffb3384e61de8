"""Coordination of the processes that share an experiment through `jax.distributed`.

Every process makes the same calls in the same order and holds the same metrics table. A decision
that depends on a local clock, signal or exception is synchronized through `ProcessGroup`.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import numpy as np

from purejaxrl._jax.multihost import all_gather_shards, all_gather_stacked
from purejaxrl.errors import ConfigError, summarize_error
from purejaxrl.type_aliases import JSON, Device

MIN_MESSAGE_BYTES = 256


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    """All JAX processes if `is_distributed`, and otherwise the current process alone."""

    is_distributed: bool = False

    @classmethod
    def from_devices(cls, devices: Sequence[Device]) -> Self:
        """Returns the group of the processes that `devices` belong to."""
        return cls(len({device.process_index for device in devices}) > 1)

    @property
    def is_primary(self) -> bool:
        """Whether this process displays progress, calls loggers and manages the run directory."""
        return not self.is_distributed or jax.process_index() == 0

    def all_gather_json(self, value: JSON) -> list[JSON]:
        """Returns the `value` of each process in index order, blocking until all have called."""
        if not self.is_distributed:
            return [value]
        message = json.dumps(value).encode()
        max_length = int(all_gather_stacked(np.array(len(message), np.int32)).max())
        # Each length compiles a program, so messages are padded to a power of two.
        padded = message.ljust(max(MIN_MESSAGE_BYTES, 2 ** max_length.bit_length()))
        messages = all_gather_stacked(np.frombuffer(padded, np.uint8))
        return [json.loads(row.tobytes()) for row in messages]

    def all_reduce_any(self, flag: bool) -> bool:
        """Returns whether `flag` is true in at least one process."""
        return any(self.all_gather_json(bool(flag)))

    def all_reduce_max(self, *values: float) -> list[float]:
        """Returns the maximum of each of `values` over the processes."""
        return [max(column) for column in zip(*self.all_gather_json(values), strict=True)]

    @contextlib.contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raises in every process if the body raises in one. The body must not use collectives."""
        try:
            yield
        except Exception as error:
            self.all_gather_json(summarize_error(error))
            raise
        for process_index, message in enumerate(self.all_gather_json(None)):
            if message:
                raise ConfigError(f"process {process_index} stopped the experiment: {message}")


def gather_array(array: jax.Array | np.ndarray) -> np.ndarray:
    """Returns `array` in host memory. Every process that holds a shard must make this call."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return all_gather_shards(array)


def get_local_rows(array: jax.Array) -> np.ndarray:
    """Returns this process's rows of an array that is sharded along its leading axis."""
    if array.is_fully_addressable:
        return np.asarray(array)
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start)
    return np.concatenate([shard.data for shard in shards])
