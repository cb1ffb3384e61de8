"""JAX's persistent compilation cache on a `DiskCache`, and serialisation of compiled programs."""

import contextlib
import contextvars
import io
from collections.abc import Iterator
from typing import cast

import jax
from jax._src import compilation_cache
from jax.experimental import serialize_executable
from jaxlib import _jax

from purejaxrl.disk_cache import DiskCache, open_disk_cache
from purejaxrl.type_aliases import Device, PyTree, Untyped

_MIN_SECONDS_OPTION = "jax_persistent_cache_min_compile_time_secs"
# The entry of JAX's cache that this thread read or wrote last.
_latest_entry = contextvars.ContextVar[bytes | None]("latest_entry")


class _SingleProcessCache:
    """Gives JAX the entries of `disk_cache`, unless the job has several processes.

    A process that found a program would not take part in the others' shared autotuning.
    """

    def __init__(self, disk_cache: DiskCache) -> None:
        self.disk_cache = disk_cache

    def get(self, key: str) -> bytes | None:
        _latest_entry.set(self.disk_cache.get(key) if jax.process_count() == 1 else None)
        return _latest_entry.get()

    def put(self, key: str, value: bytes) -> None:
        _latest_entry.set(value)
        if jax.process_count() == 1:
            self.disk_cache.put(key, value)


class _ProgramPickler(serialize_executable._JaxPjrtPickler):
    """Takes the machine code from an entry of JAX's cache.

    XLA omits the kernels when it serialises a CPU executable that was itself loaded from a cache.
    """

    def __init__(self, file: io.BytesIO, cache_entry: bytes) -> None:
        super().__init__(file)
        decompressed = compilation_cache.decompress_executable(cache_entry)
        self._executable, _ = compilation_cache.extract_executable_and_time(decompressed)

    def persistent_id(self, obj: object) -> object:
        is_executable = isinstance(obj, _jax.LoadedExecutable)
        return ("exec", self._executable) if is_executable else super().persistent_id(obj)


def get_active_cache() -> DiskCache | None:
    """Returns the cache of the enclosing `use_persistent_cache`, if there is one."""
    cache: object = compilation_cache._cache
    return cache.disk_cache if isinstance(cache, _SingleProcessCache) else None


@contextlib.contextmanager
def use_persistent_cache() -> Iterator[None]:
    """Within the block, compiled programs are saved to disk and loaded from it.

    JAX's key is the lowered program, so a changed function never finds an old entry. The options
    `jax_enable_compilation_cache` and `jax_compilation_cache_dir` apply.
    """
    directory = jax.config.jax_compilation_cache_dir
    is_remote = "://" in (directory or "")  # only JAX's own cache can read a URL
    should_open = jax.config.jax_enable_compilation_cache and not (is_remote or get_active_cache())
    disk_cache = open_disk_cache(directory) if should_open else None
    if disk_cache is None:
        yield
        return
    previous_cache, previous_seconds = (
        compilation_cache._cache,
        jax.config.values[_MIN_SECONDS_OPTION],
    )
    compilation_cache._cache = cast(Untyped, _SingleProcessCache(disk_cache))
    jax.config.update(_MIN_SECONDS_OPTION, 0.0)
    try:
        yield
    finally:
        compilation_cache._cache = previous_cache
        jax.config.update(_MIN_SECONDS_OPTION, previous_seconds)
        disk_cache.evict_old_entries()


def compile_and_serialize(lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled, bytes | None]:
    """Compiles a single-device CPU program within `use_persistent_cache`.

    Returns:
        The program, and its bytes without the structures of its arguments and result. Those are
        None if the program did not pass through the cache, or has constants as hidden arguments.
    """
    _latest_entry.set(None)
    program: Untyped = lowered.compile()
    if (cache_entry := _latest_entry.get()) is None or program._params.const_args:
        return program, None
    executable, args_info = program._executable._unloaded_executable, program.args_info
    with io.BytesIO() as file:
        contents = executable, jax.tree.leaves(args_info), program._no_kwargs
        _ProgramPickler(file, cache_entry).dump(contents)
        return program, file.getvalue()


def deserialize_program(
    serialized: bytes, args: tuple[PyTree, ...], output: PyTree, device: Device
) -> jax.stages.Compiled:
    """Loads the bytes of `compile_and_serialize`, which must come from a trusted source.

    `args` and `output` are pytrees with the structures of the program's arguments and result.
    """
    if b"lapack_" in serialized:
        # JAX binds these functions only when it lowers a call to one. An unbound one would crash.
        from jaxlib import lapack

        lapack.prepare_lapack_call("geqrf_ffi", "float32")
    input_tree, output_tree = jax.tree.structure((args, {})), jax.tree.structure(output)
    return serialize_executable.deserialize_and_load(
        serialized, input_tree, output_tree, device.client, [device]
    )
