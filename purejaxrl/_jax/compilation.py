"""Compilation for a target device, and eviction of compiled programs."""

import contextlib
import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.extend import core

from purejaxrl._jax.threefry import fuse_threefry
from purejaxrl._jax.tracing import are_concrete, is_traced
from purejaxrl.type_aliases import Device, PyTree, Untyped

type CompilerOptions = dict[str, int | str]

CPU_COMPILER_OPTIONS: CompilerOptions = {
    # XLA leaves half of an AVX-512 register unused by default. Other CPUs ignore this option.
    "xla_cpu_prefer_vector_width": 512,
    # LLVM's level 3 takes 1.5 times as long to compile, and its code is no faster.
    "xla_backend_optimization_level": 2,
}
# XLA splits even a kernel of microseconds among threads, and waking them takes longer than that.
_SINGLE_THREAD_OPTIONS: CompilerOptions = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# Intra-op parallelism is faster only if a layer has more outputs than this for its full batch.
MAX_SMALL_PRODUCT = 2**15
# It is also faster if an environment compares this many pairs at once, as in collision detection.
MAX_SMALL_COMPARISON = 2**18

# Linux's default `vm.max_map_count`. On a CPU, one agent's programs use 1,000 to 4,000 memory maps,
# and a compilation that exceeds the limit crashes the process.
_MAX_MMAP_COUNT = 65_530
# Cached programs are evicted once the process uses more than this fraction of the limit.
MAX_MMAP_USAGE_FRACTION = 0.5
# The number of agents whose programs fit in the remaining fraction.
MAX_PROGRAMS = 8


def get_target_device() -> Device:
    """Returns JAX's default device, which is the one that traced programs are tuned for."""
    device = jax.config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def use_target_device(device: Device) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which programs are tuned for the platform of `device`.

    JAX's caches are keyed by the default device, so it changes only if the platform does.
    """
    if device.platform == get_target_device().platform:
        return contextlib.nullcontext()
    return jax.default_device(device.client.local_devices()[0])


def get_compute_capability() -> float | None:
    """Returns the target device's compute capability, or None unless it is an NVIDIA GPU."""
    device = get_target_device()
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.casefold()
    return float(device.compute_capability) if is_cuda else None


def is_gpu_target() -> bool:
    """Returns whether to tune for a GPU, where every kernel launch takes a microsecond or two."""
    return get_target_device().platform == "gpu"


def prevent_cpu_fusion[Tree](tree: Tree) -> Tree:
    """Returns `tree` behind an optimisation barrier on a CPU, and unchanged on an accelerator.

    On an accelerator the barrier would only add a kernel launch.
    """
    return jax.lax.optimization_barrier(tree) if get_target_device().platform == "cpu" else tree


def compute_if[Result](
    condition: jax.Array, compute: Callable[[], Result], default: Result
) -> Result:
    """Returns `compute()` if `condition` is true, and otherwise `default`.

    On a GPU a conditional synchronises with the host, so there it always computes and then selects.
    """
    if is_gpu_target():
        return jax.tree.map(functools.partial(jnp.where, condition), compute(), default)
    return jax.lax.cond(condition, compute, lambda: default)


def get_compiler_options(
    platform: str, disable_intra_op_parallelism: bool = False
) -> CompilerOptions | None:
    """Returns the XLA options for an outermost `jit` on devices of `platform`."""
    if platform != "cpu":
        return None
    return CPU_COMPILER_OPTIONS | (_SINGLE_THREAD_OPTIONS if disable_intra_op_parallelism else {})


def iterate_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields every equation of `jaxpr`, including those in its loops, branches and calls."""
    yield from jaxpr.eqns
    for inner_jaxpr in core.subjaxprs(jaxpr):
        yield from iterate_equations(inner_jaxpr)


def is_small_program(jaxpr: core.Jaxpr) -> bool:
    """Returns whether `jaxpr` has network layers, and is too small for intra-op parallelism."""

    def get_max_output_size(*primitives: core.Primitive) -> int:
        output_types: list[Untyped] = [
            equation.outvars[0].aval
            for equation in iterate_equations(jaxpr)
            if equation.primitive in primitives
        ]
        return max((output.size for output in output_types), default=0)

    layer_primitives = core.primitives.dot_general_p, core.primitives.conv_general_dilated_p
    return (
        0 < get_max_output_size(*layer_primitives) <= MAX_SMALL_PRODUCT
        and get_max_output_size(core.primitives.eq_p) <= MAX_SMALL_COMPARISON
    )


def call_per_shard[*Args, Result](function: Callable[[*Args], Result], *args: *Args) -> Result:
    """Returns `function(*args)`, also inside a `shard_map` with `check_vma=True`.

    That check rejects every loop whose carry starts as a constant, including the loops of a user's
    environment or optimiser. So it is disabled for the call, and every result is marked varying.
    """
    tracers = [leaf for leaf in jax.tree.leaves(args) if is_traced(leaf)]
    varying_axes = {axis for leaf in tracers for axis in jax.typeof(leaf).manual_axis_type.varying}
    if not varying_axes:
        return function(*args)
    replicated = jax.sharding.PartitionSpec()
    unchecked = jax.shard_map(function, in_specs=replicated, out_specs=replicated, check_vma=False)
    # An eager `shard_map` cannot contain another, so the inner one is jitted.
    return jax.lax.pcast(jax.jit(unchecked)(*args), tuple(varying_axes), to="varying")


def jit_with_cpu_options[**Args, Result](
    function: Callable[Args, Result], device: Device | None = None
) -> Callable[..., Result]:
    """Returns `function`, jitted with `get_compiler_options`. It takes positional arguments only.

    JAX forbids compiler options on a nested `jit`, so they apply only to an outermost call. The
    program is tuned for `device`, or else for the device that the arguments are committed to.
    Its compiled programs may be evicted, as those of `jit_with_eviction` may.
    """
    counted_function = _library_programs.count_traces(fuse_threefry(function))
    nested_jit = _library_programs.register(jax.jit(counted_function))
    is_small_by_jaxpr = weakref.WeakKeyDictionary[core.Jaxpr, bool]()

    @functools.cache
    def get_outermost_jit(platform: str, is_small: bool) -> Callable[..., Result]:
        options = get_compiler_options(platform, disable_intra_op_parallelism=is_small)
        return _library_programs.register(jax.jit(counted_function, compiler_options=options))

    @functools.wraps(function)
    def call(*args: PyTree) -> Result:
        _library_programs.evict_if_needed()
        # Inside a `jit` even a constant is traced, which reveals a caller with concrete `args`.
        leaves = jax.tree.leaves((jax.device_put(0), args))
        if not are_concrete(leaves):
            return call_per_shard(nested_jit, *args)
        committed_devices = (
            min(leaf.devices(), key=id) for leaf in leaves if getattr(leaf, "committed", False)
        )
        target_device = device or next(committed_devices, get_target_device())
        with use_target_device(target_device):
            jaxpr = nested_jit.trace(*args).jaxpr.jaxpr
            if jaxpr not in is_small_by_jaxpr:
                is_small_by_jaxpr[jaxpr] = is_small_program(jaxpr)
            return get_outermost_jit(target_device.platform, is_small_by_jaxpr[jaxpr])(*args)

    return call


def jit_with_eviction[**Args, Result](
    function: Callable[Args, Result], static_argnames: Sequence[str] = ()
) -> Callable[Args, Result]:
    """Returns `function`, jitted so that its programs are evicted if memory maps run low."""
    counted_function = _library_programs.count_traces(fuse_threefry(function))
    jitted = _library_programs.register(jax.jit(counted_function, static_argnames=static_argnames))

    @functools.wraps(function)
    def call(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        _library_programs.evict_if_needed()
        return jitted(*args, **kwargs)

    return call


def evict_compilation_cache() -> None:
    """Clears all of JAX's caches, the user's included, if memory maps run low.

    Only `run` may call this. The pure functions must leave the user's programs cached.
    """
    # Counting the maps takes milliseconds, and a compilation that adds many takes seconds.
    _evict_once_per_second(int(time.monotonic()))


def get_mmap_usage_fraction() -> float:
    """Returns the fraction of Linux's default limit on memory maps that this process uses."""
    maps_path = Path("/proc/self/maps")
    return maps_path.read_bytes().count(b"\n") / _MAX_MMAP_COUNT if maps_path.exists() else 0.0


@functools.lru_cache(maxsize=1)
def _evict_once_per_second(second: int) -> None:
    if get_mmap_usage_fraction() > MAX_MMAP_USAGE_FRACTION:
        jax.clear_caches()


@dataclasses.dataclass
class _ProgramRegistry:
    """Jitted functions whose programs can be evicted without affecting any other function's.

    Attributes:
        jitted_functions: The registered results of `jax.jit`.
        trace_count: The number of programs that they have traced since the last eviction.
        checked_trace_count: The `trace_count` at which the memory maps were last counted.
    """

    jitted_functions: weakref.WeakSet[Untyped] = dataclasses.field(default_factory=weakref.WeakSet)
    trace_count: int = 0
    checked_trace_count: int = 0

    def register[Jitted](self, jitted: Jitted) -> Jitted:
        """Returns `jitted`, after adding it to the functions whose programs may be evicted."""
        self.jitted_functions.add(jitted)
        return jitted

    def count_traces[**Args, Result](
        self, function: Callable[Args, Result]
    ) -> Callable[Args, Result]:
        """Returns a wrapper of `function` that increments `trace_count` when `jit` traces it."""

        @functools.wraps(function)
        def call(*args: Args.args, **kwargs: Args.kwargs) -> Result:
            self.trace_count += 1
            return function(*args, **kwargs)

        return call

    def evict_if_needed(self) -> None:
        """Clears the registered functions' caches if memory maps run low.

        Up to `MAX_PROGRAMS` programs are always kept. Otherwise a process whose other programs use
        most of the memory maps would compile again on every call.
        """
        if self.trace_count <= max(MAX_PROGRAMS, self.checked_trace_count):
            return
        self.checked_trace_count = self.trace_count
        if get_mmap_usage_fraction() > MAX_MMAP_USAGE_FRACTION:
            for jitted in list(self.jitted_functions):
                jitted.clear_cache()
            self.trace_count = self.checked_trace_count = 0


_library_programs = _ProgramRegistry()
