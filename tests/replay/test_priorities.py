import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from purejaxrl.replay import SumTreePriorities

KEY = jax.random.key(0)
sample_indices = jax.jit(SumTreePriorities.sample_indices, static_argnames="count")
update_priorities = jax.jit(SumTreePriorities.update)
insert_max_priority = jax.jit(SumTreePriorities.insert_max_priority)
compute_importance_weights = jax.jit(SumTreePriorities.compute_importance_weights)


def assert_samples_proportional_to(priorities, expected):
    counts = np.bincount(sample_indices(priorities, KEY, 100_000), minlength=len(expected))
    assert len(counts) == len(expected)
    assert stats.chisquare(counts, expected / expected.sum() * counts.sum()).pvalue > 0.01


@pytest.mark.parametrize("capacity", [3, 17, 1000])
def test_priorities_samples_and_weights_match_formula(capacity):
    index = np.arange(capacity)
    errors = np.random.default_rng(0).uniform(0.2, 5, capacity) * (-1) ** index
    priorities = update_priorities(SumTreePriorities.empty(capacity), index, errors, 0.6)
    expected = np.abs(errors) ** 0.6
    assert_samples_proportional_to(priorities, expected)
    weights = (capacity * expected / expected.sum()) ** -0.4
    actual = compute_importance_weights(priorities, index, 0.4)
    assert_allclose(actual, weights / weights.max(), rtol=1e-4)


def test_insert_max_priority_uses_unrounded_historical_maximum():
    index = np.arange(2)
    priorities = insert_max_priority(SumTreePriorities.empty(20), index)
    priorities = update_priorities(priorities, index, np.array([2.5, 0.5]), 1.0)
    priorities = update_priorities(priorities, index, np.array([0.25, 0.5]), 1.0)
    priorities = insert_max_priority(priorities, np.array([2]))
    assert_samples_proportional_to(priorities, np.array([0.25, 0.5, 2.5]))


def test_priorities_do_not_drift_over_million_updates():
    size = 700

    def update_randomly(priorities, key):
        index = jax.random.randint(key, (1000,), 0, size)
        errors = 10 ** jax.random.uniform(key, (1000,), minval=-6, maxval=6)
        return priorities.update(index, errors, 1.0), None

    keys = jax.random.split(KEY, 1000)
    priorities, _ = jax.lax.scan(update_randomly, SumTreePriorities.empty(1000), keys)
    errors = np.linspace(1e-3, 1e-2, size)
    priorities = update_priorities(priorities, np.arange(size), errors, 1.0)
    assert_samples_proportional_to(priorities, errors + 1e-6)


def test_importance_weights_ignore_dropped_steps():
    index = np.arange(3)
    priorities = update_priorities(SumTreePriorities.empty(3), index, np.array([0.0, 1, 4]), 1.0)
    weights = compute_importance_weights(priorities, index, 0.5, np.array([False, True, True]))
    assert_allclose(weights, [0, 1, 0.5], rtol=1e-5)
