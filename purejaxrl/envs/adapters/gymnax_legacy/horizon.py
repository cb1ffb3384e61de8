"""Finds the step at which gymnax 0.x code ends an episode, by comparing a counter with a bound."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxrl._jax.comparisons import compute_comparison_operands
from purejaxrl._jax.eager import suspend_tracing
from purejaxrl._jax.tracing import are_concrete, is_traced
from purejaxrl.dtypes import is_key
from purejaxrl.envs.adapters.gymnax_legacy.random_episodes import replace_tracers, sample_action
from purejaxrl.envs.adapters.gymnax_legacy.transition import StepMethod, take_step
from purejaxrl.envs.adapters.simulator import UNREACHABLE_LIMIT, Simulator, Transition
from purejaxrl.envs.adapters.space_inference import infer_action_space
from purejaxrl.keys import make_key
from purejaxrl.type_aliases import EnvParams, EnvState, PRNGKey

_SAMPLE_COUNT = 32
# Each row tests that an operand is linear in the step count. The second is large enough
# to pass an integer division, and is irregular so that a remainder fails the test.
_STEP_OFFSETS = (0, 16, 32, 64), (0, 1_000_003, 1_700_021, 2_900_017)


def find_horizon(env: Simulator, method: StepMethod, params: EnvParams) -> float | Array:
    """Returns the last step at which a counter reaches a number that `done` compares it with.

    The result is 0 if there is none, and is traced only if a traced parameter changes it.
    """
    compute_crossings = functools.partial(_compute_crossings, env, method)
    with suspend_tracing():
        defaults = replace_tracers(env, params)
        crossings = np.asarray(compute_crossings(defaults))
        is_constant = are_concrete(params) or np.array_equal(
            crossings, compute_crossings(_perturb_traced_leaves(params, defaults))
        )
    return float(crossings.max()) if is_constant else compute_crossings(params).max()


def _perturb_traced_leaves(params: EnvParams, defaults: EnvParams) -> EnvParams:
    """Returns `defaults` with another value for each number that is traced in `params`."""

    def perturb_leaf(default: Array, leaf: Array) -> Array:
        if not is_traced(leaf) or is_key(default):
            return default
        return default ^ True if jnp.result_type(default) == jnp.bool else default + 1

    return jax.tree.map(perturb_leaf, defaults, params)


@jax.jit(static_argnums=(0, 1))
def _compute_crossings(env: Simulator, method: StepMethod, params: EnvParams) -> Array:
    """Returns, for each comparison that `done` needs, the step at which its operands cross, or 0.

    The counters of sampled initial states are advanced, and the operands are extrapolated.
    """
    space = infer_action_space(env, params)

    def take_random_step(key: PRNGKey, state: EnvState) -> Transition:
        action_key, step_key = jax.random.split(key)
        action = sample_action(env, space, action_key, state, params)
        return take_step(env, method, step_key, state, action, params)

    def take_two_steps(key: PRNGKey) -> tuple[list[EnvState], Array]:
        reset_key, first_key, second_key = jax.random.split(key, 3)
        _, initial = env.reset(reset_key, params)
        first = take_random_step(first_key, initial)
        second = take_random_step(second_key, first.state)
        may_reset = jnp.stack([first.done, first.done | second.done]) & (method == "step")
        return [initial, first.state, second.state], ~may_reset

    keys = jax.random.split(make_key(0), _SAMPLE_COUNT)
    states, is_valid = jax.vmap(take_two_steps)(keys)

    def compute_operands(key: PRNGKey, state: EnvState) -> Array:
        pairs = compute_comparison_operands(lambda *args: take_random_step(*args).done, key, state)
        return jnp.concatenate([jnp.zeros((2, 1)), *pairs], axis=1)

    def compute_operands_after(step_count: Array) -> Array:
        advance = functools.partial(_advance_counters, step_count, is_valid.T)
        return jax.vmap(compute_operands, out_axes=1)(keys, jax.tree.map(advance, *states))

    offsets = jnp.array(_STEP_OFFSETS)
    operands = jax.vmap(jax.vmap(compute_operands_after))(offsets)
    return jax.vmap(_extrapolate_crossings)(operands, offsets).max(axis=(0, 1))


def _extrapolate_crossings(operands: Array, offsets: Array) -> Array:
    """Returns the `[N, C]` steps at which each pair of operands crosses, or 0 if it does not.

    Args:
        operands: `[T, 2, N, C]`, the operands of `C` comparisons in `N` sampled states.
        offsets: `[T]`, the number of steps that the counters were advanced by.
    """
    changes = operands[1:] - operands[:1]
    slopes = (changes[:, 0] - changes[:, 1]) / offsets[1:, None, None]
    crossings = (operands[0, 1] - operands[0, 0]) / slopes[-1]
    is_linear = jnp.isclose(slopes, slopes[-1:], rtol=0.01, atol=0).all(axis=0)
    return jnp.where(is_linear & (crossings > 0) & (crossings < UNREACHABLE_LIMIT), crossings, 0)


def _advance_counters(step_count: Array, is_valid: Array, *history: Array) -> Array:
    """Returns a leaf of the initial states, with its counters `step_count` steps later.

    A counter changes mostly in one direction and, if it is a float, always by the same amount.

    Args:
        step_count: The number of steps to advance by.
        is_valid: bool [2, N], the steps that cannot have reset.
        *history: The leaf of `N` states, initially and after each of two steps.
    """
    initial, dtype = history[0], history[-1].dtype
    if not jnp.issubdtype(dtype, jnp.number):
        return initial
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    changes = jnp.diff(jnp.stack(history).astype(int if is_integer else float), axis=0)
    changes = jnp.where(jnp.expand_dims(is_valid, range(2, changes.ndim)), changes, 0)
    changes = changes.reshape(is_valid.size, *initial.shape[1:])
    largest = abs(changes).max(axis=0)
    smallest = jnp.where(changes == 0, largest, abs(changes)).min(axis=0)
    direction = jnp.sign(changes).sum(axis=0)
    is_counter = 2 * abs(direction) > (changes != 0).sum(axis=0)
    is_counter &= is_integer | (largest <= 1.01 * smallest)
    increment = jnp.where(is_counter, jnp.sign(direction) * smallest, 0)
    return (initial + step_count * increment[None]).astype(dtype)
