import functools

import jax
import jax.numpy as jnp
import pytest
from helpers.probes import assert_close

from purejaxrl._jax import rng_hoisting
from purejaxrl._jax.compilation import iterate_equations
from purejaxrl._jax.rng_hoisting import loop_with_hoisted_rng, scan_with_hoisted_rng

pytestmark = pytest.mark.shipped

KEYS = jax.random.split(jax.random.key(0), 5)  # odd, so the unrolled loop has a remainder


@jax.jit
def add_noise(position, key):
    return position / 2 + jax.random.normal(key, position.shape)


def step_with_two_calls(position, key):
    first_key, second_key = jax.random.split(key)
    position = add_noise(add_noise(position, first_key), second_key)
    return position, position


def step_with_control_flow(position, key):
    trip_count = jax.random.randint(key, (), 0, 4)
    power = jax.lax.fori_loop(0, trip_count, lambda _, value: 2 * value, 1.0)
    position = jax.lax.cond(trip_count > 1, jnp.sin, lambda value: value + power, position)
    return position, {"trip_count": trip_count, "power": power}


def step_with_large_sample(position, key):
    noise = jax.random.uniform(key, (rng_hoisting.MAX_HOISTED_SIZE + 1,))
    return position + noise[-1], noise[:2]


def step_with_key_in_carry(carry, key):
    previous_key, total = carry
    return (key, total + jax.random.normal(previous_key)), key


CASES = {
    "nested jit": (step_with_two_calls, jnp.ones(3)),
    "images": (step_with_two_calls, jnp.ones((2, 3, 2))),
    "empty array": (step_with_two_calls, jnp.ones((2, 0, 4))),
    "control flow": (step_with_control_flow, jnp.ones(3)),
    "large sample": (step_with_large_sample, jnp.ones(3)),
    "key in the carry": (step_with_key_in_carry, (KEYS[0], jnp.float32(0))),
    "no sample": (lambda count, key: (count + 1, (count, 7, None)), jnp.int32(0)),
    "no carry": (lambda _, key: (None, jax.random.uniform(key)), None),
    "python scalar": (lambda total, key: (total + jax.random.uniform(key), total), 0.0),
}


@pytest.mark.parametrize(("step", "carry"), CASES.values(), ids=CASES)
def test_scan_with_hoisted_rng_matches_lax_scan(step, carry):
    def run_both_scans():
        return scan_with_hoisted_rng(step, carry, KEYS), jax.lax.scan(step, carry, KEYS)

    assert_close(*jax.jit(run_both_scans)())


def test_scan_with_hoisted_rng_batches_and_differentiates_closed_over_tracer():
    def compute_final_position(scan, scale):
        def step(position, key):
            return jnp.tanh(position) + scale**2 * jax.random.normal(key), None

        return scan(step, scale, KEYS)[0]

    def compute_gradients(scan):
        value_and_grad = jax.value_and_grad(functools.partial(compute_final_position, scan))
        return jax.jit(jax.vmap(value_and_grad))(jnp.array([0.5, 2]))

    assert_close(compute_gradients(scan_with_hoisted_rng), compute_gradients(jax.lax.scan))


def count_samples_in_loop(function):
    """Returns the number of sampling equations in the body of the innermost loop of `function`."""
    equations = iterate_equations(jax.make_jaxpr(function)().jaxpr)
    *_, loop = (equation for equation in equations if equation.primitive.name in ("scan", "while"))
    body = loop.params["jaxpr" if loop.primitive.name == "scan" else "body_jaxpr"].jaxpr
    return sum(equation.primitive.name == "random_bits" for equation in iterate_equations(body))


@pytest.mark.parametrize(
    ("scan", "step", "expected"),
    [
        pytest.param(jax.lax.scan, step_with_two_calls, 2, id="positive control"),
        pytest.param(scan_with_hoisted_rng, step_with_two_calls, 0, id="hoisted"),
        pytest.param(scan_with_hoisted_rng, step_with_large_sample, 1, id="too large to hoist"),
    ],
)
def test_scan_with_hoisted_rng_moves_sampling_out_of_loop(scan, step, expected):
    assert count_samples_in_loop(lambda: scan(step, jnp.ones(3), KEYS)) == expected


def test_scan_with_hoisted_rng_runs_debug_callback_once_per_step():
    recorded_counts = []

    def step(count, key):
        jax.debug.callback(lambda value: recorded_counts.append(int(value)), count, ordered=True)
        return count + 1, jax.random.uniform(key)

    jax.jit(lambda: scan_with_hoisted_rng(step, jnp.int32(0), KEYS))()
    jax.effects_barrier()
    assert recorded_counts == [0, 1, 2, 3, 4]


def make_indexed_step(is_key_updated):
    def step(carry, index):
        key, position = carry
        step_key = jax.random.fold_in(key, index)
        return step_key if is_key_updated else key, add_noise(position, step_key)

    return step


def run_plain_loop(step, carry, start, count):
    return jax.lax.fori_loop(start, start + count, lambda index, carry: step(carry, index), carry)


@pytest.mark.parametrize("is_key_updated", [False, True])
def test_loop_with_hoisted_rng_matches_fori_loop(is_key_updated):
    @jax.jit
    def run_both_loops(count):
        args = make_indexed_step(is_key_updated), (KEYS[0], jnp.ones(2)), jnp.int32(5), count
        return loop_with_hoisted_rng(*args), run_plain_loop(*args)

    for count in (0, 1, rng_hoisting.RNG_CHUNK_SIZE, rng_hoisting.RNG_CHUNK_SIZE + 3):
        assert_close(*run_both_loops(count))


@pytest.mark.parametrize(
    ("loop", "is_key_updated", "expected"),
    [
        pytest.param(run_plain_loop, False, 1, id="positive control"),
        pytest.param(loop_with_hoisted_rng, False, 0, id="hoisted"),
        pytest.param(loop_with_hoisted_rng, True, 1, id="key depends on carry"),
    ],
)
def test_loop_with_hoisted_rng_moves_sampling_out_of_loop(loop, is_key_updated, expected):
    step, carry = make_indexed_step(is_key_updated), (KEYS[0], jnp.ones(2))
    assert count_samples_in_loop(lambda: loop(step, carry, jnp.int32(5), jnp.int32(3))) == expected
