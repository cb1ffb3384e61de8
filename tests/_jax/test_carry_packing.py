"""Tests of the packed carry that the training loop has on a GPU."""

import collections

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import probes, toy
from jax.extend import core

from purejaxrl import sharding, training
from purejaxrl._jax.carry_packing import MAX_PACKED_SIZE, CarryPacker

State = collections.namedtuple("State", "target_params")
CARRY = {
    "floats": (np.float32(np.inf), np.arange(6, dtype=np.float32).reshape(2, 3)),
    "integers": (np.int32(2**31 - 1), np.zeros(0, np.int32), np.array([-1, 2], np.int32)),
    "state": State(target_params=(np.ones(1, np.float32), np.ones(2, np.float32))),
    "boolean": np.array([True, False]),
    "large": np.ones(MAX_PACKED_SIZE + 1, np.float32),
    "weakly_typed": 0.5,
}


def pack_and_unpack(carry, step=lambda: None):
    packer = CarryPacker(carry, jax.make_jaxpr(step)().jaxpr)
    packed = packer.pack(carry)
    return packed.vectors, packer.unpack(packed)


@pytest.mark.parametrize(("platform", "expected_sizes"), [("gpu", [8, 3]), ("cpu", [])])
def test_carry_packer_preserves_values_and_types(platform, expected_sizes):
    with probes.use_target_platform(platform):
        vectors, carry = jax.jit(lambda carry: pack_and_unpack(carry))(CARRY)
    assert [vector.size for vector in vectors] == expected_sizes
    assert jax.tree.map(jax.typeof, carry) == jax.tree.map(jax.typeof, CARRY)
    chex.assert_trees_all_equal(carry, CARRY)


def test_carry_packer_is_disabled_under_data_parallelism():
    sharded_function = sharding.wrap_data_parallel(pack_and_unpack, jax.devices()[:1])
    with probes.use_target_platform("gpu"):
        vectors, _ = jax.eval_shape(sharded_function, CARRY)
    assert vectors == []


def test_carry_packer_is_disabled_for_step_with_triton_kernel():
    kernel_call = core.Primitive("triton_kernel_call")
    kernel_call.def_abstract_eval(lambda: jax.typeof(0))
    with probes.use_target_platform("gpu"):
        vectors, _ = pack_and_unpack(CARRY, step=jax.jit(lambda: kernel_call.bind()))
    assert vectors == []


def test_packed_training_loop_matches_closed_form():
    def run_iterations(rate):
        agent = toy.ToyAgent(rate=rate)
        state = agent.init(toy.ENV, jax.random.key(0))
        state = state.replace(iteration=jnp.int32(3), horizon=jnp.int32(43))
        names = training.get_metric_names(agent, toy.ENV, state)
        accumulator = jnp.zeros((2, len(names), 2))
        state, sums = training.run_iterations(agent, toy.ENV, state, jnp.int32(40), accumulator)
        return state.iteration, state.level, sums[0, names.index("episode_return")]

    rates = np.array([1, 2], np.float32)
    with probes.use_target_platform("gpu"):
        # `out_axes=None` raises an error if the iteration counter is batched.
        actual = jax.jit(jax.vmap(run_iterations, out_axes=(None, 0, 0)))(rates)
    # In each iteration, two episodes of four steps receive the reward `level` at each step.
    return_sums = np.array([[8 * rate * sum(range(40)), 80] for rate in rates])
    probes.assert_close(actual, (43, 40 * rates, return_sums))
