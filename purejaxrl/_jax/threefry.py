"""A CPU lowering of Threefry, JAX's default random bit generator, as a single kernel.

JAX lowers each call to a loop, which XLA compiles into about seven kernels. Unrolled on arrays, the
hash makes XLA's fusion take exponential time. Here it is unrolled on scalars, inside one
`stablehlo.map`. The bits are the same.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax._src.interpreters import mlir
from jax._src.random.threefry2x32 import _threefry2x32_lowering
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.extend.random import threefry2x32_p

from purejaxrl.type_aliases import Untyped

_WORD_BITS = np.uint64(32)

_call_p = core.create_call_primitive("fuse_threefry")
_map_p = core.Primitive("map_threefry")


def fuse_threefry[**Args, Result](function: Callable[Args, Result]) -> Callable[Args, Result]:
    """Returns `function` with this lowering, for use under `jit`.

    Code outside `function`, and a program for an accelerator or for several devices, is unaffected.
    """

    @functools.wraps(function)
    def call(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        if jax.config.jax_disable_jit:
            return function(*args, **kwargs)
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        results = _call_p.bind(*traced.consts, call_jaxpr=traced.replace(consts=None))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _lower_call(context: Untyped, *operands: Untyped, **params: Untyped) -> Sequence[Untyped]:
    module_context = context.module_context
    device_count = getattr(module_context.axis_context, "num_devices", None)
    if tuple(module_context.platforms) == ("cpu",) and device_count == 1:
        parameters = dataclasses.replace(
            module_context.lowering_parameters,
            override_lowering_rules=((threefry2x32_p, _lower_threefry),),
        )
        module_context = module_context.replace(lowering_parameters=parameters)
    context = context.replace(module_context=module_context)
    return mlir.core_call_lowering(
        context, *operands, name=_call_p.name, inline_jax_late=True, **params
    )


@jax.enable_x64()
def _lower_threefry(context: Untyped, *operands: Untyped) -> Sequence[Untyped]:
    return mlir.lower_fun(_hash_arrays)(context, *operands)


def _hash_arrays(*arrays: Array) -> tuple[Array, Array]:
    words = jnp.broadcast_arrays(*arrays)
    # LLVM vectorises a flat map in a kernel of its own, but not one with a short last axis.
    packed = jax.lax.optimization_barrier(_map_p.bind(*map(jnp.ravel, words)))
    packed = packed.reshape(words[0].shape)
    return (packed >> _WORD_BITS).astype(np.uint32), packed.astype(np.uint32)


def _hash_scalars(key_0: Array, key_1: Array, count_0: Array, count_1: Array) -> Array:
    """Returns both 32-bit words of the hash in one 64-bit word, since a map has a single result."""
    high, low = _threefry2x32_lowering(key_0, key_1, count_0, count_1, use_rolled_loops=False)
    return high.astype(np.uint64) << _WORD_BITS | low.astype(np.uint64)


def _lower_map(context: Untyped, *words: Untyped) -> Sequence[Untyped]:
    get_ir_type = functools.partial(mlir.aval_to_ir_type, context.module_context)
    operation = stablehlo.MapOp(get_ir_type(*context.avals_out), words, mlir.dense_int_array([0]))
    scalar_types = [jax.core.ShapedArray((), np.uint32)] * len(words)
    body = operation.computation.blocks.append(*map(get_ir_type, scalar_types))
    with ir.InsertionPoint(body):
        lower_body = mlir.lower_fun(_hash_scalars, multiple_results=False)
        stablehlo.return_(lower_body(context.replace(avals_in=scalar_types), *body.arguments))
    return [operation.result]


_map_p.def_abstract_eval(lambda word, *_: word.update(dtype=np.dtype(np.uint64)))
mlir.register_lowering(_map_p, _lower_map)
mlir.register_lowering(_call_p, _lower_call, cacheable=False)
