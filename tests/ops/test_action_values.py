import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from numpy.testing import assert_allclose
from scipy import special

from purejaxrl import ops

project_distribution = jax.jit(ops.categorical_projection)
project_with_rlax = jax.jit(jax.vmap(rlax.categorical_l2_project, (0, 0, None)))
compute_probabilities = jax.jit(ops.exploration_probabilities)


def test_at_actions_ignores_unselected_values():
    values = jnp.array([[[1.0, 2], [jnp.nan, 4]], [[5, -jnp.inf], [7, 8]]])
    assert_allclose(jax.jit(ops.at_actions)(values, jnp.array([0, 1])), [[1, 2], [7, 8]])


def test_epsilon_greedy_splits_ties_and_excludes_illegal_actions():
    values = jnp.array([[1.0, 1, 0, -jnp.inf], [0, 2, 1, 1]])
    expected = [[0.45, 0.45, 0.1, 0], [0.075, 0.775, 0.075, 0.075]]
    assert_allclose(compute_probabilities(values, 0.3), expected, rtol=1e-6)


def test_softmax_exploration_is_stable_at_large_values():
    values = np.array([[1000.0, 1001, -np.inf]], np.float32)
    probabilities = compute_probabilities(values, 0.0, 0.5)
    assert_allclose(probabilities, special.softmax(values / 0.5, axis=1), rtol=1e-5)


def test_categorical_projection_matches_worked_example():
    atoms, mass = jnp.array([[-3.0, 0.25, 1, 9]]), jnp.array([[0.1, 0.4, 0.2, 0.3]])
    assert_allclose(
        project_distribution(atoms, mass, jnp.array([0.0, 1, 2])), [[0.4, 0.3, 0.3]], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("v_min", "v_max", "atom_count"), [(0, 100, 51), (-1, 1, 51), (-7, 0.3, 2)]
)
def test_categorical_projection_preserves_mass_and_mean_and_matches_rlax(v_min, v_max, atom_count):
    support, width = np.linspace(v_min, v_max, atom_count, dtype=np.float32), v_max - v_min
    spacing = width / (atom_count - 1)
    # The rows are: no shift; a shift by one atom; terminal rewards at each bound and between them;
    # returns beyond each bound; and a typical non-terminal step.
    rewards = np.array([0, spacing, v_min, v_max, v_min + 0.3 * width, 2 * width, -2 * width, 0.01])
    discounts = np.array([1, 1, 0, 0, 0, 0.99, 0.99, 0.9])
    atoms = np.float32(rewards[:, None] + discounts[:, None] * support)
    mass = np.float32(np.random.default_rng(0).dirichlet(np.ones(atom_count), len(atoms)))
    actual = np.asarray(project_distribution(atoms, mass, support))
    assert actual.min() >= 0
    assert_allclose(actual.sum(axis=1), 1, atol=1e-6)
    assert_allclose(
        actual @ support, (mass * atoms.clip(v_min, v_max)).sum(axis=1), atol=1e-5 * width
    )
    expected = project_with_rlax(atoms, mass, support)
    assert_allclose(actual, expected, atol=1e-5)
