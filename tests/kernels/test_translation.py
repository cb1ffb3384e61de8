"""Each translated primitive against JAX, on edge values."""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
import triton.language as tl
from helpers.probes import to_numpy
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from purejaxrl._jax.compilation import iterate_equations
from purejaxrl.kernels import translation
from purejaxrl.kernels.launch import define_function, launch_kernel
from purejaxrl.kernels.packing import count_fields, get_row_types, pack_fields, unpack_fields
from purejaxrl.kernels.tiles import load_fields, select_run, store_fields
from purejaxrl.kernels.translation import UnsupportedError, translator
from purejaxrl.kernels.translation.elementwise import ELEMENTWISE_RULES

MAGNITUDES = [0, 1e-30, 1e-6, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 20, 100, 300, 3e9, 5e9, 1e30, np.inf]
FLOATS = np.float32([*MAGNITUDES, *np.negative(np.float32(MAGNITUDES)), np.nan])
INTEGER_DTYPES = ["int32", "uint32", "int16", "uint16", "int8", "uint8"]
BOOLEANS = np.array([False, True])
RANDOM = np.random.default_rng(0)
MATRICES = np.float32(RANDOM.normal(size=(8, 3, 4)))
# Ties, infinities and NaN in every position.
VECTORS = np.float32(list(itertools.product([-np.inf, 0, 2, np.inf, np.nan], repeat=3)))
INDICES = np.int32(list(itertools.product([-(2**31), -5, -1, 0, 1, 2, 3, 4, 2**31 - 1], repeat=2)))
COMPARISONS = "eq ne lt le gt ge max min"


def create_integers(dtype):
    bounds = np.iinfo(dtype)
    values = [bounds.min, bounds.min + 1, -7, -1, 0, 1, 2, 7, bounds.bits - 1, bounds.bits, 40]
    return np.unique(np.int64([*values, bounds.max]).astype(dtype))


def create_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def apply_lax_functions(names, *args):
    return {name: getattr(lax, name)(*args) for name in names.split()}


def convert_to_each_dtype(x):
    return {dtype: x.astype(dtype) for dtype in ("bool", "float32", *INTEGER_DTYPES)}


def apply_float_functions(x):
    names = (
        "abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc erf_inv exp exp2 expm1 "
        "floor is_finite log log1p logistic neg rsqrt sign sin sinh sqrt square tan tanh"
    )
    return {
        "unary": apply_lax_functions(names, x),
        "signed zeros": {name: 1 / y for name, y in apply_lax_functions("neg abs sign", x).items()},
        "round": [lax.round(x, method) for method in lax.RoundingMethod],
        "integer_pow": [lax.integer_pow(x, n) for n in (-3, -1, 0, 1, 2, 5)],
        "tanh's derivative": jax.grad(jnp.tanh)(x),
        "bits": lax.bitcast_convert_type(jnp.nan_to_num(x), jnp.int32),
        "constants": [jnp.where(x > 0, value, 1.0) for value in (np.inf, -np.inf, np.nan, 1e-30)],
        "converted": convert_to_each_dtype(x),
    }


def apply_float_operators(x, y):
    return apply_lax_functions(f"{COMPARISONS} add sub mul div rem pow atan2", x, y) | {
        "clamp": lax.clamp(x, y, 2.0),
        "nextafter": lax.nextafter(jnp.where(x == 0, 1, x), y),  # XLA may flush a subnormal
        "integer exponent": lax.pow(x, jnp.clip(y, -3, 3).astype(jnp.int32)),
        "add_any": jax.grad(lambda z: jnp.sin(z) + z * 2)(jnp.clip(x, -3, 3)),
    }


def apply_integer_operators(x, y):
    names = (
        f"{COMPARISONS} add sub mul div rem bitwise_and bitwise_or bitwise_xor shift_left "
        "shift_right_logical shift_right_arithmetic"
    )
    is_signed = jnp.issubdtype(x.dtype, jnp.signedinteger)
    return {
        "binary": apply_lax_functions(names, x, y),
        "unary": apply_lax_functions("bitwise_not neg sign square" + " abs" * is_signed, x),
        "python": [operator.floordiv(x, y), operator.mod(x, y), x**3],
        "select_n": lax.select_n(jnp.clip(y, 0, 2).astype(jnp.int32), x, y, x + y),
        "converted": convert_to_each_dtype(x),
    }


def apply_boolean_operators(x, y):
    results = apply_lax_functions(f"{COMPARISONS} bitwise_and bitwise_or bitwise_xor", x, y)
    return results | {"not": ~x, "where": jnp.where(x, y, ~y)} | convert_to_each_dtype(x)


def reduce_vector(x):
    flags = x > 0
    return {
        "reductions": [x.sum(), x.prod(), x.max(), x.min(), x.argmax(), x.argmin()],
        "booleans": [flags.all(), flags.any(), lax.reduce_xor(flags, (0,)), flags.argmax()],
        "cumulative": [
            apply_lax_functions("cumsum cumprod cummax cummin", x, 0, reverse)
            for reverse in (False, True)
        ],
    }


def rearrange_matrix(x):
    cube = x.reshape(2, 3, 2)
    return {
        "views": [x.T, x[::-1, 1::2], x[None].squeeze(0), lax.reshape(x, (6, 2), (1, 0))],
        "joined": [jnp.concatenate([x, -x], 1), jnp.stack([x, -x], 1), jnp.tile(x, (2, 1))],
        "separated": [jnp.split(x, [1, 3], 1), jnp.unstack(x, axis=1)],
        "pad": lax.pad(x, x[0, 0], [(1, -1, 0), (-1, 2, 1)]),
        "broadcast": lax.broadcast_in_dim(x, (3, 2, 4), (0, 2)) * jnp.arange(4.0)[None, None],
        "axes": [cube.sum((0, 2)), cube.argmax(1), jnp.cumsum(cube, 1)],
        "dot": [
            x @ x.T,
            x[0] @ x[1],
            jnp.einsum("abc,dbc->bda", cube, -cube),
            jnp.outer(x[0], x[1]),
        ],
    }


def index_matrix(x, indices):
    row, column = indices
    return {
        "dynamic_slice": lax.dynamic_slice(x, (row, column), (2, 2)),
        "dynamic_update_slice": lax.dynamic_update_slice(x, -x[:2, :2], (row, column)),
        "static": [x[np.array([2, 0])], x.at[1, 2].set(5.0)],
        "gather": [x.at[indices, 1:3].get(mode=mode) for mode in ("clip", "fill")],
        "columns": x.at[:, indices].get(mode="fill", fill_value=-1),
        "batched gather": jnp.take_along_axis(x[:2], indices[:, None], 1),
        "batched scatter": jax.vmap(lambda y, i: y.at[i].add(1.0))(x[:2], indices),
        "set": [x.at[row, column].set(7.0, mode=mode) for mode in ("clip", "drop")],
        "combine": [
            getattr(x.at[:, indices], name)(x[:, :2])
            for name in ("add", "subtract", "multiply", "min", "max")
        ],
    }


def apply_control_flow(x, indices):
    def step(total, value):
        return total * x[0, 0] + value, total

    identity = jax.custom_vjp(lambda y: y)
    identity.defvjp(lambda y: (y, None), lambda _, cotangent: (cotangent,))
    sine = jax.custom_batching.custom_vmap(jnp.sin)
    sine.def_vmap(lambda _, is_batched, y: (jnp.sin(y), *is_batched))
    return {
        "switch": lax.switch(indices[0], [jnp.sin, jnp.cos, jnp.abs], x[0]),
        "scan": [lax.scan(step, x[0], x, reverse=reverse) for reverse in (False, True)],
        "fori_loop": lax.fori_loop(0, 3, lambda i, y: y + x[i], x[0]),
        "platform": lax.platform_dependent(x, tpu=jnp.zeros_like, default=jnp.negative),
        "calls": [
            call(x[0])
            for call in (jax.nn.relu, identity, jax.checkpoint(jnp.sin), lax.stop_gradient)
        ],
        "custom_vmap": sine(x[0]),
        "identities": [
            lax.optimization_barrier(x[0]),
            jnp.array(x[0], copy=True),
            checkpoint_name(x[0], "row"),
        ],
    }


def sample_random_values(key, number):
    first, second = jax.random.split(key)
    return {
        "keys": [jax.random.clone(first), jax.random.fold_in(key, number), jax.random.key(number)],
        "selected key": lax.cond(number > 0, lambda: first, lambda: second),
        "raw key": jax.random.split(jax.random.key_data(key)),
        "bits": [jax.random.bits(first, (2,), dtype) for dtype in ("uint32", "uint8")],
        "normal": jax.random.normal(second, (2,)),
        "randint": jax.random.randint(second, (), -3, 9),
    }


CASES = {
    "float functions": (apply_float_functions, FLOATS),
    "float operators": (apply_float_operators, *create_pairs(FLOATS)),
    **{
        dtype: (apply_integer_operators, *create_pairs(create_integers(dtype)))
        for dtype in INTEGER_DTYPES
    },
    "bool": (apply_boolean_operators, *create_pairs(BOOLEANS)),
    "reductions": (reduce_vector, VECTORS),
    "rearrangements": (rearrange_matrix, MATRICES),
    "indexing": (index_matrix, np.resize(MATRICES, (len(INDICES), 3, 4)), INDICES),
    "control flow": (apply_control_flow, np.resize(MATRICES, (len(INDICES), 3, 4)), INDICES),
    "random": (sample_random_values, jax.random.split(jax.random.key(0), 9), INDICES[:9, 1]),
}


@triton.jit
def map_kernel(
    captured,
    inputs,
    outputs,
    ADDRESSES: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    CAPTURED_FIELDS: tl.constexpr,
    INPUT_FIELDS: tl.constexpr,
    FUNCTION: tl.constexpr,
):
    captured, inputs, outputs = select_run((captured, inputs, outputs), ADDRESSES)
    rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    fields = load_fields(inputs + tl.minimum(rows, ROW_COUNT - 1) * INPUT_FIELDS, INPUT_FIELDS)
    results = FUNCTION(load_fields(captured, CAPTURED_FIELDS), fields)[0]
    store_fields(outputs + rows * len(results), results, rows < ROW_COUNT)


def map_in_kernel(function, *args):
    """Returns `jax.vmap(function)(*args)`, computed in a Triton kernel."""
    row_types, row_count, translator = get_row_types(args), len(args[0]), translation.Translator()
    inputs = translation.create_inputs("fields", row_types)
    outputs, output_types = translator.translate(function, row_types, inputs)
    groups = [translation.flatten_elements(outputs)]
    captured = pack_fields(translator.captured_arrays)
    (fields,) = launch_kernel(
        map_kernel,
        [captured, pack_fields(args, (row_count,))],
        [jax.ShapeDtypeStruct((row_count, count_fields(output_types)), jnp.int32)],
        (triton.cdiv(row_count, 256),),
        8,
        ROW_COUNT=row_count,
        TILE_ROWS=256,
        CAPTURED_FIELDS=len(captured),
        INPUT_FIELDS=count_fields(row_types),
        FUNCTION=define_function(translation.generate_source("f", ["captured", "fields"], groups)),
    )
    return unpack_fields(fields, output_types)


@pytest.mark.parametrize("case", CASES)
def test_translation_matches_jax(case):
    function, *args = CASES[case]
    actual = to_numpy(jax.jit(map_in_kernel, static_argnums=0)(function, *args))
    # Row by row, since `vmap` would turn one primitive into another.
    expected = to_numpy(jax.jit(lambda rows: lax.map(lambda row: function(*row), rows))(args))
    mismatches = []
    leaf_pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, actual_leaf), expected_leaf in leaf_pairs:
        assert actual_leaf.dtype == expected_leaf.dtype
        is_equal = actual_leaf == expected_leaf
        if actual_leaf.dtype.kind == "f":
            is_equal = np.isclose(actual_leaf, expected_leaf, 2e-5, 1e-6, equal_nan=True)
        for row in np.flatnonzero(~is_equal.reshape(len(is_equal), -1).all(axis=1))[:3]:
            name, inputs = jax.tree_util.keystr(path), [to_numpy(arg)[row] for arg in args]
            mismatches.append(f"{name} of {inputs}: {actual_leaf[row]} != {expected_leaf[row]}")
    assert not mismatches, "\n".join(mismatches)


def test_translation_cases_cover_every_rule():
    jaxprs = [
        jax.make_jaxpr(function)(*(arg[0] for arg in args)) for function, *args in CASES.values()
    ]
    covered = {equation.primitive.name for jaxpr in jaxprs for equation in iterate_equations(jaxpr)}
    rules = {*ELEMENTWISE_RULES, *translator.SHAPED_RULES, *translator.CALL_PRIMITIVES}
    # `test_kernels_match_xla_inside_shard_map` covers the exception.
    assert (rules | translator.IDENTITY_PRIMITIVES) - covered == {"reshard"}


def test_captured_values_are_batched_under_nested_vmap():
    def scale_rows(factor, offsets):
        return map_in_kernel(lambda x: x * factor + offsets[1], jnp.arange(3.0))

    factors, offsets = np.float32([2, 3]), np.float32([[0, 10], [0, 20], [0, 30]])
    actual = jax.jit(jax.vmap(jax.vmap(scale_rows, (0, None)), (None, 0)))(factors, offsets)
    expected = np.arange(3) * factors[:, None] + offsets[:, 1, None, None]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jnp.sort, "primitive sort has no Triton translation"),
        (lambda x: lax.while_loop(lambda y: y[0] < 1, jnp.exp, x), "primitive while"),
        (lambda x: x.astype(jnp.float16).astype(jnp.float32), "dtype float16"),
        (lambda x: jnp.tile(x, 100).sum(), r"shape \(300,\) must have 1 to 256 elements"),
        (lambda x: lax.fori_loop(0, 10**6, lambda _, y: y * y, x), "more than 12000 scalar"),
        (lambda x: jax.debug.print("{}", x) or x, "side effect"),
        (lambda x: jax.random.uniform(jax.random.key(x.argmax(), impl="rbg")), "dtype key<rbg>"),
    ],
)
def test_translation_error_names_unsupported_operation(function, message):
    with pytest.raises(UnsupportedError, match=message):
        map_in_kernel(function, VECTORS)


def test_translation_ignores_unused_unsupported_result():
    actual = map_in_kernel(lambda x: (jnp.sort(x), -x)[1], MATRICES[0])
    np.testing.assert_array_equal(actual, -MATRICES[0])
