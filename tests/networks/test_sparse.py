import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.probes import assert_close

import purejaxrl as prl
from purejaxrl._jax.compilation import iterate_equations
from purejaxrl.networks.layers.sparse import MAX_DENSITY, multiply_boolean_matrix

pytestmark = pytest.mark.shipped

KEY = jax.random.key(0)
OUTPUT_COUNT = 3


def sample_matrix(true_counts, column_count):
    """Returns a boolean matrix whose row `i` has `true_counts[i]` true entries."""
    ranks = np.random.default_rng(0).random((len(true_counts), column_count)).argsort(axis=1)
    return ranks < np.array(true_counts)[:, None]


def sample_floats(*shape):
    return np.random.default_rng(1).normal(0, 0.2, shape).astype(np.float32)


@jax.jit
def compute_product_and_gradient(matrix, kernel, cotangent):
    product, pullback = jax.vjp(lambda kernel: multiply_boolean_matrix(matrix, kernel), kernel)
    return product, *pullback(cotangent)


@pytest.mark.parametrize("column_count", [256, 257, 700])
def test_boolean_product_matches_numpy_for_every_column_and_density(column_count):
    limit = int(column_count * MAX_DENSITY)
    matrices = [np.eye(column_count, dtype=bool)] + [
        sample_matrix(np.arange(column_count) % (max_count + 1), column_count)
        for max_count in (0, 5, *range(limit - 4, limit + 2), column_count - 1)
    ]
    kernel = sample_floats(column_count, OUTPUT_COUNT)
    cotangent = kernel[::-1]
    for matrix in matrices:
        actual = compute_product_and_gradient(matrix, kernel, cotangent)
        assert_close(actual, (matrix @ kernel, matrix.T @ cotangent), 1e-4)


def test_boolean_product_reads_only_selected_rows_of_kernel():
    matrix = sample_matrix([0, 3, 9], 256)
    matrix[:, -1] = False
    kernel = sample_floats(256, OUTPUT_COUNT)
    masked_kernel = np.where(matrix.any(axis=0)[:, None], kernel, np.nan)
    assert_close(multiply_boolean_matrix(matrix, masked_kernel), matrix @ kernel)


def test_boolean_product_matches_matmul_to_second_order_under_vmap():
    matrices = np.stack([sample_matrix([2, 7], 256), sample_matrix([1, 200], 256)])
    kernels = sample_floats(2, 256, OUTPUT_COUNT)

    def compute_derivatives(multiply):
        def differentiate_twice(matrix, kernel):
            compute_gradient = jax.grad(lambda kernel: jnp.sin(multiply(matrix, kernel)).sum())
            return (
                jax.jvp(compute_gradient, [kernel], [kernel]),
                jax.grad(lambda kernel: jnp.square(compute_gradient(kernel)).mean())(kernel),
            )

        return (
            jax.jit(jax.vmap(differentiate_twice))(matrices, kernels),
            jax.jit(jax.vmap(multiply, (None, 1)))(matrices[0], kernels.swapaxes(0, 1)),
        )

    assert_close(*map(compute_derivatives, (multiply_boolean_matrix, jnp.matmul)), 1e-4)


class FloatTorso(nn.Module):
    @nn.compact
    def __call__(self, observations):
        assert observations.dtype == jnp.float32
        return nn.Dense(64)(observations.reshape(len(observations), -1))


@pytest.fixture(scope="module")
def breakout():
    return prl.make("Breakout-MinAtar")


def make_policy_template(env, **settings):
    agent = prl.PPO(**settings).validate(env)
    return jax.eval_shape(lambda: agent.policy(env, agent.init(env, KEY)))


def make_views(row_count):
    return prl.View(sample_matrix(range(row_count), 400).reshape(-1, 10, 10, 4))


def count_sparse_products(policy, views):
    program = jax.make_jaxpr(type(policy).forward)(policy, views)
    return [eqn.primitive.name for eqn in iterate_equations(program.jaxpr)].count("boolean_matmul")


@pytest.mark.parametrize(
    ("settings", "row_count", "expected"),
    [
        ({}, 60, 2),
        ({"shared_torso": True}, 60, 1),
        ({}, 4, 0),
        ({"torso": prl.MLP(())}, 60, 0),
        ({"normalize_observations": True}, 60, 0),
        ({"critic_torso": FloatTorso()}, 60, 0),
    ],
    ids=["default", "shared", "few rows", "linear", "normalized", "custom torso"],
)
def test_policy_uses_sparse_product_only_for_large_boolean_mlp_input(
    breakout, settings, row_count, expected
):
    policy = make_policy_template(breakout, **settings)
    assert count_sparse_products(policy, make_views(row_count)) == expected


def test_policy_outputs_match_for_boolean_and_float_observations(breakout):
    policy = jax.tree.map(lambda leaf: sample_floats(*leaf.shape), make_policy_template(breakout))
    views = make_views(60)
    float_views = dataclasses.replace(views, observation=views.observation.astype(np.float32))
    forward = jax.jit(type(policy).forward)
    assert_close(forward(policy, views), forward(policy, float_views), 1e-4)
