"""Checkpoints in host memory, and their conversion from and to pytrees.

A checkpoint is the state or a policy of one run, as arrays keyed by pytree path.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxrl.errors import ConfigError
from purejaxrl.experiments.storage.migrations.upgrade import LegacyArrays
from purejaxrl.type_aliases import PyTree

Arrays = dict[str, np.ndarray]  # the leaves of a pytree, by path
CheckpointArrays = Mapping[str, np.ndarray]  # like `Arrays`, but possibly copied to the host lazily


class CheckpointKey(NamedTuple):
    """Identifies a checkpoint.

    Attributes:
        kind: "state", "policy", "best", or a prefix with a step count, such as "snapshot-400".
        run: The index of the run.
    """

    kind: str
    run: int


type CheckpointReader = Callable[[CheckpointKey], Arrays | None]
type ArrayReader = Callable[[jax.Array], np.ndarray]  # copies an array to the host


class CheckpointCache:
    """Holds checkpoints in memory, and reads the others from a run directory.

    Args:
        read_saved: Returns a checkpoint from the directory, or None if it is not there.
        list_saved_keys: Returns the keys of the checkpoints in the directory.

    Attributes:
        items: The checkpoints in memory.
        unsaved_keys: The keys of the checkpoints that the next save must write.
    """

    def __init__(
        self,
        read_saved: CheckpointReader = lambda _: None,
        list_saved_keys: Callable[[], Iterable[CheckpointKey]] = tuple,
    ) -> None:
        self.items: dict[CheckpointKey, CheckpointArrays] = {}
        self.unsaved_keys: set[CheckpointKey] = set()
        self._read_saved, self._list_saved_keys = read_saved, list_saved_keys
        self._live_readers: Sequence[CheckpointReader] = ()

    def put(
        self, kind: str, runs: Sequence[int], checkpoints: Sequence[CheckpointArrays], to_save: bool
    ) -> None:
        """Stores a checkpoint for each run. `to_save` is False if another process saves them."""
        for run, checkpoint in zip(runs, checkpoints, strict=True):
            key = CheckpointKey(kind, int(run))
            self.items[key] = checkpoint
            if to_save:
                self.unsaved_keys.add(key)

    def get(self, kind: str, run: int) -> Arrays | None:
        """Returns the latest checkpoint of this kind for `run`, or None if there is none."""
        key = CheckpointKey(kind, int(run))
        for read_live in self._live_readers:
            if (arrays := read_live(key)) is not None:
                return arrays
        return dict(self.items[key]) if key in self.items else self._read_saved(key)

    def list_kinds(self, run: int) -> set[str]:
        """Returns the kinds of checkpoint that exist for `run`, in memory or on the disk."""
        return {key.kind for key in (*self.items, *self._list_saved_keys()) if key.run == run}

    @contextlib.contextmanager
    def use_live_readers(self, readers: Sequence[CheckpointReader]) -> Iterator[None]:
        """Makes `get` try `readers` first. They read runs in training, and are not cached."""
        self._live_readers = readers
        try:
            yield
        finally:
            self._live_readers = ()

    def count_unsaved_bytes(self) -> int:
        """Returns the total size of the checkpoints that the next save will write."""
        return sum(array.nbytes for key in self.unsaved_keys for array in self.items[key].values())

    def evict_entries(self, *kind_prefixes: str) -> None:
        """Removes from memory the checkpoints whose kind starts with one of `kind_prefixes`."""
        self.items = {
            key: checkpoint
            for key, checkpoint in self.items.items()
            if not key.kind.startswith(kind_prefixes)
        }


def copy_batch_rows(tree: PyTree, rows: Iterable[int], read_array: ArrayReader) -> list[Arrays]:
    """Returns a checkpoint for each of `rows`, which index the first axis of `tree`'s leaves."""
    views = view_batch_rows(tree, rows, read_array)
    return [{path: np.array(array) for path, array in view.items()} for view in views]


def view_batch_rows(
    tree: PyTree, rows: Iterable[int], read_array: ArrayReader, lazily: bool = False
) -> list[CheckpointArrays]:
    """Returns a checkpoint for each of `rows` that shares the memory of a batched pytree.

    The arrays of `tree` must not change afterwards. If `lazily` is true, each stays on its device
    until it is first read.
    """
    arrays: dict[str, jax.Array | np.ndarray] = {}
    for path, leaf in _flatten_by_path(tree).items():
        array = jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf
        arrays[path] = array if lazily else read_array(array)
    return [_BatchRowView(arrays, row) for row in rows]


class _BatchRowView(CheckpointArrays):
    """One row of each array of a batch. All rows of the batch share the `arrays` dict."""

    def __init__(self, arrays: dict[str, jax.Array | np.ndarray], row: int) -> None:
        self._arrays, self._row = arrays, row

    def __getitem__(self, path: str) -> np.ndarray:
        # Replacing the entry frees the device memory.
        array = self._arrays[path] = np.asarray(self._arrays[path])
        return array[self._row, ...]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def restore_pytree(
    template: PyTree,
    checkpoints: Arrays | list[Arrays],
    description: str,
    put_on_device: Callable[[np.ndarray], PyTree] = lambda array: array,
) -> PyTree:
    """Returns a pytree with the structure of `template` and the arrays of `checkpoints`.

    Args:
        template: The shapes and dtypes of one run's pytree.
        checkpoints: One checkpoint, or a list of them to stack on a new first axis.
        description: What the checkpoints hold, for error messages.
        put_on_device: Applied to each array.

    Raises:
        ConfigError: If a path, a shape or a dtype differs from `template`, after any migration.
    """
    leaves = _flatten_by_path(template)
    raw_template = {
        path: jax.eval_shape(jax.random.key_data, leaf) if _is_prng_key(leaf) else leaf
        for path, leaf in leaves.items()
    }
    if isinstance(checkpoints, list):
        rows = [_match_template(row, raw_template, description) for row in checkpoints]
        arrays = {path: np.stack([row[path] for row in rows]) for path in leaves}
    else:
        arrays = _match_template(checkpoints, raw_template, description)
    restored_leaves = (
        jax.random.wrap_key_data(put_on_device(arrays[path]), dtype=leaf.dtype)
        if _is_prng_key(leaf)
        else put_on_device(arrays[path])
        for path, leaf in leaves.items()
    )
    return jax.tree.unflatten(jax.tree.structure(template), restored_leaves)


def format_dtype_shape(array: np.ndarray | jax.ShapeDtypeStruct | None) -> str:
    """Returns text such as `float32[2, 3]`, or `absent` for None."""
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"


def _match_template(
    arrays: Arrays, template: dict[str, jax.ShapeDtypeStruct], description: str
) -> Arrays:
    """Returns `arrays` in the current format, or raises `ConfigError` if they do not match."""
    if isinstance(arrays, LegacyArrays):
        arrays = arrays.upgrade(template)
    for path in dict.fromkeys([*template, *arrays]):
        actual, expected = (format_dtype_shape(x.get(path)) for x in (arrays, template))
        if actual != expected:
            raise ConfigError(
                f"the saved {description} does not fit this agent and environment: "
                f"{path} is {actual}, expected {expected}"
            )
    return arrays


def _flatten_by_path(tree: PyTree) -> dict[str, PyTree]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _is_prng_key(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
